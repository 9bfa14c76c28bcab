"""Tries a wrong result against other definitions of its op that are in use, so that a report can name the one."""

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, DType
from wootz.ops.formulas import wide
from wootz.testing.bounds import Bound, last_place, stored
from wootz.testing.checker import Alternatives, checker_of
from wootz.testing.problem import Outputs, Problem
from wootz.testing.verdict import fits


def identify(problem: Problem, outputs: Outputs) -> str | None:
    """Returns the first other convention under which all outputs are right, if they are wrong under ours."""
    got = [outputs[name] for name in problem.outputs]
    specs = [(spec.shape, spec.dtype) for spec in problem.outputs.values()]
    checker = checker_of(problem.op)
    if (bounds_of := checker.bound) is None or [(array.shape, array.dtype) for array in got] != specs:
        return None
    with np.errstate(all="ignore"):
        ours = bounds_of(problem)
        if fits(got, ours):
            return None
        for family in (checker.conventions, _truncation):
            for description, other in family(problem, ours) if family else ():
                if fits(got, bounds_of(other) if isinstance(other, Problem) else other):
                    return description
    return None


def _truncation(problem: Problem, ours: list[Bound]) -> Alternatives:
    dtypes = [spec.dtype for spec in problem.outputs.values()]
    if dtypes[0] not in INDICES and dtypes[0].itemsize == 2:
        cut = [
            Bound(bound.exact, _toward_zero(bound.low, dtype), _toward_zero(bound.high, dtype))
            for bound, dtype in zip(ours, dtypes, strict=True)
        ]
        yield "truncation instead of rounding to nearest", cut


def _toward_zero(values: HostArray, dtype: DType) -> HostArray:
    step = last_place(values, dtype)
    return wide(stored(np.trunc(values / step) * step, dtype))
