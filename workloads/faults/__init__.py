"""Short training jobs whose slowness has a known cause. `stallscope selftest` runs them."""
