"""What the machine itself can do, as contenders that take their turns beside the kernels."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from wootz.backends.cpu import threads
from wootz.backends.cpu.kernels import limits as kernels
from wootz.bench import peers
from wootz.bench.results import Measurement
from wootz.bench.timing import Contender, Timer
from wootz.core import arrays
from wootz.core.dtypes import float32, int32
from wootz.core.sizes import ceil_div

READ, FMA, INT8 = "read bandwidth", "FMA peak", "int8 peak"
_STREAMS = (1, 2, 4, 8)
_PREFETCHES = [(0, 0), *itertools.product((1, 2), (1024, 4096, 16384))]  # a cache's level, and the bytes ahead
_STAGGER = 272  # elements between streams, which keep them out of each other's cache sets
_CHUNK_BYTES = kernels.CHUNK * float32.itemsize


@functools.cache
def cache_bytes() -> int | None:
    """The sum of the machine's last-level caches, where the system tells it."""
    caches: dict[str, dict[str, int]] = {}
    for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index*"):
        try:
            level, users, size = ((index / name).read_text() for name in ("level", "shared_cpu_list", "size"))
        except OSError:
            continue
        caches.setdefault(level, {})[users] = int(size.strip().removesuffix("K")) << 10
    return sum(caches[max(caches)].values()) if caches else None


def beyond_cache() -> int:
    """Bytes that have left the cache before they are read again. A virtual machine may understate it."""
    return max(4 * (cache_bytes() or 0), 128 << 20)


def copies_beyond_cache(nbytes: int) -> int:
    return ceil_div(beyond_cache(), nbytes)


def read(nbytes: float) -> dict[str, Contender]:
    call, scale, _ = _best_reader()
    return {READ: Contender(call, scale * nbytes)}


def fma(flops: float) -> dict[str, Contender]:
    sums = arrays.zeros((128 * threads.count(), kernels.CHAINS.rows, kernels.CHAINS.width), float32)
    return {FMA: Contender(kernels.multiplier(sums, 1.0), flops / (2 * kernels.FMA_STEPS * sums.size))}


def int8(ops: float) -> dict[str, Contender]:
    """Each product of two bytes counts as two operations, and a 32-bit sum takes four products a step."""
    sums = arrays.empty((128 * threads.count(), kernels.BYTE_CHAINS.rows, kernels.BYTE_CHAINS.width), int32)
    sums[...] = np.random.default_rng(0).integers(1 << 31, size=sums.shape)  # zeros would draw less power
    call = kernels.byte_multiplier(sums, 0x15273B49, kernels.FMA_STEPS)
    return {INT8: Contender(call, ops / (8 * kernels.FMA_STEPS * sums.size))}


def copy(nbytes: int) -> dict[str, Contender]:
    """Each way to copy so many bytes into an array that exists. The fastest is the limit."""
    source, target = (arrays.empty((ceil_div(nbytes, _CHUNK_BYTES), kernels.CHUNK), float32) for _ in range(2))
    source[...] = target[...] = 1
    calls = {"vector copy": kernels.copier(source, target), "NumPy copy": lambda: np.copyto(target, source)}
    if peers.is_installed(peers.TORCH):
        calls["torch copy"] = functools.partial(arrays.to_torch(target).copy_, arrays.to_torch(source))
    return {name: Contender(call, nbytes / source.nbytes) for name, call in calls.items()}


def measure(timer: Timer) -> Iterator[Measurement]:
    """The limits on their own, for the record."""
    for name, contenders, unit in ((READ, read(1e9), "GB"), (FMA, fma(1e9), "GFLOP"), (INT8, int8(1e9), "GOP")):
        yield Measurement("limits", name, work=1, unit=unit, limits=timer.race(contenders))


@functools.cache
def _best_reader() -> Contender:
    """Processors differ in how many streams they like, and in which prefetches help."""
    memory = arrays.empty((beyond_cache(),), float32)  # four times that many bytes
    memory[...] = 1  # pages never written would all be one page
    readers = {}  # scaled to one byte
    for streams, (level, ahead) in itertools.product(_STREAMS, _PREFETCHES):
        items = memory.size // streams // kernels.CHUNK - 1
        x = memory[: streams * (items * kernels.CHUNK + _STAGGER)].reshape(streams, -1)
        call = kernels.reader(x, arrays.zeros((items,), float32), level, ahead)
        readers[f"{streams} {level} {ahead}"] = Contender(call, 1 / (streams * items * _CHUNK_BYTES))
    timings = Timer().race(readers)
    return readers[min(timings, key=lambda name: timings[name].median)]
