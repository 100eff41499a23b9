"""Turns a rank's sampled stacks into its `stacks` and `frames` tables. It runs after the rank, outside its process."""
