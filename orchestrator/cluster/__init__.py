"""Running on a Ray cluster from outside it: submitting a job, following it, and bringing its run folder home."""
