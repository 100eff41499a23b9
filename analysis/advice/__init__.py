"""Turns findings into advice: settings that the model and the sweep bear out, as edits, with their gains."""
