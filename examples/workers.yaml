# Workers x pinning x prefetch, with peak memory beside speed, at a size for 2 CPU cores.
# Pinning needs a GPU: on a CPU the report flags it as without effect.
workload: digits
args: [--decode-rounds, 6]
steps: 40
base:
  ranks_per_node: 1
vary:
  loader.num_workers: [0, 1, 2]
  memory.pin: [false, true]
  loader.prefetch_factor: [2, 8]
