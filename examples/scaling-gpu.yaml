# Strong and weak scaling of ResNet-34 on one node with 8 GPUs. Not yet run on GPUs.
# For your own images, add `data:` with a folder of class folders.
workload: resnet34
steps: 120
base:
  loader.num_workers: 4
  loader.persistent_workers: true
vary:
  batch.global: [null, 128]   # null keeps the script's 16 a rank, which is weak scaling; 128 in all is strong scaling
  ranks_per_node: [1, 2, 4, 8]
