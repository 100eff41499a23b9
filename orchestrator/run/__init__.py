"""Plan -> trials -> run folder."""
