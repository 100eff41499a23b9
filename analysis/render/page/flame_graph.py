"""A flame graph of the step: causes at the top, and the sampled call stacks beneath each."""

from collections import defaultdict
from collections.abc import Sequence

from stallscope.schema.causes import COLOURS
from stallscope.schema.report import ConfigReport

from ... import wording
from ..labels import Labels
from .figure import PALE, Figure, Panel, figure, label

_ROW_HEIGHT = 26
_DEEPEST = 14  # rows that are drawn at once; a click shows what lies below


def panel(configs: Sequence[ConfigReport], labels: Labels) -> Panel:
    sampled = [config for config in configs if any(stack.frames for stack in config.stacks)]
    return Panel({labels.long(config): [_flame_graph(config)] for config in sampled})


def _flame_graph(config: ConfigReport) -> Figure:
    spent: dict[tuple[str, ...], float] = defaultdict(float)
    own: dict[tuple[str, ...], float] = defaultdict(float)
    for stack in (stack for stack in config.stacks if stack.ms > 0):
        path = ("step", stack.cause, *stack.frames)
        own[path] += stack.ms
        for depth in range(1, len(path) + 1):
            spent[path[:depth]] += stack.ms
    ids = {path: str(number) for number, path in enumerate(spent)}
    trace = {
        "type": "icicle",
        "ids": list(ids.values()),
        "parents": [ids.get(path[:-1], "") for path in ids],
        "labels": [label(_short(path[-1])) for path in ids],
        "values": [own[path] for path in ids],
        "hovertext": [f"{label(path[-1], whole=True)}: {wording.ms(ms)}" for path, ms in spent.items()],
        "marker": {"colors": [COLOURS[path[1]] if path[1:] else PALE for path in ids]},
        "leaf": {"opacity": 1},
        "tiling": {"orientation": "v"},
        "maxdepth": _DEEPEST,
        "textposition": "middle left",
    }
    caption = "Each cause's time per step, by call stack. Click a frame to zoom in."
    height = 60 + _ROW_HEIGHT * min(max(map(len, ids)), _DEEPEST)
    return figure(caption, [trace], height, uniformtext={"minsize": 10, "mode": "hide"}, margin={"t": 28, "b": 8})


def _short(frame: str) -> str:
    """A library's frame by its last two names. The user's, which end in their place, stay whole."""
    return frame if frame.endswith(")") else ".".join(frame.split(".")[-2:])
