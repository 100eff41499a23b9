"""A question put to the model, and what the model assumes where the run is silent."""

from dataclasses import dataclass, field

from stallscope.schema import Settings


@dataclass(frozen=True)
class Scenario:
    """The run as recorded, with these settings, and without these parts of the budget."""

    settings: Settings = field(default_factory=dict)
    without: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Assumptions:
    guessed_costs: float = 1  # scales every cost that the run did not measure
    disk: int = 0  # more readers at once: -1 gain in proportion, 0 as the reads suggest, 1 gain nothing
    jitter_steps: int = 8  # an added rank takes its times from a recorded rank's steps, up to this far away


LIKELY = Assumptions()
HOPEFUL = Assumptions(guessed_costs=0.4, disk=-1, jitter_steps=0)
GLOOMY = Assumptions(guessed_costs=2.5, disk=1, jitter_steps=1000)
