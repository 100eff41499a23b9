"""Errors that are shown to the user as a message, with no traceback."""


class StallscopeError(Exception):
    """The work could not be done. The message names the place, the value and the fix."""

    exit_code = 1


class InputError(StallscopeError):
    """The user's input is wrong: a flag, a sweep file, a path or a run folder."""

    exit_code = 2


class Interrupted(StallscopeError):
    """A signal asked the work to stop, and it has."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal_number
