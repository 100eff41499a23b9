"""Chooses the few trials worth running for a slow job, and proves the winner. See docs/predict.md."""
