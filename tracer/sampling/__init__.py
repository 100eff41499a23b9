"""Samples the Python stacks of a rank, its other threads and its loader workers. docs/attribution.md has the method."""
