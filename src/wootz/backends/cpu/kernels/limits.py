"""The benchmark holds the other kernels against these, the plainest that read, copy and multiply.

An item is a chunk of a float32 array, or a fixed number of multiply-adds. Each kernel leaves a result that
depends on all of its work, so that the compiler can drop none and a test can see that none is missing.
"""

import functools
from collections.abc import Callable

from wootz.backends.cpu.isa import LANES, LINE, TARGET
from wootz.backends.cpu.jit import routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.program import Kernel, Program, pointer
from wootz.backends.cpu.simd.basics import STEP, WIDE, Int, Shape, branch, fma, to_float32, zeros
from wootz.backends.cpu.simd.dot import add_own_products
from wootz.backends.cpu.simd.lanes import row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32
from wootz.core.spec import Spec

CHUNK = 16384  # elements
_PER_LINE = LINE // float32.itemsize
_ONE_LINE = Shape(1, _PER_LINE)
_AHEAD = 256  # elements by which a copy prefetches
# More chains than latency × ports, and few enough to stay in registers.
CHAINS = Shape(TARGET.registers * 3 // 4, LANES)
BYTE_CHAINS = Shape(CHAINS.rows, TARGET.register_lanes)
FMA_STEPS = 16384


@traced
def _prefetch(streams: Shape, x: Pointer, at: Int, apart: Int, level: Int) -> None:
    def into(cache: int) -> None:
        for stream in range(streams.rows):
            x.prefetch(at + stream * apart, cache)

    branch(level == 1, lambda: into(1), lambda: into(2))


@traced
def _lines(streams: Shape, x: Pointer, at: Int, apart: Int) -> Tile:
    """Adds up a cache line from each stream."""
    lines = x.load(at, streams, apart)
    return sum((lines[stream] for stream in range(1, streams.rows)), lines[0])


@routine
def _read(first: int, last: int, streams: Shape, x: Pointer, apart: int, sums: Pointer, level: int, ahead: int) -> None:
    for item in range(first, last):
        seen = zeros(_ONE_LINE)
        for i in range(item * CHUNK, (item + 1) * CHUNK, _PER_LINE):
            if level:
                _prefetch(streams, x, i + ahead, apart, level)
            seen += _lines(streams, x, i, apart)
        sums[item] = row_sum(seen)


@traced
def _prefetch_step(x: Pointer, out: Pointer) -> None:
    for line in range(0, STEP, _PER_LINE):
        x.prefetch(line, level=1)
        out.prefetch(line, level=1)


@routine
def _copy(first: int, last: int, x: Pointer, out: Pointer) -> None:
    for i in range(first * CHUNK, last * CHUNK, STEP):
        _prefetch_step(x + i + _AHEAD, out + i + _AHEAD)
        out.store(i, x.load(i, WIDE))


@routine
def _multiply_add(first: int, last: int, factor: float, sums: Pointer) -> None:
    for item in range(first, last):
        own = sums + item * CHAINS.rows * LANES
        chains, step = own.load(0, CHAINS, LANES), to_float32(factor)
        for _ in range(FMA_STEPS):
            chains = fma(step, step, chains)
        own.store(0, chains, LANES)


@routine
def _multiply_bytes(first: int, last: int, quad: int, steps: int, sums: Pointer) -> None:
    for item in range(first, last):
        own = sums + item * BYTE_CHAINS.rows * BYTE_CHAINS.width
        chains = own.load(0, BYTE_CHAINS)
        for _ in range(steps):
            chains = add_own_products(chains, quad)
        own.store(0, chains)


def reader(x: HostArray, sums: HostArray, level: int = 0, ahead: int = 0) -> Callable[[], object]:
    """Sums `x[streams, items × CHUNK + padding]` into `sums[items]`.

    Each stream prefetches so many bytes ahead, into the cache of that level.
    """
    streams, apart = x.shape
    source, target = _pointers(x, sums)
    arguments = Shape(streams, _PER_LINE), source, apart, target, level, ahead // float32.itemsize
    return _bound(_read, len(sums), arguments, x, sums)


def copier(x: HostArray, out: HostArray) -> Callable[[], object]:
    """Copies a whole number of chunks."""
    return _bound(_copy, x.size // CHUNK, _pointers(x, out), x, out)


def multiplier(sums: HostArray, factor: float) -> Callable[[], object]:
    """Adds `factor²` to `sums[items, *CHAINS]`, FMA_STEPS times over."""
    return _bound(_multiply_add, len(sums), (factor, *_pointers(sums)), sums)


def byte_multiplier(sums: HostArray, quad: int, steps: int) -> Callable[[], object]:
    """Adds to each of the int32 `sums[items, *BYTE_CHAINS]` its bytes' products with those of `quad`, repeatedly."""
    return _bound(_multiply_bytes, len(sums), (quad, steps, *_pointers(sums)), sums)


def _specs(*arrays: HostArray) -> list[Spec]:
    return [Spec.dense(array.shape, array.dtype, slot) for slot, array in enumerate(arrays)]


def _pointers(*arrays: HostArray) -> tuple[Pointer, ...]:
    return tuple(pointer(spec, spec.dtype) for spec in _specs(*arrays))


def _bound(kernel: Kernel, items: int, arguments: tuple[object, ...], *arrays: HostArray) -> Callable[[], object]:
    program = Program()
    program.launch(kernel, items, CHUNK * float32.itemsize, *arguments)
    return functools.partial(program.finish(_specs(*arrays)), arrays)
