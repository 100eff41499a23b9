"""Faults that begin in mid-run, and healthy jobs, as `stallscope watch` sees them."""
