"""Tells an error of a step from one that a signal brought into it, as a time limit does."""

import signal
import traceback


def raised_by_handler(error: BaseException | None) -> BaseException | None:
    """Give the error, or the cause of it, that a signal's handler has raised."""
    handlers = [getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals())]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    while error and not any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        error = error.__cause__
    return error
