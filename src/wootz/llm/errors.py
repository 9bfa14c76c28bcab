"""Errors that name the file at fault."""

import contextlib
from collections.abc import Iterator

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
