"""This folder goes on a command's PYTHONPATH, so it must hold no other module."""
