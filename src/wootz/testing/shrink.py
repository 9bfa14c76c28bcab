"""Makes a failing call small enough to read."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wootz.core.errors import USER_ERRORS
from wootz.core.weight import Packed, values
from wootz.ops.formulas import wide
from wootz.testing import axes
from wootz.testing.examine import examine
from wootz.testing.layouts import DENSE
from wootz.testing.memory import Unavailable
from wootz.testing.subjects import Declined, Subject
from wootz.testing.trial import Trial

_BUDGET = 1 << 25  # input elements over all attempts, beside what halving the first takes
_OVERHEAD = 1 << 17  # what an attempt counts for, beside its elements
_MAX_PRINTED = 24  # elements of one array


def shrink(subject: Subject, trial: Trial, fault: str) -> str:
    """Returns the smallest failing call that was found, with its values if they are few, and its fault."""
    budget, progress = _BUDGET + 8 * _cost(trial), True
    while progress:
        progress = False
        for candidate in _simpler(trial):
            if (budget := budget - _cost(candidate)) < 0:
                break
            found = _fault_of(subject, candidate)
            # A crash on the smaller input is a different fault from a wrong value, and the other way round.
            if found and found.startswith("raised") == fault.startswith("raised"):
                trial, fault, progress = candidate, found, True
                break
    return "\n  ".join([str(trial), *_contents(trial), fault])


def _cost(trial: Trial) -> int:
    return _OVERHEAD + sum(math.prod(getattr(value, "shape", ())) for value in trial.arguments.values())


def _fault_of(subject: Subject, trial: Trial) -> str | None:
    try:
        return examine(subject, trial).verdict.fault
    except (Declined, Unavailable):
        return None


def _simpler(trial: Trial) -> Iterator[Trial]:
    """Valid calls one step simpler, the largest steps first."""
    sizes = sorted(axes.sizes(trial).items(), key=lambda item: -item[1])
    halves = [(axis, part) for axis, n in sizes if n > 1 for part in (np.s_[0 : n // 2], np.s_[n // 2 : n])]
    # Where both halves pass, the fault may need a remainder, which a block less or one less keeps.
    # Not for a random op, where that would only wear down the many rows that a distribution needs.
    steps = () if "seed" in trial.op.inputs else (64, 16, 4, 1)
    trims = [(axis, np.s_[0 : n - step]) for axis, n in sizes for step in steps if 2 * step < n]
    for axis, part in halves + trims:
        try:
            yield _valid(axes.cut(trial, axis, part))
        except USER_ERRORS:
            continue
    for name in trial.arguments:
        if trial.layouts.get(name, DENSE) is not DENSE:
            yield replace(trial, layouts={**trial.layouts, name: DENSE})
        try:
            if name not in trial.aliases.values() and name != "seed":
                yield _valid(trial.without(name))
        except USER_ERRORS:
            continue


def _valid(trial: Trial) -> Trial:
    _ = trial.problem  # raises if it is not
    return trial


def _contents(trial: Trial) -> Iterator[str]:
    for name, value in trial.arguments.items():
        array = values(value) if isinstance(value, Packed) else value
        if isinstance(array, np.ndarray) and name in trial.op.inputs and array.size <= _MAX_PRINTED:
            with np.errstate(invalid="ignore"):  # of a signalling NaN
                plain = array if array.dtype.kind in "ib" else wide(array)
            text = np.array2string(plain, separator=", ", formatter={"float_kind": "{:.9g}".format})
            yield f"{name} = {' '.join(text.split())}"
