"""Cuts a call along one of the axes that its op names, in every array that has that axis."""

from dataclasses import replace
from typing import Any

import numpy as np

from wootz.core.operand import LEADING
from wootz.core.weight import Packed
from wootz.testing import matrices
from wootz.testing.checker import checker_of
from wootz.testing.trial import Trial

Axis = str | int  # a name, or a leading axis numbered from the right: -1 is the last of those


def axes_of(trial: Trial, name: str, ndim: int) -> list[Axis]:
    """Returns the axes of one array. They align to the right, as broadcasting does."""
    if ndim == 0:  # as with an option, or an output given as the name of an input
        return []
    form = trial.op.arrays[name].form(ndim)
    named = [trial.problem["axis"] if axis == "axis" else axis for axis in form if axis != LEADING]
    return [*range(len(named) - ndim, 0), *named[-ndim:]]


def sizes(trial: Trial) -> dict[Axis, int]:
    found: dict[Axis, int] = {}
    for name, value in trial.arguments.items():
        shape = _shape(value)
        for axis, size in zip(axes_of(trial, name, len(shape)), shape, strict=True):
            if found.get(axis, 1) == 1:  # a size of 1 may be one that broadcasts
                found[axis] = size
    return found


def cut(trial: Trial, axis: Axis, part: slice) -> Trial:
    """Returns the same call on a part of one axis. It may not be valid."""
    for each, its_part in _parts(trial, axis, part).items():
        trial = _sliced(trial, each, its_part)
    # Keep lengths and indices within what is left.
    arguments, length = dict(trial.arguments), part.stop - part.start
    for name, array in trial.op.reads.items():
        if name in arguments and array.limits == axis:
            arguments[name] = np.clip(arguments[name] - part.start, 0, length)
        elif name in arguments and array.indexes == axis:
            ids = arguments[name]
            arguments[name] = np.where(ids < 0, ids, (ids - part.start) % length)
    return replace(trial, arguments=arguments)


def batch_axis(trial: Trial) -> Axis | None:
    """Returns an axis along which sequences or rows are independent, if the call has one."""
    op, problem = trial.op, trial.problem
    if not op.outputs or not checker_of(op).has_independent_rows(problem):
        return None
    if any("B" in array.axes.split(", ") for array in op.reads.values()):
        return "B" if "B" in sizes(trial) else None
    output = op.outputs[0]
    first = next(iter(axes_of(trial, output, problem.outputs[output].ndim)), None)
    is_batch = first == "T" or (isinstance(first, int) and first != problem.arguments.get("axis"))
    return first if is_batch else None


def index_of_part(trial: Trial, output: str, axis: Axis, part: slice) -> tuple[slice, ...]:
    """Returns where the result of `cut(trial, axis, part)` lies within this output of the whole call."""
    parts = _parts(trial, axis, part)
    return tuple(parts.get(each, np.s_[:]) for each in axes_of(trial, output, trial.problem.outputs[output].ndim))


def _parts(trial: Trial, axis: Axis, part: slice) -> dict[Axis, slice]:
    """Returns this part, and that of any axis which has to be cut with it: sequences take their tokens along."""
    parts: dict[Axis, slice] = {}
    for name, array in trial.op.reads.items():
        if array.splits and array.axes == axis:
            counts = trial.arguments.get(name, np.ones(sizes(trial)[axis], int))
            parts[array.splits] = np.s_[int(counts[: part.start].sum()) : int(counts[: part.stop].sum())]
    return parts | {axis: part}


def _sliced(trial: Trial, axis: Axis, part: slice) -> Trial:
    arguments, whole = dict(trial.arguments), sizes(trial)[axis]
    for name, value in trial.arguments.items():
        shape = _shape(value)
        axes = axes_of(trial, name, len(shape))
        if axis in axes and shape[position := axes.index(axis)] == whole:
            if isinstance(value, Packed):
                arguments[name] = matrices.cut(value, position, part)
            else:
                arguments[name] = value[(slice(None),) * position + (part,)]
    return replace(trial, arguments=arguments)


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, Packed):
        return value._layout.shape
    return value.shape if isinstance(value, np.ndarray) else ()
