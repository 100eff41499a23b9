"""torch.profiler traces or Flight Recorder dumps -> a run folder."""
