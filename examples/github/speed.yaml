# Put this at the top of your repository. The workflow checks the base out beside it.
script: train.py
steps: 30
repeats: auto
tolerance: 5%
max_time: 10min
base: {ranks_per_node: 2}
vary:
  checkout: [../base, .]
