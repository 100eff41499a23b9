"""A prediction for people to read."""

from .. import wording
from ..attribution.verdict import MEANING
from ..report.trials import Entry
from . import figures
from .blocks import Block, Card, Cell, Document, Section, Table, Text


def of_prediction(prediction: Entry) -> Document:
    asked = [figures.assignments(prediction["settings"]), *(f"without {cause}" for cause in prediction["without"])]
    replay = prediction["replay"]
    replayed = f"{wording.ms(replay['step_ms'])} against the recorded {wording.ms(prediction['recorded_ms'])}"
    replayed += f" ({replay['error']:+z.1%}; past {replay['limit']:.0%} the model declines)"
    top: list[Block]
    if prediction["declined"]:
        top = [Card(Text("No prediction", "warning"), [("", prediction["summary"]), ("Replay", replayed)])]
    else:
        top = [_card(prediction, replayed), _table(prediction)]
    sections = [
        Section("extrapolation", "Extrapolation", [Text(text, "warning") for text in prediction["extrapolation"]]),
        Section("notes", "Notes", [Text(text) for text in prediction["notes"]]),
    ]
    subtitle = f"{prediction['config']}: {', '.join(filter(None, asked)) or 'as recorded'}"
    return Document("Prediction", subtitle, top, sections[bool(prediction["declined"]) :])


def _card(prediction: Entry, replayed: str) -> Card:
    low, high, recorded = prediction["low_ms"], prediction["high_ms"], prediction["recorded_ms"]
    change = f"{prediction['step_ms'] / recorded - 1:+z.0%}"
    title = Text(f"{wording.ms(prediction['step_ms'])} a step ({change})", "good" if high < recorded else "strong")
    cause, cost_ms = prediction["next_bottleneck"]["cause"], prediction["next_bottleneck"]["cost_ms"]
    interval = f"{wording.ms(low)} to {wording.ms(high)}"
    lines = [
        ("Interval", interval + (", which includes no change" if low <= recorded <= high else "")),
        ("Then", f"{cause} is the bottleneck: {wording.ms(cost_ms)} of {MEANING[cause]}"),
        ("Replay", replayed),
    ]
    return Card(title, lines, "extrapolated" if prediction["extrapolated"] else "")


def _table(prediction: Entry) -> Table:
    rows: list[list[Cell]] = [
        [name, figures.number(prediction[step]), figures.number(prediction[f"{prefix}samples_per_s"])]
        for name, step, prefix in (("recorded", "recorded_ms", "recorded_"), ("predicted", "step_ms", ""))
    ]
    return Table(["", "step ms", "samples/s"], "lrr", rows)


def row_of(prediction: Entry) -> Entry:
    """For CSV."""
    times = ("recorded_ms", "step_ms", "low_ms", "high_ms", "gain_ms", "samples_per_s")
    return {
        "config": prediction["config"],
        **prediction["settings"],
        "without": " ".join(prediction["without"]),
        **{key: prediction[key] for key in times},
        "next_bottleneck": (prediction["next_bottleneck"] or {}).get("cause"),
        "replay_error": prediction["replay"]["error"],
        **{key: prediction[key] for key in ("extrapolated", "declined")},
    }
