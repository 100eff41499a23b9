"""What a sweep says as a whole. A study is recognised from what the sweep varies, and is otherwise null."""

from collections.abc import Mapping, Sequence

from ..report.trials import Entry
from . import differential, effects, link, loaders, parallel, scaling
from .sweep import Sweep


def studies_of(configs: Sequence[Entry], trials: Mapping[str, Sequence[Entry]]) -> Entry:
    sweep = Sweep(configs, trials)
    return {
        "effects": effects.study(sweep) or None,
        "scaling": scaling.study(sweep) or None,
        "loaders": loaders.study(sweep),
        "link": link.study(sweep),
        "differential": differential.study(sweep) or None,
        "parallel": parallel.study(sweep),
    }
