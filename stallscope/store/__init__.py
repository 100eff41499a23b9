"""The run folder on disk: its paths, and reading and writing its files."""
