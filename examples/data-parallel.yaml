# DataParallel against DDP at the same global batch, at a size for 2 CPU cores.
# On a CPU, DataParallel is one plain model, so this shows only how the study works.
workload: digits
steps: 30
design: one-at-a-time   # DDP on one rank, DataParallel on one rank, and DDP on two
base:
  batch.global: 32
vary:
  args.parallel: [ddp, dp]
  ranks_per_node: [1, 2]
