"""What a trial can vary: the table of settings, their normal form, and how they reach a process."""

from stallscope.settings.combine import normalise, shape
from stallscope.settings.launch import environment, script_args
from stallscope.settings.parse import as_text, lookup, parse_assignments, parse_settings
from stallscope.settings.table import TABLE, Setting

__all__ = [
    "TABLE",
    "Setting",
    "as_text",
    "environment",
    "lookup",
    "normalise",
    "parse_assignments",
    "parse_settings",
    "script_args",
    "shape",
]
