"""torch.profiler traces -> a run folder."""
