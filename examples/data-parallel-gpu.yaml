# DataParallel against DDP on 4 GPUs, for ResNet-34 at the same global batch. Not yet run on GPUs.
workload: resnet34
args: [--samples, 8160]
steps: 60
design: one-at-a-time   # one GPU, DataParallel on four, and DDP on four
base:
  batch.global: 128
  env.CUDA_VISIBLE_DEVICES: "0,1,2,3"   # DataParallel's one rank must see them all
  loader.data: synthetic                # so that one process's loader does not hold DataParallel back
vary:
  args.parallel: [ddp, dp]
  ranks_per_node: [1, 4]
