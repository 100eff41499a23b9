"""The settings that `tune` changes only with --allow, and why."""

from collections.abc import Iterable
from typing import NamedTuple

from stallscope.errors import InputError
from stallscope.settings.kinds import nearest


class Consent(NamedTuple):
    name: str  # for short, in place of the key
    reason: str  # completes "KEY ..."


_MATHEMATICS = "changes the training's mathematics"
NEEDED = {
    "batch.per_rank": Consent("batch", _MATHEMATICS),
    "compute.autocast": Consent("autocast", _MATHEMATICS),
    "compute.tf32": Consent("tf32", _MATHEMATICS),
    "compute.compile": Consent("compile", "changes rounding, and takes long to start"),
    "compute.fused_optimizer": Consent("fused", "changes the optimizer's rounding"),
    "cpu.gc_interval": Consent("gc", "keeps garbage for longer"),
    "network.compression": Consent("compression", _MATHEMATICS),
    "memory.non_blocking": Consent("non_blocking", "races with a pinned buffer that the script refills"),
    "loader.num_workers": Consent("workers", "can change what an IterableDataset yields"),
}


def allowed_keys(given: Iterable[str]) -> list[str]:
    """The keys that the values of --allow name. Each is a key or its short name, or several with commas between."""
    keys = {consent.name: key for key, consent in NEEDED.items()} | {key: key for key in NEEDED}
    names = [name.strip() for each in given for name in each.split(",")]
    for name in names:
        if name not in keys:
            hint = f" Did you mean {close}?" if (close := nearest(name, keys)) else ""
            known = ", ".join(consent.name for consent in NEEDED.values())
            raise InputError(f"--allow {name}: tune asks only about {known}.{hint}")
    return list(dict.fromkeys(keys[name] for name in names))
