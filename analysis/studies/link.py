"""Link speed, bucket size and compression: what helps on which link."""

from stallscope.schema.report import ConfigReport
from stallscope.schema.studies import LinkRow, LinkStudy
from stallscope.settings import as_text

from .. import wording
from .sweep import Sweep, named, row_of

_LINK = "network.bandwidth"
_REMEDIES = ("network.bucket_size", "network.compression")
KEYS = (_LINK, *_REMEDIES)


def study(sweep: Sweep) -> LinkStudy | None:
    """All other settings are as in the baseline. On each link, configs are set against that link's first."""
    configs = next(iter(sweep.groups(KEYS)), [])
    keys = [key for key in KEYS if len({config.settings.get(key) for config in configs}) > 1]
    if not keys or (keys == [_LINK] and len(configs) < 3):
        return None
    links: dict[str, list[ConfigReport]] = {}
    for config in configs:
        links.setdefault(as_text(config.settings.get(_LINK) or "unlimited"), []).append(config)
    rows = {link: [_row(sweep, link, config, group[0], keys) for config in group] for link, group in links.items()}
    summary = " ".join(_summary(link, group) for link, group in rows.items())
    return LinkStudy([row for group in rows.values() for row in group], summary)


def _row(sweep: Sweep, link: str, config: ConfigReport, first: ConfigReport, keys: list[str]) -> LinkRow:
    change = None if config is first else sweep.change(first, config)
    return LinkRow(
        **row_of(config, keys),
        link=link,
        network_ms=config.budget_ms["network"],
        payload_bytes_per_step=config.network.payload_bytes_per_step if config.network else None,
        bus_bits_per_s=config.network.bus_bits_per_s if config.network else None,
        slowdown=change.ratio - 1 if change else None,
        significant=change.significant if change else None,
    )


def _summary(link: str, rows: list[LinkRow]) -> str:
    first, *others = rows
    text = "With no cap" if link == "unlimited" else f"At {link}"
    share = (first.network_ms or 0) / first.step_ms
    text += f", network takes {share:.0%} of the {wording.ms(first.step_ms)} step"
    best = min((row for row in others if row.significant), key=lambda row: row.slowdown or 0, default=first)
    if (saved := -(best.slowdown or 0)) > 0:
        return f"{text}, and {named(best, hidden=_LINK)} saves {saved:.0%}."
    if any(row.significant is None for row in others):
        return f"{text}, and there are too few repeats to tell what helps."
    return f"{text}, and nothing that was tried helps by more than noise." if others else f"{text}."
