"""This is `causal_conv1d`. An item is a strip of one sequence's channels, whose last W inputs it keeps in a ring."""

from dataclasses import replace

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.recurrent.sequences import Sequences, locate
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd import functions
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, Int, fma, repeat, zeros
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_STRIP = 512  # channels
_AHEAD = 2  # tokens. A strip's rows lie too far apart for the processor's own prefetching.


@routine
def _widen(source: Row, to: Pointer) -> None:
    for i in range(0, source.size, STEP):
        to.store(i, source.load(i))


class _Strided(Record):
    """These are weights of any layout, as a row for each tap."""

    taps: Rows
    count: Int

    def read(self, start: Int, size: Int, to: Pointer) -> None:
        repeat(self.count, lambda j: _widen(self.taps[j].part(start, size), to + j * _STRIP))


class _Interleaved(Record):
    """These are dense weights with so few taps that shuffles can take them apart."""

    values: Row
    count: int

    def read(self, start: Int, size: Int, to: Pointer) -> None:
        def part(vector: Tile) -> None:
            values = self.values.load((start + vector * LANES) * self.count)
            for j in range(self.count):
                to.store(j * _STRIP + vector * LANES, values.take(range(j, self.count * LANES, self.count)))

        repeat((size + (STEP - 1)) // STEP * (STEP // LANES), part)


class _Work(Record):
    taps: Pointer  # [W, _STRIP]
    ring: Pointer  # [W, _STRIP]
    bias: Pointer


@traced
def _silu(y: Tile) -> Tile:
    return y / (1 + functions.exp(-y))


@routine
def _convolve(
    first: int,
    last: int,
    found: Sequences,
    x: Rows,
    weight: _Strided | _Interleaved,
    state: Rows,
    bias: Row,
    activates: int,
    work: _Work,
    out: Rows,
    width: int,
) -> None:
    strips = (x.width + _STRIP - 1) // _STRIP
    for item in range(first, last):
        sequence, start = item // strips, item % strips * _STRIP
        begin, length, slot = found.starts[sequence], found.lengths[sequence], found.slots[sequence]
        if length == 0:
            continue
        size = min(_STRIP, x.width - start)
        weight.read(start, size, work.taps)
        if bias.present:
            _widen(bias.part(start, size), work.bias)
        for j in range(width - 1):
            _widen(state[slot, j].part(start, size), work.ring + j * _STRIP)
        newest = width - 1
        for t in range(begin, begin + length):
            source, to = x[t].part(start, size), out[t].part(start, size)
            coming = x[min(t + _AHEAD, begin + length - 1)].part(start, size)
            for i in range(0, size, STEP):
                coming.prefetch(i)
                work.ring.store(newest * _STRIP + i, source.load(i))
                y, place = work.bias.load(i, WIDE) if bias.present else zeros(WIDE), newest
                for j in range(width):
                    place = place + 1 if place + 1 < width else 0
                    y = fma(work.taps.load(j * _STRIP + i, WIDE), work.ring.load(place * _STRIP + i, WIDE), y)
                to.store(i, _silu(y) if activates else y)
            newest = newest + 1 if newest + 1 < width else 0
        for j in range(width - 1):
            kept, values = state[slot, j].part(start, size), work.ring + (newest + 1 + j) % width * _STRIP
            for i in range(0, size, STEP):
                kept.store(i, values.load(i, WIDE))


def causal_conv1d(
    program: Program,
    x: Spec,
    weight: Spec,
    state: Spec,
    bias: Spec | None,
    q_lens: Spec | None,
    slots: Spec | None,
    out: Spec,
    activation: str | None,
) -> None:
    (channels, width), itemsize = weight.shape, weight.dtype.itemsize
    found, count = locate(program, q_lens, slots, state, out)
    taps: _Strided | _Interleaved = _Strided(rows(weight.transpose([1, 0])), variable(width))
    if width in (3, 4) and weight.strides == (width * itemsize, itemsize):  # as models have them
        taps = _Interleaved(row(replace(weight, shape=(weight.size,), strides=(itemsize,))), width)
    work = _Work(program.scratch(width * _STRIP), program.scratch(width * _STRIP), program.scratch(_STRIP))
    cost = 8 * min(channels, _STRIP) * (width + x.shape[0] // max(count, 1))
    arguments = found, rows(x), taps, rows(state, 2), row(bias), activation is not None, work, rows(out), width
    program.launch(_convolve, count * ceil_div(channels, _STRIP), cost, *arguments)
