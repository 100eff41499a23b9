"""Statistics, differences between configs, their ranking and the gate."""
