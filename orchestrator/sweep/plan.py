"""The plan: which configs there are, and the order in which their trials run."""

import dataclasses
import json
import os
import random
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from stallscope.errors import InputError
from stallscope.schema import Settings, Value
from stallscope.schema.records import ConfigRecord, default_warmup
from stallscope.settings import as_text, lookup, normalise, parse_settings
from stallscope.settings.combine import Conflict
from stallscope.settings.parse import in_order

MAX_TRIALS = 5000
WORKLOADS = ("digits", "resnet34", "transformer")
_WORKLOAD_FOLDER = Path(__file__).absolute().parents[2] / "workloads"


@dataclass(frozen=True)
class PlannedTrial:
    id: str
    config: str
    repeat: int


@dataclass(frozen=True)
class Plan:
    name: str  # for the run folder
    script: str  # a path, absolute or from `workdir`; a module's name where `module` is set
    module: bool
    args: list[str]  # before any `args.*` setting
    data: list[str]  # absolute paths
    steps: int | None
    warmup: int
    repeats: int
    seed: int
    timeout_s: float | None  # with no finished step
    workdir: str
    configs: list[ConfigRecord]  # the first is the baseline; one with no `ranks_per_node` takes the GPUs, or 1
    trials: list[PlannedTrial]  # in running order
    parallel: int = 1
    warmup_may_grow: bool = False  # `warmup` is the default, which the ranks lengthen where they need to
    notes: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)  # absolute paths that trials may really change

    def settings(self, config: str) -> Settings:
        return next(record["settings"] for record in self.configs if record["id"] == config)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Plan":
        fields: dict[str, Any] = {**record, "trials": [PlannedTrial(**trial) for trial in record["trials"]]}
        return cls(**fields)


def workload_script(name: str) -> str:
    return str(_WORKLOAD_FOLDER / f"{name}.py")


def make_plan(
    script: str | Path,
    configs: Iterable[Mapping[str, Value]] = ({},),
    *,
    name: str | None = None,
    module: bool = False,
    args: Sequence[str] = (),
    data: Sequence[str | Path] = (),
    writable: Sequence[str | Path] = (),
    steps: int | None = None,
    warmup: int | None = None,
    repeats: int = 1,
    seed: int = 0,
    timeout_s: float | None = None,
    parallel: int = 1,
    workdir: str | Path = ".",
) -> Plan:
    """A plan for these settings. Ids follow their order, so a longer list keeps the ids of a shorter one."""
    for key, number, least in (("steps", steps, 1), ("warmup", warmup, 0), ("repeats", repeats, 1)):
        if number is not None and number < least:
            raise Conflict(key, f"{key} is {number}: it must be at least {least}")
    if steps is not None and warmup is not None and warmup >= steps:
        raise Conflict("warmup", f"warmup {warmup} leaves none of the {steps} steps to measure: steps counts both")
    records, notes = _distinct(configs)
    check_trial_count(len(records), repeats)
    if not data and any("storage.cache" in record["settings"] for record in records):
        raise Conflict("storage.cache", "storage.cache needs to know the data set's files: give their paths as data")
    folder = os.path.abspath(workdir)
    return Plan(
        name=name or (str(script) if module else Path(script).stem),
        script=str(script),
        module=module,
        args=list(args),
        data=_absolute(folder, data),
        writable=_absolute(folder, writable),
        steps=steps,
        warmup=default_warmup(steps) if warmup is None else warmup,
        repeats=repeats,
        seed=seed,
        timeout_s=timeout_s,
        workdir=folder,
        configs=records,
        trials=_interleaved(records, repeats, seed),
        parallel=parallel,
        warmup_may_grow=warmup is None,
        notes=notes,
    )


def _absolute(folder: str, paths: Sequence[str | Path]) -> list[str]:
    return [os.path.normpath(os.path.join(folder, os.path.expanduser(path))) for path in paths]


def check_trial_count(configs: int, repeats: int) -> None:
    if configs * repeats > MAX_TRIALS:
        raise Conflict(
            "vary" if configs > repeats else "repeats",
            f"{Decimal(configs):.7g} configs x {repeats} repeats is past the limit of {MAX_TRIALS} trials: "
            "vary less, repeat less, or use design: one-at-a-time",
        )


def _distinct(configs: Iterable[Mapping[str, Value]]) -> tuple[list[ConfigRecord], list[str]]:
    found: dict[str, Settings] = {}
    notes: list[str] = []
    given = 0
    for config in configs:
        settings, changes = normalise(parse_settings(config))
        settings = {"nodes": 1, **settings}
        found.setdefault(json.dumps(settings), settings)  # as JSON, true and 1 differ
        notes += changes
        given += 1
    if not found:
        raise InputError("a plan needs at least one config")
    if given > len(found):
        notes.append(f"{given} combinations give {_counted(len(found), 'config')}: duplicates run once")
    records = [ConfigRecord(id=f"c{index:02d}", settings=settings) for index, settings in enumerate(found.values())]
    return records, list(dict.fromkeys(notes))


def _interleaved(configs: list[ConfigRecord], repeats: int, seed: int) -> list[PlannedTrial]:
    """One shuffled block of all configs for each repeat, so that a machine's drift falls on all of them alike."""
    generator = random.Random(seed)
    return [
        PlannedTrial(f"{config['id']}-r{repeat}", config["id"], repeat)
        for repeat in range(repeats)
        for config in generator.sample(configs, len(configs))
    ]


def describe(plan: Plan) -> str:
    """The text of `--dry-run`. Paths are given from the working folder, so that it is the same wherever that is."""
    keys = in_order({key for config in plan.configs for key in config["settings"]})
    columns = {key: [_shown(config["settings"], key) for config in plan.configs] for key in keys}
    varied = [key for key in keys if len(set(columns[key])) > 1]
    names = [config["id"] + ("" if index else " (baseline)") for index, config in enumerate(plan.configs)]
    facts = [
        ["command", shlex.join([*_program(plan), *plan.args])],
        ["data", shlex.join(_from_workdir(plan, path) for path in plan.data)],
        ["writable", shlex.join(_from_workdir(plan, path) for path in plan.writable)],
        ["steps", f"{plan.steps or 'to the end of the script'}, of which {plan.warmup} warm up"],
        ["timeout", f"{plan.timeout_s:g} s with no finished step" if plan.timeout_s else ""],
        ["parallel", f"{plan.parallel} trials at a time" if plan.parallel > 1 else ""],
        ["fixed", " ".join(f"{key}={columns[key][0]}" for key in keys if key not in varied)],
    ]
    sections = [
        f"{_counted(len(plan.configs), 'config')} x {_counted(plan.repeats, 'repeat')}"
        f" = {_counted(len(plan.trials), 'trial')}",
        _aligned([fact for fact in facts if fact[1]]),
        _aligned([["config", *varied], *zip(names, *(columns[key] for key in varied), strict=True)]) if varied else "",
        _aligned([[key, lookup(key).meaning] for key in keys if key not in ("nodes", "ranks_per_node")]),
        "\n".join(f"note: {note}" for note in plan.notes),
        f"order (seed {plan.seed}): " + " ".join(trial.id for trial in plan.trials),
    ]
    return "\n\n".join(filter(None, sections))


def _program(plan: Plan) -> list[str]:
    if plan.module:
        return ["-m", plan.script]
    built_in = {workload_script(name): f"workloads/{name}.py" for name in WORKLOADS}
    return [built_in.get(plan.script) or _from_workdir(plan, plan.script)]


def _from_workdir(plan: Plan, path: str) -> str:
    return path.removeprefix(plan.workdir + os.sep)


def _shown(settings: Settings, key: str) -> str:
    if key not in settings:
        return "-"
    text = as_text(settings[key])
    looks_like_more = key.startswith("args.") and settings[key] in ("true", "false")
    return f"'{text}'" if looks_like_more else shlex.quote(text)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
