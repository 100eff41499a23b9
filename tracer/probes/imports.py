"""The name under which the launcher imports `after_import`."""

from ..recording.imports import after_import

__all__ = ["after_import"]
