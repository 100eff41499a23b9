"""Hangs with known ranks and lines, and slow jobs that are no hangs."""
