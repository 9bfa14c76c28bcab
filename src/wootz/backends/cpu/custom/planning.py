"""A user's planner gets these: views of the operands, and a program that checks what it is asked to launch."""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wootz.backends.cpu import program
from wootz.backends.cpu.custom import faults, views
from wootz.backends.cpu.custom.reads import Reads
from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import native, problems
from wootz.backends.cpu.jit.routines import Routine
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.jit.tracing import Traced, Tree
from wootz.backends.cpu.program import Argument, Kernel, variable
from wootz.backends.cpu.simd.arrays import type_code
from wootz.backends.cpu.simd.basics import Shape
from wootz.backends.cpu.simd.memory import Words
from wootz.core.dtypes import INDICES, float32, int64
from wootz.core.op import Call
from wootz.core.sizes import round_up
from wootz.core.spec import Spec, merge_axes

MAX_ARRAYS = program.MAX_OPERANDS - 1  # the report of problems is one more
_in_keys: dict[int, object] = {}  # objects whose addresses are in keys stay alive, so that no other gets the address


@dataclass(frozen=True)
class View:
    """A view is an array as a planner hands it to a kernel, which gets a `Row` or `Rows`."""

    spec: Spec | None
    has_rows: bool
    memory: Argument | None = None  # where it lies, if it is not an operand


def rows(spec: Spec | None) -> View:
    """Views an array as rows: all axes but the last count as one."""
    return View(_with_an_axis("rows", spec), has_rows=True)


def row(spec: Spec | None) -> View:
    """Views an array of one axis as a row."""
    if (spec := _with_an_axis("row", spec)) and spec.size != spec.shape[-1]:
        raise ValueError(f"row needs an array of one axis, got shape {spec.shape}: use `rows`")
    return View(spec, has_rows=False)


def per_row(spec: Spec | None) -> View:
    """Views an array as rows of one element each, as suits a value for each row of another array."""
    spec = _with_an_axis("per_row", spec)
    return View(spec and spec.expand_last(), has_rows=True)


def _with_an_axis(function: str, spec: Any) -> Spec | None:
    if spec is not None and not isinstance(spec, Spec):
        raise TypeError(f"{function} needs one of the planner's arrays, got {type(spec).__name__}")
    return spec.expand_last() if spec and not spec.ndim else spec


class Program:
    """A program collects the launches of one call, and the memory that they work in."""

    def __init__(self, call: Call, is_debugging: bool) -> None:
        self._call, self._program = call, program.Program(self._entry)
        self._launched: list[tuple[Kernel, Tree]] = []
        self._report = Spec.dense((faults.REPORT_WORDS,), int64, len(call.specs))
        self._is_debugging = is_debugging

    def scratch(self, *shape: int) -> View:
        """Reserves a row `(width)` or rows `(count, width)` of float32, of which each thread has its own."""
        spec = _working_memory("scratch", shape)
        return View(spec, len(shape) == 2, self._program.scratch(spec.reach[1] // float32.itemsize).address)

    def temp(self, *shape: int) -> View:
        """Reserves a row or rows of float32 that all threads and launches of the call share."""
        spec = _working_memory("temp", shape)
        return View(spec, len(shape) == 2, self._program.temp(spec.reach[1] // float32.itemsize).address)

    def launch(self, kernel: Kernel, items: int, cost: int, *arguments: object) -> None:
        """Has `kernel(first, last, *arguments)` called on ranges that cover the items, after all earlier launches.

        `cost` is roughly the bytes that an item reads, and decides how many threads take part.
        """
        if not isinstance(kernel, Routine):
            raise TypeError(f"launch needs a function with @routine, got {kernel!r}")
        items, cost = _count("items", items), _count("cost", cost)
        operands = [view.spec for view in _views_among(arguments) if view.spec and not view.memory]
        floats = {spec.dtype for spec in operands if spec.dtype not in INDICES}
        # Each such variant is a compile of its own, so mixed types and odd strides share a slower one.
        is_fast = len(floats) <= 1 and all(_is_regular(spec) for spec in operands if spec.dtype in floats)
        self._program.launch(kernel, items, cost, *(self._argument(value, is_fast) for value in arguments))

    def _finish(self) -> program.Runner:
        if not self._launched:
            raise ValueError("the planner needs to launch a kernel, and launched none")
        return self._program.finish([*self._call.specs.values(), self._report])

    def _argument(self, value: Any, is_fast: bool) -> object:
        if isinstance(value, View):
            return self._view(value, is_fast)
        if isinstance(value, numbers.Real | np.bool_):
            return variable(_word(value) if isinstance(value, numbers.Integral | np.bool_) else float(value))
        if type(value) is tuple and value:
            return tuple(self._argument(item, is_fast) for item in value)
        if isinstance(value, Shape | Traced | str):
            return value
        if value is None or isinstance(value, Spec):
            raise TypeError("launch needs each array in `rows`, `row` or `per_row`, and a number in place of None")
        kinds = "views of arrays, numbers, strings, Shapes, functions with @traced or @routine, and tuples of those"
        raise TypeError(f"launch takes {kinds}, got {type(value).__name__}")

    def _view(self, view: View, is_fast: bool) -> views.Row | views.Rows:
        spec = view.spec or Spec((0, 0), (0, float32.itemsize), float32, 0)
        address = view.memory or program.pointer(spec, spec.dtype).address
        is_fast = not view.spec or bool(view.memory) or (is_fast and spec.dtype not in INDICES)
        first = views.Row(_fenced(spec, address, is_fast), self._role(view), self._guard(view))
        if not view.has_rows:
            return first
        count = variable(math.prod(spec.shape[:-1]))
        if is_fast:
            return views.Rows(first, None, variable(_leading(spec).strides[0]), count)
        return views.Rows(first, program.rows(spec).leading if spec.size else Argument("table", (0, 0)), 0, count)

    def _role(self, view: View) -> views.Role:
        if view.spec is None:
            return "absent"
        if view.memory or self._name(view) in self._call.op.outputs:
            return "output"
        return "indices" if view.spec.dtype in INDICES else "input"

    def _name(self, view: View) -> str:
        if view.spec is None:
            return "an absent array"
        return f"the {view.memory.kind}" if view.memory else self._call.op.operands[view.spec.slot]

    def _guard(self, view: View) -> faults.Guard | None:
        if not self._is_debugging:
            return None
        return faults.Guard(program.pointer(self._report, int64).address, self._name(view))

    def _entry(self, kernel: Kernel, tree: Tree) -> int:
        reads, body = Reads(kernel, tree), program.entry_body(kernel, tree)
        self._launched.append((kernel, tree))
        _in_keys.update((id(value), value) for value in reads.unknown)

        def afresh(arguments: Tile, first: Tile, last: Tile, frame: Tile, *memory: Tile) -> None:
            from wootz.backends.cpu.jit import bridge  # Numba loads only when there is something to compile

            bridge.forget_users_code()
            report = Words(Words(frame)[self._report.slot])
            with problems.with_places(self._is_debugging):
                faults.run_reporting(body, (arguments, first, last, frame, *memory), report)

        variant = f"{reads.digest} {self._report.slot} {reads.places if self._is_debugging else ''}"
        return native.address_of("custom", variant, afresh, 6, is_kept=reads.is_portable and not self._is_debugging)


def _fenced(spec: Spec, address: Argument, is_fast: bool) -> views.FencedRow:
    size, code = spec.shape[-1], type_code(spec.dtype)
    if is_fast:
        return views.FencedRow(address, code, spec.dtype.itemsize, variable(size), variable(size))
    step, dense_size = (spec.dtype.itemsize, size) if spec.has_dense_rows else (spec.strides[-1], 0)
    return views.FencedRow(address, *map(variable, (code, step, size, dense_size)))


def _leading(spec: Spec) -> Spec:
    return merge_axes(replace(spec, shape=spec.shape[:-1], strides=spec.strides[:-1]))[0]


def _is_regular(spec: Spec) -> bool:
    return spec.has_dense_rows and _leading(spec).ndim == 1


def _views_among(values: Sequence[object]) -> Iterator[View]:
    for value in values:
        if isinstance(value, View):
            yield value
        elif type(value) is tuple:
            yield from _views_among(value)


def _working_memory(name: str, shape: tuple[int, ...]) -> Spec:
    if len(shape) not in (1, 2):
        raise TypeError(f"{name} takes a width, or a count of rows and a width, got {shape}")
    *count, width = (_count(f"the size of a {name}", size) for size in shape)
    padded = Spec.dense((*count, round_up(width, LANES)), float32, 0)  # so that each row is aligned
    return replace(padded, shape=(*count, width))


def _count(name: str, value: Any) -> int:
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} needs to be an integer, got {value!r}")
    if not 0 <= int(value) < 2**62:
        raise ValueError(f"{name} needs to be from 0 to 2**62, got {value}")
    return int(value)


def _word(value: Any) -> int:
    if not -(2**63) <= int(value) < 2**63:
        raise ValueError(f"launch takes integers of 64 bits, got {value}")
    return int(value)
