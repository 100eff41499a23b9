# Strong and weak scaling, at a size for 2 CPU cores. At 4 ranks the cores run out, and the report says so.
workload: resnet34
args: [--width, 8, --image-size, 32, --samples, 680]
steps: 20
vary:
  batch.global: [32, null]   # 32 in all is strong scaling; null keeps the script's 16 a rank, which is weak scaling
  ranks_per_node: [1, 2, 4]
