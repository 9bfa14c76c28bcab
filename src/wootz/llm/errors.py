"""Errors that name the file at fault."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

_LONGEST_CAUSE = 400  # characters


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """Blames the block's errors on a file, in one short line. They may quote it, so controls are escaped."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RecursionError) as error:
        cause = str(error)
        if len(cause) > _LONGEST_CAUSE:
            cause = f"{cause[: _LONGEST_CAUSE // 2]} ... {cause[-_LONGEST_CAUSE // 4 :]}"
        escaped = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in cause)
        raise ValueError(f"{file}: {escaped}") from None


def require_all(*checks: Callable[[], Any]) -> list[Any]:
    """Gives the checks' results, or all their refusals at once, so that a user does not meet them one by one."""
    results, causes = [], []
    for check in checks:
        try:
            results.append(check())
        except ValueError as error:
            causes.append(str(error))
    if len(causes) > 1:  # the lists of what is supported would crowd out the names
        causes = [re.sub(r" \(only [^()]*\)$", "", cause) for cause in causes]
    if causes:
        raise ValueError("; ".join(causes))
    return results
