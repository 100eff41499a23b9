"""Sweep file -> plan."""
