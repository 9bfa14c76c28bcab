"""On the CPU a call becomes a program: launches of kernels, with arguments that hold no address.

An eager call and a replay run the same program. Each supplies the addresses of its own operands.
"""

import functools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from wootz.backends.cpu import gateway, pool, threads, workspace
from wootz.backends.cpu.isa import LINE
from wootz.backends.cpu.jit import native
from wootz.backends.cpu.jit.tile import F64, Tile
from wootz.backends.cpu.jit.tracing import Leaf, Tree, flatten
from wootz.backends.cpu.simd.arrays import FastRow, Row, Rows, type_code
from wootz.backends.cpu.simd.basics import STEP
from wootz.backends.cpu.simd.memory import Pointer, Words
from wootz.core import arrays
from wootz.core.dtypes import DType, float32, int64
from wootz.core.memory import require_memory
from wootz.core.op import Operands
from wootz.core.sizes import ceil_div, round_up
from wootz.core.spec import Spec, merge_axes
from wootz.core.weight import Packed

_GRAIN_COST = 8192  # the least work worth sharing out: about a microsecond
# Sharing a launch takes about a microsecond, and a tenth of one more for each thread. These are worth so much cost.
_WORTH_SHARING, _THREAD_COST = 32768, 2048
_SLOT_BITS = 4
MAX_OPERANDS = 1 << _SLOT_BITS

Kernel = Callable[..., None]  # a routine that takes `(first, last, *arguments)`
# An argument's word is a number, or an offset: into an operand (above its slot), the launch, the temps or the scratch.
Kind = Literal["integer", "float", "operand", "table", "temp", "scratch"]


class Argument(Leaf):
    """An argument is a word that a kernel gets at run time. Its kind says how the kernel's entry reads it."""

    def __init__(self, kind: Kind, word: int | tuple[int, ...]) -> None:
        super().__init__(word)
        self._kind = kind

    @property
    def kind(self) -> Kind:
        return self._kind


def variable(value: float) -> Argument:
    """Wraps a number for a Record's field, where a bare one would be compiled in."""
    if isinstance(value, float):
        return Argument("float", struct.unpack("q", struct.pack("d", value))[0])
    return Argument("integer", int(value))


def pointer(spec: Spec, dtype: DType) -> Pointer:
    """Points to an operand's first element, as one of `dtype`."""
    return Pointer(Argument("operand", spec.offset << _SLOT_BITS | spec.slot), dtype)


def table_of(words: tuple[int, ...]) -> Pointer:
    """Points to a list of integers that the launch holds."""
    return Pointer(Argument("table", words), int64)


def temp_at(temp: Pointer, index: int) -> Pointer:
    """Points to an element of a temp."""
    return temp.replace(address=Argument("temp", temp.address.parts[0] + index * temp.dtype.itemsize))


def are_fast(*specs: Spec | None, tile: int = STEP) -> bool:
    """Tells whether these operands can be FastRows, and deserve to be: all of one type, as they are in a model."""
    present = [spec for spec in specs if spec]
    return all(s.dtype == present[0].dtype and s.has_dense_rows and s.shape[-1] % tile == 0 for s in present)


def row(spec: Spec | None, fast: bool = False) -> Row:
    """Returns the first row of an operand, which may be absent."""
    address, code, step, size, dense_size = Argument("operand", 0), 0, 0, 0, 0
    if spec is not None:
        address, code, size = pointer(spec, spec.dtype).address, type_code(spec.dtype), spec.shape[-1]
        step, dense_size = (spec.dtype.itemsize, size) if spec.has_dense_rows else (spec.strides[-1], 0)
    if fast:
        return FastRow(address, code, step, variable(size), variable(dense_size))
    return Row(address, *map(variable, (code, step, size, dense_size)))


def rows(spec: Spec | None, indices: int = 1, fast: bool = False) -> Rows:
    """Views an operand as rows, each picked by this many indices."""
    if spec is None:
        return Rows(row(None, fast), Argument("table", (0, 0)), (variable(0),) * (indices - 1))
    (outer,) = merge_axes(Spec(spec.shape[:-indices], spec.strides[:-indices], spec.dtype, spec.slot))
    axes = reversed(list(zip((0, *outer.shape[1:]), outer.strides, strict=True)))
    table = Argument("table", tuple(word for axis in axes for word in axis))
    return Rows(row(spec, fast), table, tuple(map(variable, spec.strides[-indices:-1])))


def per_row(spec: Spec | None, shape: tuple[int, ...]) -> Rows:
    """Views an operand that broadcasts to `shape` as rows of one element."""
    return rows(spec and spec.broadcast_to(shape).expand_last())


class Program:
    """A program collects the launches of one call, and the memory that they work in."""

    def __init__(self, entry: Callable[[Kernel, Tree], int] | None = None) -> None:
        self._entry = entry or _entry  # gives the address of a kernel's code
        self._launches: list[int] = []
        self._bytes = {"temp": 0, "scratch": 0}
        self._most_threads = 1  # that a launch can occupy

    def temp(self, count: int, dtype: DType = float32) -> Pointer:
        """Reserves memory that all threads and launches of the call share."""
        return self._allocate("temp", count, dtype)

    def scratch(self, count: int, dtype: DType = float32) -> Pointer:
        """Reserves memory of which each thread has its own."""
        return self._allocate("scratch", count, dtype)

    def _allocate(self, kind: Kind, count: int, dtype: DType) -> Pointer:
        offset = self._bytes[kind]
        self._bytes[kind] += round_up(count * dtype.itemsize, LINE)
        return Pointer(Argument(kind, offset), dtype)

    def launch(self, kernel: Kernel, items: int | Pointer, cost: int, *arguments: object) -> None:
        """Has `kernel(first, last, *arguments)` called on ranges that cover the items.

        `items` may be a temp in which an earlier launch leaves their number. `cost` is roughly the bytes that
        an item reads. Numbers among the arguments arrive at run time; any other constant makes a variant.
        """
        tree, parts = flatten(tuple(variable(a) if isinstance(a, int | float) else a for a in arguments))
        words = _argument_words(parts)
        grain = ceil_div(_GRAIN_COST, max(1, cost))
        if isinstance(items, int):
            count, grain = items, max(grain, items >> 30)  # the pool counts grains in 31 bits
            team = min(ceil_div(count, grain), _best_team(count * cost))
        else:
            count, team = ~items.address.parts[0], threads.MAX_THREADS
        self._most_threads = max(self._most_threads, team)
        self._launches += [pool.ARGUMENTS + len(words), self._entry(kernel, tree), count, team, grain, *words]

    def finish(self, specs: Sequence[Spec | None]) -> "Runner":
        """Returns the runner of the launches, for a call with these operands."""
        if len(specs) > MAX_OPERANDS:
            raise ValueError(f"a CPU program takes at most {MAX_OPERANDS} operands, got {len(specs)}")
        used = sum(1 << spec.slot for spec in specs if spec)
        temp, scratch = (round_up(self._bytes[kind], workspace.PAGE) for kind in ("temp", "scratch"))
        needs = workspace.Needs(temp, scratch, self._most_threads)
        require_memory("its working space", needs.size(threads.count()))
        code = np.array([used, temp, scratch, *self._launches, 0], int64)
        weights = tuple(spec.slot for spec in specs if spec and spec.layout)
        return Runner(code, needs, weights, gateway.run_call())


def _best_team(work: int) -> int:
    """Returns the n at which `work / n + n * _THREAD_COST` is least."""
    return min(math.isqrt(work // _THREAD_COST), threads.MAX_THREADS) if work >= _WORTH_SHARING else 1


def _argument_words(parts: Sequence[int | tuple[int, ...]]) -> list[int]:
    """Gives each part a word. The tables follow them all, and a table's word says where it starts."""
    words: list[int] = []
    tables: list[int] = []
    for part in parts:
        if isinstance(part, tuple):
            words.append(len(parts) + len(tables))
            tables += part
        else:
            words.append(part)
    return words + tables


@functools.cache
def _entry(kernel: Kernel, tree: Tree) -> int:
    return native.address_of(kernel.__name__.strip("_"), f"{kernel} {tree}", entry_body(kernel, tree), 6)


def entry_body(kernel: Kernel, tree: Tree) -> Callable[..., None]:
    """Returns the body of a C function that reads arguments of this tree from a launch, and calls the kernel."""

    def body(arguments: Tile, first: Tile, last: Tile, frame: Tile, temps: Tile, scratch: Tile) -> None:
        def read(index: int, kind: Kind) -> Tile:
            word = Words(arguments)[index]
            match kind:
                case "integer":
                    return word
                case "float":
                    return word.view(F64)
                case "operand":
                    return Words(frame)[word & (1 << _SLOT_BITS) - 1] + (word >> _SLOT_BITS)
                case "table":
                    return (Words(arguments) + word).address
                case "temp":
                    return word + temps
                case "scratch":
                    return word + scratch

        parts = (read(index, kind).value for index, kind in enumerate(tree.kinds()))
        kernel(first, last, *tree.build(parts, Tile))

    return body


@dataclass(frozen=True, slots=True)
class Runner:
    """A runner is a finished program, which an eager call runs on its operands."""

    code: arrays.HostArray  # as `pool` lays it out
    needs: workspace.Needs
    weights: tuple[int, ...]  # the slots of the operands that are Weights
    entry: Callable[..., object]

    def __call__(self, operands: Operands) -> None:
        for slot in self.weights:
            operands = (*operands[:slot], operands[slot]._data, *operands[slot + 1 :])
        self.entry(workspace.for_call(self.needs).header, self.code, *operands)


class Recording:
    """A recording holds programs with their operands' addresses, and one native call runs them in order."""

    def __init__(self, steps: Sequence[tuple[Runner, Operands]]) -> None:
        held = [[_array_of(operand) for operand in operands] for _, operands in steps]
        frames = np.array([0 if array is None else arrays.address(array) for frame in held for array in frame], int64)
        starts = arrays.address(frames) + frames.itemsize * np.cumsum([0, *map(len, held[:-1])])
        self._steps = np.append(np.column_stack([[arrays.address(run.code) for run, _ in steps], starts]), 0)
        self._alive = steps, held, frames
        self._workspace = workspace.ForReplay(run.needs for run, _ in steps)
        self._entry = gateway.run_steps()

    def __call__(self) -> None:
        self._entry(self._workspace.get().header, self._steps)


def _array_of(operand: Any) -> Any:
    return operand._data if isinstance(operand, Packed) else operand
