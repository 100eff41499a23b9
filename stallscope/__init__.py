"""Find out why a PyTorch DDP job is slow, what to change, and whether the change worked."""

import sys

__version__ = "0.1.0"


def step() -> None:
    """Mark the end of a training step, in a loop that the tracer cannot recognise. It does nothing when not traced."""
    if (session := sys.modules.get("stallscope.tracer.session")) is not None:
        session.mark_step()
