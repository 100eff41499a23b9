"""Runs the first setting that a report advises, and compares its gain with the stated one."""
