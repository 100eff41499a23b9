"""What the tracer costs a step, in time, storage and memory. See docs/benchmarks.md."""
