"""Logs a traced job's throughput, budget and alerts to Weights & Biases while it runs: python log_to_wandb.py DIR

WANDB_PROJECT chooses the project, and WANDB_MODE=offline keeps everything on this machine.
"""

import sys

import wandb

import stallscope

with wandb.init(job_type="stallscope") as run:
    for update in stallscope.follow(sys.argv[1]):
        for interval in update.intervals:
            run.log(interval.scalars, step=interval.global_step)
        for alert in update.alerts:
            level = "WARN" if alert.kind in ("episode", "hang") else "INFO"
            run.alert(f"stallscope: {alert.kind}", alert.summary, level, wait_duration=0)
