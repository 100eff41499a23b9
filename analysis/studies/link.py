"""Link speed, bucket size and compression: what helps on which link."""

from stallscope.settings import as_text

from .. import wording
from ..report.trials import Entry
from .sweep import Sweep, named, row_of

_LINK = "network.bandwidth"
_REMEDIES = ("network.bucket_size", "network.compression")
KEYS = (_LINK, *_REMEDIES)


def study(sweep: Sweep) -> Entry | None:
    """All other settings are as in the baseline. On each link, configs are set against that link's first."""
    configs = next(iter(sweep.groups(KEYS)), [])
    keys = [key for key in KEYS if len({config["settings"].get(key) for config in configs}) > 1]
    if not keys or (keys == [_LINK] and len(configs) < 3):
        return None
    links: dict[str, list[Entry]] = {}
    for config in configs:
        links.setdefault(as_text(config["settings"].get(_LINK) or "unlimited"), []).append(config)
    pairs = [(first, config) for first, *others in links.values() for config in others]
    told = {config["id"]: each for (_, config), each in zip(pairs, sweep.significant(pairs), strict=True)}
    rows = {
        link: [_row(config, group[0], keys, told.get(config["id"])) | {"link": link} for config in group]
        for link, group in links.items()
    }
    return {
        "rows": [row for group in rows.values() for row in group],
        "summary": " ".join(_summary(link, group) for link, group in rows.items()),
    }


def _row(config: Entry, first: Entry, keys: list[str], significant: bool | None) -> Entry:
    network = config["network"] or {}
    return {
        **row_of(config, keys),
        "network_ms": config["budget_ms"]["network"],
        "payload_bytes_per_step": network.get("payload_bytes_per_step"),
        "bus_bits_per_s": network.get("bus_bits_per_s"),
        "slowdown": None if config is first else config["step_ms"] / first["step_ms"] - 1,
        "significant": significant,
    }


def _summary(link: str, rows: list[Entry]) -> str:
    first, *others = rows
    text = "With no cap" if link == "unlimited" else f"At {link}"
    share = (first["network_ms"] or 0) / first["step_ms"]
    text += f", network takes {share:.0%} of the {wording.ms(first['step_ms'])} step"
    if helpful := [row for row in others if row["significant"] and row["slowdown"] < 0]:
        best = min(helpful, key=lambda row: row["slowdown"])
        remedy = best | {"settings": {key: value for key, value in best["settings"].items() if key != _LINK}}
        return f"{text}, and {named(remedy)} saves {-best['slowdown']:.0%}."
    if any(row["significant"] is None for row in others):
        return f"{text}, and there are too few repeats to tell what helps."
    return f"{text}, and nothing that was tried helps by more than noise." if others else f"{text}."
