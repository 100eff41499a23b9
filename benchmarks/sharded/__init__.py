"""Accuracy of verdicts on sharded and pipelined jobs."""
