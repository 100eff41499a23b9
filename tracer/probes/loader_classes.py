"""The DataLoader classes to patch. torchdata's is a subclass in name only: it calls none of its parent's methods."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from ..recording.imports import after_import

_TORCHDATA = "torchdata.stateful_dataloader.stateful_dataloader"


def for_each_loader_class(patch: Callable[[Any], None]) -> None:
    """Now or as it is imported."""
    patch(dataloader.DataLoader)
    after_import(_TORCHDATA, lambda: patch(sys.modules[_TORCHDATA].StatefulDataLoader))


def workers_iterator(loader_class: type) -> Any:
    """The private class of its iterators that have workers."""
    if loader_class is dataloader.DataLoader:
        return dataloader._MultiProcessingDataLoaderIter
    return sys.modules[_TORCHDATA]._StatefulMultiProcessingDataLoaderIter
