"""Sweep file -> trials -> ranks on Ray nodes -> run folder."""
