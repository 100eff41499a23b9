# Link speed x bucket size x compression for ResNet-34 on two GPU nodes. Not yet run on GPUs.
# A cap forces NCCL onto sockets, so 100Gbit is there to tell the transport from the rate.
workload: resnet34
steps: 60
base:
  nodes: 2
  loader.num_workers: 4
vary:
  network.bandwidth: [unlimited, 100Gbit, 10Gbit, 1Gbit]
  network.bucket_size: [25MiB, 5MiB, 100MiB]
  network.compression: [none, fp16]
