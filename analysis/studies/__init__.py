"""What a sweep says as a whole. A study is recognised from what the sweep varies, and is otherwise null."""

from collections.abc import Sequence

from stallscope.schema.report import ConfigReport
from stallscope.schema.studies import Studies

from ..comparison.repeats import Repeats
from . import differential, effects, link, loaders, parallel, scaling
from .sweep import Sweep


def studies_of(configs: Sequence[ConfigReport], repeats: Repeats) -> Studies:
    sweep = Sweep(configs, repeats)
    return Studies(
        effects=effects.study(sweep) or None,
        scaling=scaling.study(sweep) or None,
        loaders=loaders.study(sweep),
        link=link.study(sweep),
        differential=differential.study(sweep) or None,
        parallel=parallel.study(sweep),
    )
