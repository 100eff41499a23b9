"""`stallscope selftest`: runs the jobs of workloads/faults on this node, and sets each verdict beside the truth."""
