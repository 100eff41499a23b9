"""Measures what the model is given to train on, which tells uneven batches from uneven ranks."""

from torch import Tensor

from stallscope.schema.records import RankRecord


class InputShapes:
    """Keeps the shapes of the smallest and the largest input in the rank's record."""

    def __init__(self, record: RankRecord) -> None:
        self._record = record
        self._least, self._most = float("inf"), 0

    def count(self, tensors: list[Tensor]) -> int:
        """The elements of one forward pass's input."""
        elements = sum(map(Tensor.numel, tensors))
        if elements and not self._least <= elements <= self._most:
            main = max(tensors, key=Tensor.numel)
            shape = [main.numel()] if main.is_nested else list(main.shape)
            shapes = self._record.setdefault("input_shapes", {})
            if elements < self._least:
                self._least, shapes["smallest"] = elements, shape
            if elements > self._most:
                self._most, shapes["largest"] = elements, shape
        return elements
