"""Run folder -> pandas frames."""
