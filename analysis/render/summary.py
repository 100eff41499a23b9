"""The top of a report: the verdict, the best config and what to change."""

import shlex
from pathlib import PurePath

from .. import wording
from ..report.trials import Entry
from . import figures
from .blocks import Block, Card, Text
from .findings import advice
from .labels import Labels


def subject(report: Entry) -> Entry | None:
    """The config that the verdict is about: the baseline, or failing that the first that was measured."""
    configs = report["configs"]
    return next((config for config in configs if config["repeats"]), configs[0] if configs else None)


def title(report: Entry) -> str:
    if not report["script"]:
        return "Imported traces" if report["source"] == "import" else "stallscope report"
    command = shlex.join([PurePath(report["script"]).name, *map(str, report["args"])])
    return command if len(command) <= 160 else f"{command[:157]}..."


def subtitle(report: Entry) -> str:
    configs, trials = report["configs"], report["trials"]
    parts = [wording.counted(len(configs), "config")] if len(configs) > 1 else []
    parts.append(wording.counted(len(trials), "trial"))
    if ranks := sorted({trial["ranks"] for trial in trials}):
        hosts = list(dict.fromkeys(host for trial in trials for host in trial["hosts"]))
        where = f" on {', '.join(hosts) if len(hosts) < 3 else f'{len(hosts)} hosts'}" if hosts else ""
        parts.append((f"{ranks[0]} to " if len(ranks) > 1 else "") + wording.counted(ranks[-1], "rank") + where)
    if len(configs) == 1 and configs[0]["settings"]:
        parts.append(figures.assignments(configs[0]["settings"]))
    return ", ".join(parts)


def verdict_text(verdict: Entry) -> Text:
    if verdict["cause"] is None:
        return Text("cannot tell", "faint")
    culprit = f"rank {verdict['rank']}" if verdict["rank"] is not None else verdict["host"]
    return Text(verdict["cause"] + (f" ({culprit})" if culprit else ""), cause=verdict["cause"])


def summary(report: Entry, labels: Labels) -> list[Block]:
    blocks: list[Block] = []
    if report["source"] == "synthetic":
        blocks.append(Text("Synthetic traces: these figures were made up, and nothing was measured.", "warning"))
    if (config := subject(report)) is None:
        return [*blocks, Text("This run has no configs.", "warning")]
    blocks.append(_verdict(report, config))
    if len(report["configs"]) > 1:
        blocks.append(_best(report, labels))
    if lines := _what_to_change(config):
        blocks.append(
            Card(Text("What to change", "strong"), lines, f"in {config['id']}" * (len(report["configs"]) > 1))
        )
    return blocks + list(_cautions(report))


def _what_to_change(config: Entry) -> list[tuple[str, str]]:
    """The largest finding behind the verdict, or else the largest of all."""
    cause, timed = config["verdict"]["cause"], [each for each in config["findings"] if each["at_stake_ms"]]
    if cause is None:
        return []
    if not timed:
        healthy = (
            "No stall is worth removing. What is left is the model's own work: precision, compilation, batch size."
        )
        return [("", healthy)] if cause == "compute" else []
    finding = next((each for each in timed if each["cause"] == cause), timed[0])
    stake = f"Only {finding['at_stake_ms'] / config['step_ms']:.0%} of the step is at stake. " * (cause == "compute")
    return [("", stake + finding["summary"]), *advice(finding)]


def _verdict(report: Entry, config: Entry) -> Card:
    verdict, named = config["verdict"], verdict_text(config["verdict"])
    aside = (
        "" if len(report["configs"]) == 1 else f"the baseline, {config['id']}" if config["baseline"] else config["id"]
    )
    return Card(Text(f"Verdict: {named.text}", "strong", named.cause), [("", verdict["summary"])], aside)


def _best(report: Entry, labels: Labels) -> Card:
    configs = {config["id"]: config for config in report["configs"]}
    if best := report["best"]:
        lines = [
            ("", f"With {figures.assignments(best['settings'])}: {configs[best['config']]['difference']['summary']}")
        ]
        if best["tied_with"]:
            lines.append(("", f"The repeats cannot tell it from {figures.listed(best['tied_with'])}."))
        return Card(Text(f"Best config: {best['config']}, {best['speedup']:.2f}x as fast", "good"), lines)
    compared = [config for config in configs.values() if config["difference"]]
    if not compared:
        missing = "No other config" if report["configs"][0]["repeats"] else "The baseline"
        text = f"{missing} has {'a' if missing != 'The baseline' else 'no'} measured step, so nothing can be compared."
        return Card(Text("Best config: cannot tell", "strong"), [("", text)])
    if all(config["difference"]["significant"] is None for config in compared):
        fastest = min(compared, key=lambda config: config["difference"]["slowdown"])
        leader = labels.long(fastest) if fastest["difference"]["slowdown"] < 0 else "The baseline"
        text = f"{leader} measured fastest, but one trial of each cannot tell that from noise. Run with 3 repeats."
        return Card(Text("Best config: cannot tell", "strong"), [("", text)])
    faster = [c["id"] for c in compared if c["difference"]["significant"] and c["difference"]["slowdown"] < 0]
    passed_over = f"Faster, but with real work left out or a failed trial: {figures.listed(faster)}."
    lines = [("", passed_over if faster else "No config beats it by more than the noise between repeats.")]
    if slower := [c for c in compared if c["difference"]["significant"] and c["difference"]["slowdown"] > 0]:
        slowest = max(slower, key=lambda config: config["difference"]["slowdown"])
        lines.append(("", f"Slowest is {labels.long(slowest)}: {slowest['difference']['summary']}"))
    return Card(Text("Best config: the baseline", "strong"), lines)


def _cautions(report: Entry) -> list[Text]:
    trials, texts = report["trials"], []
    if failed := sum(trial["status"] != "ok" for trial in trials):
        texts.append(f"{failed} of {wording.counted(len(trials), 'trial')} failed: see Failed trials.")
    if absent := [config["id"] for config in report["configs"] if config["status"] == "not run"]:
        texts.append(f"Not run: {figures.listed(absent)}.")
    notes = [*report["notes"], *(note for trial in trials for note in trial["notes"])]
    if any("damaged" in note.lower() or "are missing" in note for note in notes):
        texts.append("Some of the run's files are missing or damaged, and this report is on the rest: see Notes.")
    return [Text(text, "warning") for text in texts]
