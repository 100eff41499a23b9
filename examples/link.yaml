# Link speed x bucket size x compression, at a size for 2 CPU cores. The model has 1 MB of gradients.
workload: digits
steps: 25
base:
  ranks_per_node: 2
vary:
  network.bandwidth: [unlimited, 1Gbit, 200Mbit]
  network.bucket_size: [25MiB, 128KiB]
  network.compression: [none, fp16]
