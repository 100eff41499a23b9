"""What the ranks' GPUs did and held, for the report."""
