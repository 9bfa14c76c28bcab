"""These routines move whole rows. Float32 buffers are accessed in whole tiles, so they need padding."""

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import PAIR, full
from wootz.backends.cpu.simd.memory import Pointer

PADDING = PAIR.width


@routine
def copy_row(source: Row, to: Row) -> None:
    for i in range(0, to.size, PADDING):
        to.store(i, source.load(i, PAIR))


@routine
def fill_row(to: Row, value: float) -> None:
    for i in range(0, to.size, PADDING):
        to.store(i, full(PAIR, value))


@routine
def widen_row(source: Row, to: Pointer) -> None:
    for i in range(0, source.size, PADDING):
        to.store(i, source.load(i, PAIR))


@routine
def narrow_row(source: Pointer, to: Row) -> None:
    for i in range(0, to.size, PADDING):
        to.store(i, source.load(i, PAIR))


@routine
def prefetch_row(source: Row) -> None:
    for i in range(0, source.size, PADDING):
        source.prefetch(i, PAIR)
