"""The files that each config runs: those of its `checkout`, which is the working folder unless it says otherwise."""

import os
from pathlib import Path

from stallscope.schema import Settings
from stallscope.settings.combine import Conflict
from stallscope.settings.config_file import changed_text

from .plan import Plan


def folder_of(plan: Plan, settings: Settings) -> str:
    """Where a config's script runs."""
    return os.path.normpath(os.path.join(plan.workdir, os.path.expanduser(str(settings.get("checkout", ".")))))


def script_of(plan: Plan, settings: Settings) -> str:
    """One outside the working folder is the same for all checkouts."""
    if "checkout" not in settings or plan.module or plan.command or not Path(plan.script).is_relative_to(plan.workdir):
        return plan.script
    return os.path.join(folder_of(plan, settings), os.path.relpath(plan.script, plan.workdir))


def check_files(plan: Plan) -> None:
    """Raises a Conflict for a checkout that lacks the script, or a `config.*` key that its file lacks."""
    for settings in (config["settings"] for config in plan.configs):
        folder = folder_of(plan, settings)
        if "checkout" in settings:
            script = os.path.join(folder, script_of(plan, settings))
            if not os.path.isdir(folder):
                raise Conflict("checkout", f"checkout: there is no folder {folder}")
            if not (plan.module or plan.command) and not os.path.isfile(script):
                raise Conflict("checkout", f"checkout: there is no file {script}. The script's path starts there")
        if plan.config_file:
            changed_text(Path(folder, plan.config_file), settings)
