# Takes away one cost at a time, and sets the time saved beside the traced budget. At a size for 2 CPU cores.
# The baseline has all three costs: cold files, decoding and a narrow link. Make its data set first:
#   python -m stallscope.workloads.digits --data ~/.cache/stallscope/digits-4096 --generate --epochs 0
workload: digits
data: ~/.cache/stallscope/digits-4096
args: [--decode-rounds, 5]
steps: 40
design: one-at-a-time
base:
  ranks_per_node: 2
  network.bandwidth: 400Mbit
vary:
  storage.cache: [cold, warm]
  loader.data: [real, synthetic]
  network.sync: [true, false]
