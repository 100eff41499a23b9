"""Runs inside the training process: probes, overrides and the recorder."""
