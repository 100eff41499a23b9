"""Hangs, in a rank (`responder`, `position`) and in its supervisor (`watchdog`, `roll`)."""
