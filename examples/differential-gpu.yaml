# Takes away one cost at a time from ResNet-34 on all of a node's GPUs. Not yet run on GPUs.
# The steps stay within one epoch on 8 GPUs, so that cold files stay cold. Point `data` at your own images, or make some:
#   python -m stallscope.workloads.resnet34 --data ~/.cache/stallscope/flowers-8160-256px --generate --samples 8160 --epochs 0
workload: resnet34
data: ~/.cache/stallscope/flowers-8160-256px
steps: 60
design: one-at-a-time
base:
  loader.num_workers: 4
vary:
  storage.cache: [cold, warm]
  loader.data: [real, synthetic]
  network.sync: [true, false]
