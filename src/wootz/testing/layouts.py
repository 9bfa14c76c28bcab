"""The ways in which a case may lay an array out in memory."""

from collections.abc import Callable
from dataclasses import dataclass

from wootz.core.spec import Shape, dense_strides


def _dense(shape: Shape) -> Shape:
    return dense_strides(shape, 1)


@dataclass(frozen=True)
class Layout:
    name: str
    strides: Callable[[Shape], Shape] = _dense  # in elements
    skip: int = 0  # elements from a cache line's start to the array's
    skip_bytes: int = 0
    writable: bool = True
    buffer: str | None = None  # the arrays of one call that name the same buffer share it


def _heads_first(shape: Shape) -> Shape:
    _, tokens, heads, dim = shape
    return heads * tokens * dim, dim, tokens * dim, 1


DENSE = Layout("dense")
TRANSPOSED = Layout("transposed", lambda shape: _dense(shape[::-1])[::-1])
PADDED = Layout("padded", lambda shape: _dense(tuple(size + 3 for size in shape)))
STEPPED = Layout("stepped", lambda shape: tuple(2 * stride for stride in _dense(shape)))
REVERSED = Layout("reversed", lambda shape: tuple(-stride for stride in _dense(shape)))
SHIFTED = Layout("shifted", skip=1)
UNALIGNED = Layout("unaligned", skip_bytes=1)
READ_ONLY = Layout("read-only", writable=False)
HEADS_FIRST = Layout("heads-first", _heads_first)
BROADCAST = Layout("broadcast", lambda shape: (0, *_dense(shape[1:])))  # for arrays whose rows are equal
FAR = Layout("2^30-apart", lambda shape: (2**30, *_dense(shape[1:])))

FOR_OUTPUTS = (TRANSPOSED, PADDED, STEPPED, REVERSED, SHIFTED, UNALIGNED)
FOR_INPUTS = (*FOR_OUTPUTS, READ_ONLY)


def columns(start: int, width: int, buffer: str | None = None) -> Layout:
    """Lays each row out as a slice, from `start` on, of a row of `width` elements."""
    return Layout(f"from-{start}-of-{width}", lambda shape: (width, *_dense(shape[1:])), start, buffer=buffer)
