"""A rank's steps and phases, and the spool that they are written to."""
