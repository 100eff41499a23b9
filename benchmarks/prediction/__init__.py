"""How close `predict` comes to what happens when the change is really made. See docs/benchmarks.md."""
