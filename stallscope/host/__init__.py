"""The machine that this process runs on: its hardware, page cache and processes."""
