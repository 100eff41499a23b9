"""Ordinary torchrun scripts and hardware probes. They import nothing from stallscope."""
