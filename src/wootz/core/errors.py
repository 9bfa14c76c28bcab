"""Errors and warnings beyond ValueError and TypeError."""

import contextlib
from collections.abc import Iterator


class UnsupportedError(RuntimeError):
    """The named backend or device is absent, or declines the call."""


class BackendError(RuntimeError):
    """A backend accepted a call and then failed."""


class KernelError(BackendError):
    """A user's kernel or planner has a mistake, at the line that the message names."""


class FallbackWarning(UserWarning):
    """A call runs on another backend than the first that has its op."""


USER_ERRORS = (ValueError, TypeError, UnsupportedError, MemoryError)


def with_prefix(name: str, error: Exception) -> Exception:
    """Return one of USER_ERRORS again, its text led by the name of the public function that was called."""
    return next(kind for kind in USER_ERRORS if isinstance(error, kind))(f"{name}: {error}")


@contextlib.contextmanager
def prefixed(name: str) -> Iterator[None]:
    try:
        yield
    except USER_ERRORS as error:
        raise with_prefix(name, error) from None
