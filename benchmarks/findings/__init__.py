"""Whether a report opens with the right finding, and raises none falsely. See docs/benchmarks.md."""
