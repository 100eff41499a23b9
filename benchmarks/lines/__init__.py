"""Whether the report names the guilty line, and its time. See docs/benchmarks.md."""
