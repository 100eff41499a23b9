"""`stallscope trace`: its arguments, and this rank's claim on the run folder that all ranks of the launch share."""

import argparse
import importlib.util
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stallscope import __version__, settings
from stallscope.errors import InputError
from stallscope.host import pagecache
from stallscope.redact import Redactor, find_secrets
from stallscope.schema import FORMAT, Settings
from stallscope.schema.records import RankRecord, RankSpec, RunRecord, TrialRecord
from stallscope.store.files import read_json, write_json
from stallscope.store.layout import RunFolder, TrialFolder

from .. import place
from ..recording import identity
from . import ending
from .supervisor import supervise

_CONFIG = "c00"


def trace(arguments: list[str]) -> int:
    options = _parser().parse_args(arguments)
    chosen = settings.parse_assignments(options.set)
    _check(options, chosen)
    args, variables = settings.script_args(options.args, chosen), settings.environment(chosen)
    secrets = sorted(find_secrets(variables, args) | find_secrets({}, options.args))
    redactor = Redactor(secrets + sorted(find_secrets(os.environ, [])))
    run = RunRecord(
        format=FORMAT,
        version=__version__,
        source="trace",
        script=options.script,
        args=options.args,
        configs=[{"id": _CONFIG, "settings": chosen}],
    )
    trial = _claim(RunFolder(options.out.expanduser().absolute()), redactor.record(run))
    extra = _prepare_cache(options.data, chosen) if options.data and place.current().local_rank == 0 else RankRecord()
    os.environ.update(variables)
    spec = RankSpec(
        script=options.script,
        spool=tempfile.mkdtemp(prefix="stallscope-"),  # not a TemporaryDirectory, which the forked rank would remove
        args=args,
        module=options.module,
        steps=options.steps,
        warmup=options.warmup,
        settings=chosen,
        profile=options.profile,
    )
    code = supervise(spec, trial, extra, redactor)
    shutil.rmtree(spec.spool, ignore_errors=True)
    if code < 0:  # the launcher sees the signal that ended the rank
        ending.leave(code)
    return code


def _prepare_cache(data: list[Path], chosen: Settings) -> RankRecord:
    """What this node's first rank adds to its record about the page cache."""
    state = str(chosen["storage.cache"]) if "storage.cache" in chosen else None
    cached = pagecache.prepare(data, state)
    effective = {"storage.cache": pagecache.effect(state, [cached])} if state else {}
    return RankRecord(cached_fraction=cached, effective=effective)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torchrun ... -m stallscope trace",
        description="Trace a script under your own launcher, without Ray. Everything after SCRIPT belongs to it.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the run folder; all ranks may share it")
    add("--steps", type=int, metavar="N", help="stop after this many steps, warm-up included (default: run to the end)")
    add("--warmup", type=int, metavar="N", help="steps that are set apart as warm-up (default: 5 or more)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a setting; may be repeated")
    add("--data", action="append", default=[], type=Path, metavar="PATH", help="what storage.cache applies to")
    add(
        "--profile",
        action=argparse.BooleanOptionalAction,
        help="also record a few steps with torch.profiler (default: on a GPU, with --steps)",
    )
    add("-m", "--module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    add("script", metavar="SCRIPT")
    add("args", nargs=argparse.REMAINDER, metavar="ARGS")
    return parser


def _check(options: argparse.Namespace, chosen: Settings) -> None:
    if options.steps is not None and options.steps < 1:
        raise InputError(f"--steps is {options.steps}. Give 1 or more, or leave it out to run the script to its end.")
    if options.warmup is not None and not 0 <= options.warmup < (options.steps or options.warmup + 1):
        raise InputError(f"--warmup is {options.warmup}. Give 0 or more, and fewer than --steps, which counts them.")
    if options.module and importlib.util.find_spec(options.script.split(".")[0]) is None:
        raise InputError(f"there is no module {options.script!r}. Start in the folder that holds its package.")
    if not options.module and not os.path.isfile(options.script):
        raise InputError(f"the script {options.script!r} is not a file. Check the path, or use -m for a module.")
    for key in {"nodes", "ranks_per_node"} & set(chosen):
        raise InputError(f"--set {key} has no effect under trace: the launcher decides it. Give it to torchrun.")
    if "storage.cache" in chosen and not options.data:
        raise InputError("--set storage.cache needs to know the data set's files. Add --data PATH before the script.")
    for path in options.data:
        if not path.exists():
            raise InputError(f"--data {path} does not exist. Give the data set's folder or file.")


def _claim(run: RunFolder, record: RunRecord) -> TrialFolder:
    """Ranks cannot talk yet. Each writes the same shared files, and creates its own, which no earlier launch has."""
    here = place.current()
    restart = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
    trial_record = TrialRecord(id=f"{_CONFIG}-r{restart}", config=_CONFIG, repeat=restart, ranks=here.world_size)
    trial = run.trial(trial_record["id"])
    taken = InputError(f"{run.path} already exists and is not empty. Choose another --out; nothing was overwritten.")
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        strangers = [path for path in run.path.iterdir() if not path.name.startswith(".run.json.")]
        if strangers and not (run.record.exists() and _same_launch(run, record, trial, here.world_size)):
            raise taken
        if not run.record.exists():
            write_json(run.record, record)
        own = trial.rank_record(here.rank)
        own.parent.mkdir(parents=True, exist_ok=True)
        with own.open("x", encoding="utf-8") as file:
            json.dump(identity.new_record(os.getpid()), file)
        write_json(trial.record, trial_record)
    except FileExistsError:
        raise taken from None
    except OSError as error:
        raise InputError(f"cannot create the run folder {run.path}: {error.strerror}. Choose another --out.") from None
    return trial


def _same_launch(run: RunFolder, record: RunRecord, trial: TrialFolder, world_size: int) -> bool:
    """Arguments may differ between the hosts of one launch, so they are not compared."""
    with suppress(ValueError, KeyError):
        found = read_json(run.record)
        same_size = not trial.record.exists() or read_json(trial.record)["ranks"] == world_size
        return same_size and found["source"] == "trace" and found["configs"] == record["configs"]
    return False
