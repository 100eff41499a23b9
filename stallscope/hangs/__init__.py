"""Tells a hung job from a slow one, and finds the ranks that the others wait for.

A `monitor` watches each rank from outside and takes its snapshots. `diagnosis` turns all ranks' snapshots into a hang,
whether they came through the run folder, through Ray or from Flight Recorder dumps.
"""
