"""The actor on each node: its ranks, their environment and the fork servers."""
