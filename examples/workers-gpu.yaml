# Workers x pinning x prefetch for ResNet-34 on one GPU, with peak host and GPU memory. Not yet run on GPUs.
workload: resnet34
args: [--batch-size, 64, --samples, 8160]
steps: 100
base:
  ranks_per_node: 1
vary:
  loader.num_workers: [0, 2, 4, 8, 16]
  memory.pin: [false, true]
  loader.prefetch_factor: [2, 8]
