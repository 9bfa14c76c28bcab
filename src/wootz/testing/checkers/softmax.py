"""Checks `softmax` and `log_softmax`."""

from collections.abc import Iterator

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, float32
from wootz.ops.formulas import wide
from wootz.ops.softmax import LOG_SOFTMAX, SOFTMAX
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.cases.case import VOCABULARIES, Case, given, normal, sweep
from wootz.testing.cases.rows import COLUMNS, row_cases
from wootz.testing.checker import Checker
from wootz.testing.problem import TINY, Problem


def _cases() -> Iterator[Case]:
    yield from row_cases(lambda x: {"x": x}, ("x",), VOCABULARIES)
    for (shape, axis), dtype, small in sweep([((37, 5), 0), ((2, 70, 3), 1), ((3, 2, 4, 2), -2), ((3, 9), 1)]):
        yield Case("axis", small=small, x=normal(shape, dtype, 3), axis=axis)
    for (shape, axis), dtype, small in sweep(COLUMNS):
        yield Case("columns", small=small and shape[0] < 100, x=normal(shape, dtype, 3), axis=axis)
    for dtype in STORAGE:
        x = normal((70, 19), dtype, 3, 300)
        yield Case("columns", x=x.having(np.s_[:66, 1], -np.inf).having(np.s_[:, 18], -np.inf), axis=0, out="x")
        for mean in (-300, 300):
            yield Case("shifted", x=normal((3, 70), dtype, 3, mean))
        x = normal((4, 150), dtype, 3)
        yield Case("masked", x=x.having(np.s_[0, :130], -np.inf).having(np.s_[2, 1:], -np.inf))
        yield Case("masked", x=x.having(1, -np.inf))
    for width, dtype, small in sweep((4099, *VOCABULARIES)):
        small = small and width < 5000
        # Each row counts every fourth id, so that one more or less shows in the logarithm too.
        counted = np.arange(width) % 4 == np.arange(4 if dtype == float32 else 1)[:, None]
        yield Case("integers", small=small, x=given(np.where(counted, 0, -np.inf), dtype))
        hot = np.s_[0, [0, width // 2, width - 2, width - 1]]
        yield Case("one-hot", small=small, x=given(-200, dtype, (1, width)).having(hot, [1, 2, 3, 2]))
    for rows in (255, 256):
        yield Case("batch", small=False, x=normal((rows, 4096), float32))


def _softmax_bound(problem: Problem) -> list[Bound]:
    exact = problem.exact()
    _, of_terms, of_sum = _exponentials(wide(problem["x"]), problem["axis"])
    underflow = np.where(problem["x"] == -np.inf, 0, EXP_FLOOR)
    return [Bound.around(exact, exact * (of_terms + of_sum + roundings(2)) + underflow)]


def _log_softmax_bound(problem: Problem) -> list[Bound]:
    exact, x = problem.exact(), wide(problem["x"])
    total, _, of_sum = _exponentials(x, problem["axis"])
    terms = np.abs(x) + np.abs(x.max(problem["axis"], keepdims=True)) + np.log(total)
    error = of_sum + ELEMENTARY * np.log(total) + roundings(2) * terms
    return [Bound.around(exact, np.where(exact == -np.inf, 0, error))]


def _exponentials(x: HostArray, axis: int) -> tuple[HostArray, HostArray, HostArray]:
    """Returns the sum of `exp(x - max)`, and the relative errors of its terms and of itself."""
    shifted = x - x.max(axis, keepdims=True)
    terms, of_terms = np.exp(shifted), exp_error(shifted)
    total = terms.sum(axis, keepdims=True)
    is_count = ((x == 0) | (x == -np.inf)).all(axis, keepdims=True)  # of ones, which add up exactly
    # A running maximum costs a second rounding per term.
    steps = np.where(is_count, 0, 2 * np.count_nonzero(terms > TINY, axis, keepdims=True))
    return total, of_terms, (terms * of_terms).sum(axis, keepdims=True) / total + roundings(steps)


SOFTMAX_CHECKER = Checker(SOFTMAX, _cases, _softmax_bound)
LOG_SOFTMAX_CHECKER = Checker(LOG_SOFTMAX, _cases, _log_softmax_bound)
