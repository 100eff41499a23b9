"""Runs an override between training steps, for the settings that a script's own set-up would otherwise undo."""

from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from .effects import EffectLog

NO_STEP = "no torch optimizer took a step"


def after_each_step(log: EffectLog, keys: list[str], action: Callable[[int], None]) -> None:
    """`action` gets the number of steps done. They are those of the first optimizer that takes one."""
    counted, steps = None, 0

    def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
        nonlocal counted, steps
        counted = counted or id(optimizer)
        if counted == id(optimizer) and log.among(*keys):
            steps += 1
            with log.guard(*keys):
                action(steps)

    log.expect(keys, NO_STEP)
    register_optimizer_step_post_hook(stepped)
