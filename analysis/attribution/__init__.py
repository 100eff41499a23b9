"""Frames -> one tidy frame of trial, step, cause, part, rank and ms -> verdict."""
