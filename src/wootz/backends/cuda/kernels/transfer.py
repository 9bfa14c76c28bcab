"""This module plans transfer.cu."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wootz.backends.cuda.arguments import rows
from wootz.backends.cuda.program import WARP, Kernel, Launch, Program
from wootz.backends.sizes import count_rows, is_aligned
from wootz.core.dtypes import int64
from wootz.core.sizes import round_up
from wootz.core.spec import Spec, merge_axes

PAYLOAD_AT = 16  # bytes into the arguments of a fill
_FEW, _MOST = 32, 504  # words of a payload; a kernel's arguments may take 4096 bytes


class Payload(NamedTuple):
    words: tuple[int, ...]


def move(program: Program, source: Spec, target: Spec) -> None:
    """Copies integers."""
    source, target = merge_axes(source, target)
    sizes = count_rows(source), source.shape[-1]
    program.launch_threads(Kernel("transfer", "move"), source.size, rows(source), rows(target), *sizes)


def move_bits(program: Program, source: Spec, target: Spec) -> None:
    """Copies between two arrays of any one type, at any alignment."""
    size = source.dtype.itemsize
    if all(is_aligned(spec.expand_last(), size) for spec in (source, target)):
        move(program, *(replace(spec, dtype=np.dtype(f"i{size}")) for spec in (source, target)))
    else:
        move(program, as_bytes(source), as_bytes(target))


def as_bytes(spec: Spec) -> Spec:
    return replace(spec, shape=(*spec.shape, spec.dtype.itemsize), strides=(*spec.strides, 1), dtype=np.dtype("i1"))


def fills(size: int) -> Iterator[tuple[int, int, Launch]]:
    """Cuts so many bytes into pieces.

    It yields each one's start, its size, and the launch that writes it to the array in slot 0.
    """
    for first in range(0, size // 8, _MOST):
        count = min(_MOST, size // 8 - first)
        room = _FEW if count <= _FEW else _MOST
        arguments = Spec.dense((count,), int64, 0, 8 * first), count, Payload((0,) * room)
        yield (
            8 * first,
            8 * count,
            Launch(Kernel("transfer", "fill", (room,)), (1, 1), (round_up(count, WARP), 1), arguments),
        )
