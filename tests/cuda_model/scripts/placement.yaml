script: plain_ddp.py
steps: 20
repeats: 1
design: one-at-a-time
vary:
  ranks_per_node: [2, 1]
  cuda.module_loading: [LAZY, EAGER]
  nccl.p2p: [true, false]
