"""What a call becomes on the CPU: launches of kernels, with arguments that hold no address.

An eager call and a replay run the same program. Each supplies the addresses of its own operands.
"""

import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wootz.backends.cpu import pool, threads
from wootz.backends.cpu.isa import LINE
from wootz.backends.cpu.jit import native
from wootz.backends.cpu.jit.tile import F64, Tile
from wootz.backends.cpu.jit.tracing import Leaf, Tree, flatten
from wootz.backends.cpu.pool import POOL
from wootz.backends.cpu.simd.arrays import FastRow, Row, Rows, type_code
from wootz.backends.cpu.simd.basics import STEP
from wootz.backends.cpu.simd.memory import Pointer, Words
from wootz.backends.sizes import round_up
from wootz.core import arrays
from wootz.core.dtypes import DType, float32, int64
from wootz.core.memory import require_memory
from wootz.core.op import Operands
from wootz.core.spec import Spec, merge_axes
from wootz.core.weight import Packed

_GRAIN_COST = 8192  # the least work worth sharing out: about a microsecond
_SLOT_BITS = 4
_PAGE = 4096
_WORTH_KEEPING = 64 << 20  # bytes of a workspace; a larger one lasts for one call


class Argument(Leaf):
    """A word that a kernel gets at run time. Its kind says how the kernel's entry reads it."""

    def __init__(self, kind: str, word: Any) -> None:
        super().__init__(word)
        self._kind = kind

    @property
    def kind(self) -> str:
        return self._kind


def variable(value: float) -> Any:
    """A number for a Record's field, where a bare one would be compiled in."""
    if isinstance(value, float):
        return Argument("float", struct.unpack("q", struct.pack("d", value))[0])
    return Argument("integer", int(value))


def pointer(spec: Spec, dtype: DType) -> Pointer:
    return Pointer(Argument("operand", spec.offset << _SLOT_BITS | spec.slot), dtype)


def are_fast(*specs: Spec | None, tile: int = STEP) -> bool:
    """Whether these operands can be FastRows, and deserve to be: all of one type, as they are in a model."""
    present = [spec for spec in specs if spec]
    return all(s.dtype == present[0].dtype and s.has_dense_rows and s.shape[-1] % tile == 0 for s in present)


def row(spec: Spec | None, fast: bool = False) -> Row:
    """The first row of an operand, which may be absent."""
    address, code, step, size, dense_size = Argument("operand", 0), 0, 0, 0, 0
    if spec is not None:
        address, code, size = pointer(spec, spec.dtype).address, type_code(spec.dtype), spec.shape[-1]
        step, dense_size = (spec.dtype.itemsize, size) if spec.has_dense_rows else (spec.strides[-1], 0)
    if fast:
        return FastRow(address, code, step, variable(size), variable(dense_size))
    return Row(address, *map(variable, (code, step, size, dense_size)))


def rows(spec: Spec | None, indices: int = 1, fast: bool = False) -> Rows:
    """An operand as rows, each picked by this many indices."""
    if spec is None:
        return Rows(row(None, fast), Argument("table", (0, 0)), (variable(0),) * (indices - 1))
    (outer,) = merge_axes(Spec(spec.shape[:-indices], spec.strides[:-indices], spec.dtype, spec.slot))
    axes = reversed(list(zip((0, *outer.shape[1:]), outer.strides, strict=True)))
    table = Argument("table", tuple(word for axis in axes for word in axis))
    return Rows(row(spec, fast), table, tuple(map(variable, spec.strides[-indices:-1])))


def per_row(spec: Spec | None, shape: tuple[int, ...]) -> Rows:
    """An operand that broadcasts to `shape`, as rows of one element."""
    return rows(spec and spec.broadcast_to(shape).expand_last())


class Program:
    """Collects the launches of one call, and the memory that they work in."""

    def __init__(self) -> None:
        self._launches: list[int] = []
        self._bytes = {"temp": 0, "scratch": 0}
        self._users = 1  # the most threads that a launch can occupy

    def temp(self, count: int, dtype: DType = float32) -> Pointer:
        """Memory that all threads and launches of the call share."""
        return self._allocate("temp", count, dtype)

    def scratch(self, count: int, dtype: DType = float32) -> Pointer:
        """Memory of which each thread has its own."""
        return self._allocate("scratch", count, dtype)

    def _allocate(self, kind: str, count: int, dtype: DType) -> Pointer:
        offset = self._bytes[kind]
        self._bytes[kind] += round_up(count * dtype.itemsize, LINE)
        return Pointer(Argument(kind, offset), dtype)

    def launch(self, kernel: Any, items: int | Pointer, cost: int, *arguments: Any) -> None:
        """Have `kernel(first, last, *arguments)` called on ranges that cover the items.

        `items` may be a temp in which an earlier launch leaves their number. `cost` is roughly the bytes that
        an item reads. Numbers among the arguments arrive at run time; any other constant makes a variant.
        """
        tree, parts = flatten(tuple(variable(a) if isinstance(a, int | float) else a for a in arguments))
        words, tables = [], list[int]()
        for part in parts:
            words.append(len(parts) + len(tables) if isinstance(part, tuple) else part)
            tables += part if isinstance(part, tuple) else ()
        count = items if isinstance(items, int) else ~items.address.parts[0]
        grain = max(-(-_GRAIN_COST // max(1, cost)), count >> 30)  # the pool counts grains in 31 bits
        self._users = max(self._users, -(-count // grain) if count >= 0 else threads.MAX_THREADS)
        size = pool.ARGUMENTS + len(words) + len(tables)
        self._launches += [size, _entry(kernel, tree), count, grain, *words, *tables]

    def finish(self, specs: Sequence[Spec | None]) -> "Runner":
        used = sum(1 << spec.slot for spec in specs if spec)
        # Prefetchers run on to the end of a page, and would take lines from under the next thread.
        temp, scratch = (round_up(size, _PAGE) for size in self._bytes.values())
        code = np.array([used, temp, scratch, *self._launches, 0], int64)
        weight = next((spec.slot for spec in specs if spec and spec.layout), None)
        require_memory("its working space", temp + scratch * min(self._users, threads.count()))
        return Runner(code, (temp, scratch, self._users), weight, pool.run_call())


@functools.cache
def _entry(kernel: Any, tree: Tree) -> int:
    def body(arguments: Tile, first: Tile, last: Tile, frame: Tile, temps: Tile, scratch: Tile) -> None:
        def read() -> Iterator[Any]:
            for index, kind in enumerate(tree.kinds()):
                word = Words(arguments)[index]
                if kind == "operand":
                    word = Words(frame)[word & (1 << _SLOT_BITS) - 1] + (word >> _SLOT_BITS)
                elif kind == "table":
                    word = (Words(arguments) + word).address
                elif kind in ("temp", "scratch"):
                    word += temps if kind == "temp" else scratch
                yield (word.view(F64) if kind == "float" else word).value

        kernel(first, last, *tree.build(read(), Tile))

    return native.address_of(kernel.__name__.strip("_"), f"{kernel} {tree}", body, 6)


class _Workspace:
    """A calling thread's temps, and scratch space for its whole team."""

    def __init__(self, team: int, size: int) -> None:
        self.team, self.size = team, size
        memory = np.empty(size + _PAGE + pool.HEADER_BYTES, np.uint8)
        start = -(arrays.address(memory) + pool.HEADER_BYTES) % _PAGE
        self.words = memory[start : start + pool.HEADER_BYTES].view(int64)
        self.words[[pool.POOL_ADDRESS, pool.TEAM]] = POOL.address, team


class _Caller(threading.local):
    workspace = _Workspace(0, 0)


_caller = _Caller()


def _workspace(needs: tuple[int, ...]) -> arrays.HostArray:
    """One with room for the temps and for the scratch of so many threads. It also starts the pool's workers."""
    (temp, scratch, users), space, team = needs, _caller.workspace, threads.chosen or threads.count()
    size = temp + scratch * (team if team < users else users)
    if team != space.team or team > POOL.threads or size > space.size:
        POOL.grow(team)
        space = _Workspace(team, max(space.size, size))
        if size <= _WORTH_KEEPING:
            _caller.workspace = space
    return space.words


@dataclass(frozen=True, slots=True)
class Runner:
    code: arrays.HostArray
    needs: tuple[int, int, int]  # of a workspace
    weight: int | None  # the operand that is a Weight
    entry: Callable[..., None]

    def __call__(self, operands: Operands) -> None:
        if (weight := self.weight) is not None:
            operands = (*operands[:weight], operands[weight]._data, *operands[weight + 1 :])
        self.entry(_workspace(self.needs), self.code, *operands)


class Recording:
    """Programs with their operands' addresses, which one native call runs in order."""

    def __init__(self, steps: Sequence[tuple[Runner, Operands]]) -> None:
        held: Any = [[item._data if isinstance(item, Packed) else item for item in operands] for _, operands in steps]
        frames = np.array([0 if a is None else arrays.address(a) for frame in held for a in frame], int64)
        starts = arrays.address(frames) + frames.itemsize * np.cumsum([0, *map(len, held[:-1])])
        self._steps = np.append(np.column_stack([[arrays.address(run.code) for run, _ in steps], starts]), 0)
        self._alive = steps, held, frames
        self._needs = tuple(map(max, zip(*(run.needs for run, _ in steps), strict=True)))
        self._entry = pool.run_steps()

    def __call__(self) -> None:
        self._entry(_workspace(self._needs), self._steps)
