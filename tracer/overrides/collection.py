"""`cpu.gc_interval`: all ranks collect garbage in the same steps, so that they pause together and not in turn."""

import gc

from .effects import EffectLog
from .steps import after_each_step

_KEY = "cpu.gc_interval"


def keys(log: EffectLog) -> list[str]:
    return log.among(_KEY)


def install(log: EffectLog) -> None:
    def stepped(steps: int) -> None:
        if steps == 1 and not gc.isenabled():
            log.turn_off(_KEY, "the script has turned automatic garbage collection off itself")
        elif steps == 1:
            gc.disable()
            gc.freeze()  # later collections leave out all that set-up built
            log.applied(_KEY)
            log.at_finish(_KEY, check)
        elif steps % log.get(_KEY) == 0:
            gc.collect()

    def check() -> None:
        if gc.isenabled():
            log.missed(_KEY, "the script turned automatic garbage collection on again")

    after_each_step(log, [_KEY], stepped)
