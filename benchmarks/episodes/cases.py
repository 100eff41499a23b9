"""The jobs, and what is true of each."""

from dataclasses import dataclass

BEFORE_S, AFTER_S, HEALTHY_S = 20, 34, 120
_CAUSES = {
    "logger": "host",
    "metrics": "host",
    "decode": "preprocess",
    "remote": "input_other",
    "device": "straggler",
    "link": "network",
}


@dataclass(frozen=True)
class Case:
    name: str
    step_ms: int
    ranks: int = 2
    fault: str | None = None
    rank: int | None = None
    size: float = 0
    computes: bool = False

    @property
    def cause(self) -> str:
        assert self.fault
        return "compute" if (self.fault, self.rank) == ("device", None) else _CAUSES[self.fault]

    @property
    def start(self) -> int:
        """The fault's first step. It differs between jobs, so that those that run side by side start apart."""
        return BEFORE_S * 1000 // self.step_ms - sum(self.name.encode()) % 37

    @property
    def arguments(self) -> list[str]:
        if self.computes:
            return ["--computes", f"--step-ms={self.step_ms}", "--steps=1200"]
        if not self.fault:
            return [f"--step-ms={self.step_ms}", f"--steps={HEALTHY_S * 1000 // self.step_ms}"]
        steps = self.start + round(AFTER_S * 1000 / self.step_ms / (1 + self.size))
        words = [f"--step-ms={self.step_ms}", f"--steps={steps}", f"--fault={self.fault}", f"--start={self.start}"]
        return [*words, f"--size={self.size}"] + [f"--rank={self.rank}"] * (self.rank is not None)


def _fault(fault: str, rank: int | None, size: float, step_ms: int, ranks: int = 2) -> Case:
    who = "all" if rank is None else f"rank{rank}"
    return Case(f"{fault}-{who}of{ranks}-{size * 100:.0f}pc-{step_ms}ms", step_ms, ranks, fault, rank, size)


# A size is a share of the model's time, which is a little less than the step: 0.11 is the smallest that costs 10%.
FAULTS = [
    _fault("logger", 0, 0.11, 100),
    _fault("metrics", 1, 0.11, 100),
    _fault("decode", 0, 0.11, 200),
    _fault("remote", 1, 0.11, 100),
    _fault("device", 1, 0.11, 100),
    _fault("link", None, 0.2, 200),
    _fault("logger", None, 0.15, 200),
    _fault("remote", 2, 0.15, 200, ranks=4),
    _fault("device", None, 0.15, 100),
    _fault("logger", 1, 0.5, 50),
    _fault("remote", None, 0.3, 100),
    _fault("device", 0, 0.3, 250),
    _fault("device", 3, 0.11, 200, ranks=4),
    _fault("metrics", 0, 0.2, 200),
    _fault("decode", 1, 0.2, 100),
    _fault("decode", None, 0.11, 200),
    _fault("link", None, 0.5, 200),
    _fault("logger", 1, 0.15, 250, ranks=4),
    _fault("remote", 0, 0.15, 50),
    _fault("device", 0, 0.15, 100),
    _fault("logger", 0, 1.0, 100),
    _fault("remote", 1, 1.0, 200),
]
HEALTHY = [
    Case(f"healthy-{index}-{step_ms}ms", step_ms)
    for index, step_ms in enumerate([50, *[100] * 4, *[200] * 6, *[250] * 4])
]
COMPUTING = Case("healthy-computing", 50, computes=True)  # it fills both cores, and feels every change in their speed
