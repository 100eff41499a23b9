"""stallscope run"""

from pathlib import Path

from stallscope.errors import InputError
from stallscope.schema import Settings
from stallscope.settings import parse_assignments

from . import remote
from . import running as options


def run(
    script: options.Script,
    args: options.Args = None,
    module: options.Module = False,
    nodes: options.Nodes = None,
    ranks_per_node: options.RanksPerNode = None,
    steps: options.Steps = options.STEPS,
    warmup: options.Warmup = None,
    repeats: options.Repeats = options.REPEATS,
    assignments: options.Set = None,
    data: options.Data = None,
    timeout: options.Timeout = None,
    out: options.Out = None,
    dry_run: options.DryRun = False,
    resume: options.Resume = False,
    fresh: options.Fresh = False,
    profile: options.Profile = False,
    address: remote.Address = None,
    cluster: remote.Cluster = None,
    detach: remote.Detach = False,
    wait: remote.Wait = None,
) -> None:
    """Run a training script as repeated trials of one config, and say where each step's time goes."""
    from stallscope.orchestrator.sweep.plan import describe, make_plan

    target = remote.target_of(address, cluster, detach, wait)
    options.check_script(script, module)
    plan = make_plan(
        script,
        [settings_from(assignments, nodes, ranks_per_node)],
        module=module,
        args=args or [],
        data=data or [] if target else options.data_paths(data),
        steps=steps,
        warmup=warmup,
        repeats=repeats,
        timeout_s=options.timeout_seconds(timeout),
        workdir=Path.cwd(),
    )
    if target:
        remote.submit(target, plan, out, dry_run, detach, wait, resume=resume, fresh=fresh, profile=profile)
    elif dry_run:
        print(describe(plan))
    else:
        options.run_and_report(plan, out, resume=resume, fresh=fresh, profile=profile)


def settings_from(assignments: list[str] | None, nodes: int | None, ranks_per_node: int | None) -> Settings:
    settings = parse_assignments(assignments or [])
    for key, number in (("nodes", nodes), ("ranks_per_node", ranks_per_node)):
        flag = f"--{key.replace('_', '-')} {number}"
        if number is not None and number < 1:
            raise InputError(f"{flag}: it must be at least 1")
        if number is not None and settings.setdefault(key, number) != number:
            raise InputError(f"{flag} and --set {key}={settings[key]} disagree: keep one")
    return settings
