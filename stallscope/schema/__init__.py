"""The names that the parts share: causes, the tables' columns and the JSON records of a run folder."""

from stallscope.schema.causes import CAUSES as CAUSES

FORMAT = 1

Value = str | int | float | bool | None
Settings = dict[str, Value]
