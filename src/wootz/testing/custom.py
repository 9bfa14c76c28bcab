"""Makes the checker of a custom op: cases from the axes that it declares, and a bound."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import numpy as np

from wootz.core.custom import CustomOp
from wootz.core.dtypes import INDICES, STORAGE, DType, float32, int32, int64, one_of
from wootz.core.operand import LEADING
from wootz.core.spec import Shape
from wootz.ops import require
from wootz.ops.formulas import wide
from wootz.testing import estimate, layouts
from wootz.testing.bounds import Bound
from wootz.testing.cases.case import (
    MIXES,
    WIDTHS,
    Case,
    Input,
    blank,
    extreme_scales,
    integers,
    normal,
    outliers,
    sweep,
)
from wootz.testing.checker import OpUnderTest
from wootz.testing.problem import Problem

Sizes = Mapping[str, Any]  # by axis; a tuple for the leading ones
_INNER_SIZES, _OUTER_SIZES = (37, 21, 19, 11), (5, 6, 7, 3)  # unequal, so that no axis can stand in for another
_MOST_ELEMENTS = 1 << 22


def under_test(
    op: CustomOp,
    bound: Callable[..., Any] | None,
    options: Mapping[str, Any],
    sizes: Mapping[str, int],
    values: Mapping[str, Callable[[Any], Any]],
) -> OpUnderTest:
    """Returns the op with its checker, given the arguments of `check`."""
    if bound is not None and not callable(bound):
        raise TypeError(f"bound needs to be a function of the definition's arguments, got {bound!r}")
    _require_among("options", options, op.options)
    _require_among("sizes", sizes, [axis for axis in _axes(op) if axis != LEADING])
    _require_among("values", values, op.inputs)
    for name in op.options:
        if name not in options and op.parameters[name].default is Parameter.empty:
            raise ValueError(f"options needs a value for {name}, which has no default")
    fixed = {axis: require.integer(f"the size of {axis}", size, minimum=1) for axis, size in sizes.items()}
    cases = _Cases(op, options, fixed, values)
    return OpUnderTest(op, cases.all, estimate.bounds if bound is None else functools.partial(_stated, bound))


def _require_among(name: str, given: Any, known: Any) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} needs to be a dict, got {given!r}")
    for key in given:
        if key not in known:
            raise ValueError(f"{name} needs keys among {one_of(list(known) or ['none'])}, got {key!r}")


def _stated(bound: Callable[..., Any], problem: Problem) -> list[Bound]:
    floats = [name for name in problem.op.inputs if problem[name] is not None and problem[name].dtype not in INDICES]
    errors = bound(**problem.arguments | {name: wide(problem[name]) for name in floats})
    exact = problem.exact_outputs()
    errors = (errors,) if len(exact) == 1 else errors
    if not isinstance(errors, tuple | list) or len(errors) != len(exact) or any(error is None for error in errors):
        raise TypeError(f"check: bound needs to return an error for each of ({', '.join(exact)})")
    if all(np.isfinite(wide(problem[name])).all() for name in floats):
        for (name, values), error in zip(exact.items(), errors, strict=True):
            if (np.isnan(error) & np.isfinite(values)).any():  # which any result would pass
                raise ValueError(f"check: bound needs to give a number wherever {name} is finite, got NaN")
    return [
        Bound.around(values, np.abs(error) + problem.tiny) for values, error in zip(exact.values(), errors, strict=True)
    ]


def _axes(op: CustomOp) -> list[str]:
    return list(dict.fromkeys(axis for array in op.reads.values() for axis in array.axes.split(", ")))


def _sized(axis: str, size: int) -> int | Shape:
    return (size,) if axis == LEADING else size


@dataclass(frozen=True)
class _Cases:
    op: CustomOp
    options: Mapping[str, Any]
    fixed: Sizes
    values: Mapping[str, Callable[[Any], Any]]

    def all(self) -> Iterator[Case]:
        return itertools.chain(self._shapes(), self._memory(), self._types(), self._contents())

    def _shapes(self) -> Iterator[Case]:
        free = [axis for axis in _axes(self.op) if axis not in self.fixed]
        for axis in free:
            for width, dtype, small in sweep(WIDTHS):
                kind = "rows" if axis == LEADING else f"widths-{axis}"
                yield from self._case(kind, dtype, {axis: _sized(axis, width)}, small=small)
        for leading, dtype, small in sweep([(), (2, 1, 3), (2, 3, 2, 2)] if LEADING in free else []):
            yield from self._case("ranks", dtype, {LEADING: leading}, small=small)
        batch, *others = {array.axes.split(", ")[0] for array in self.op.returns.values()}
        if batch in free and not others and all(array.indexes != batch for array in self.op.reads.values()):
            yield from self._case("empty", float32, {batch: _sized(batch, 0)})
        for size, dtype, small in sweep((64, 1, 128)):  # whole tiles along every axis at once
            yield from self._case("cubes", dtype, {axis: _sized(axis, size) for axis in free}, small=small)
        for axis in free:  # enough work for several threads
            yield from self._case("long", float32, {axis: _sized(axis, 4099)})

    def _memory(self) -> Iterator[Case]:
        for name in self.op.operands:
            is_input = name in self.op.inputs
            for layout, dtype, small in sweep(layouts.FOR_INPUTS if is_input else layouts.FOR_OUTPUTS):
                array = self._array(name, dtype, self._usual()).laid(layout)
                yield from self._case("strides" if is_input else "out", dtype, {}, {name: array}, small)
        for name in self.op.inputs:
            array = self._array(name, float32, self._usual() | {LEADING: (3,)})
            if len(array.shape) > 1:
                equal_rows = array.then(lambda values: values[:1]).laid(layouts.BROADCAST)
                yield from self._case("strides", float32, {LEADING: (3,)}, {name: equal_rows})
            if len(array.shape) > 1 and array.shape[0] <= max(_OUTER_SIZES):
                yield from self._case("offsets", float32, {LEADING: (3,)}, {name: array.laid(layouts.FAR)})
        for name, output, dtype in itertools.product(self.op.in_place, self.op.outputs, STORAGE):
            if self.op.reads[name].axes == self.op.returns[output].axes:
                yield from self._case("in-place", dtype, {}, {output: name})
        optional = [name for name in self.op.inputs if self.op.parameters[name].default is None]
        for absent in dict.fromkeys([*((name,) for name in optional), tuple(optional)]) if optional else ():
            yield from self._case("absent", float32, {}, dict.fromkeys(absent))

    def _types(self) -> Iterator[Case]:
        for name in self.op.operands:
            for dtype, other in MIXES:
                yield from self._case("types", dtype, {}, {name: self._array(name, other, self._usual())})

    def _contents(self) -> Iterator[Case]:
        floats = [name for name, array in self.op.reads.items() if not array.indexes]
        for name, dtype in itertools.product(floats, STORAGE):
            shape = self._shape(name, self._usual())
            scaled = [normal(shape, dtype, scale) for scale in (*extreme_scales(dtype), 1e-3, 30)]
            kinds = {
                "outliers": [outliers(shape, dtype)],
                "magnitudes": scaled,
                "zeros": [normal(shape, dtype).having(0, 0)],
                "integers": [integers(shape, dtype, -3, 3)],  # with ties
            }
            for kind, arrays in kinds.items():
                for array in arrays:
                    yield from self._case(kind, dtype, {}, {name: self._mapped(name, array)})
            spoiled = self._array(name, dtype, self._usual()).having((-1,) * len(shape), np.nan)
            yield from self._case("nan", dtype, {}, {name: spoiled})

    def _case(
        self, kind: str, dtype: DType, sizes: Sizes, changes: Mapping[str, Any] | None = None, small: bool = True
    ) -> Iterator[Case]:
        """Yields the usual call but for these sizes and arrays, unless it would be too large."""
        sizes = self._usual() | dict(sizes)
        if max(math.prod(self._shape(name, sizes)) for name in self.op.operands) <= _MOST_ELEMENTS:
            arrays = {name: self._array(name, dtype, sizes) for name in self.op.inputs} | dict(changes or {})
            case = Case(kind, small=small)
            # Not as keywords, since Case has some of its own.
            case.arguments = {name: array for name, array in arrays.items() if array is not None} | dict(self.options)
            yield case

    def _usual(self) -> dict[str, Any]:
        """Returns a size for each axis. Those that end an array have a tail after a whole vector."""
        last = {array.axes.split(", ")[-1] for array in self.op.arrays.values()}
        inner, outer = itertools.cycle(_INNER_SIZES), itertools.cycle(_OUTER_SIZES)
        named = {axis: next(inner if axis in last else outer) for axis in _axes(self.op) if axis != LEADING}
        defaults = {name: self.op.parameters[name].default for name in self.op.options}
        leading = (2, 3) if named else (2, 3, _INNER_SIZES[0])
        return {**defaults, **self.options, **named, LEADING: leading, **self.fixed}

    def _shape(self, name: str, sizes: Sizes) -> Shape:
        axes = self.op.arrays[name].axes.split(", ")
        return sum((sizes[axis] if axis == LEADING else (sizes[axis],) for axis in axes), ())

    def _array(self, name: str, dtype: DType, sizes: Sizes) -> Input:
        shape = self._shape(name, sizes)
        if name in self.op.outputs:
            return blank(shape, dtype)
        if axis := self.op.reads[name].indexes:
            return self._mapped(name, integers(shape, int64 if dtype == float32 else int32, 0, sizes[axis] - 1))
        return self._mapped(name, normal(shape, dtype))

    def _mapped(self, name: str, array: Input) -> Input:
        return array.then(self.values[name]) if name in self.values else array
