"""Logs a traced job's throughput, budget and alerts to MLflow while it runs: python log_to_mlflow.py DIR

MLFLOW_TRACKING_URI chooses the server, and MLFLOW_RUN_ID adds to the job's own run.
"""

import sys

import mlflow

import stallscope

alerts = []
with mlflow.start_run():
    for update in stallscope.follow(sys.argv[1]):
        for interval in update.intervals:
            mlflow.log_metrics(interval.scalars, step=interval.global_step)
        if update.alerts:
            alerts += [f"{alert.kind}: {alert.summary}\n" for alert in update.alerts]
            mlflow.log_text("".join(alerts), "stallscope-alerts.txt")
