"""Checks `sigmoid`, `sigmoid_mul`, `softplus` and `relu`."""

from collections.abc import Iterator

import numpy as np

from wootz.core.dtypes import STORAGE
from wootz.ops.elementwise import RELU, SIGMOID, SIGMOID_MUL, SOFTPLUS
from wootz.ops.formulas import wide
from wootz.testing.bounds import ELEMENTARY, EXP_FLOOR, Bound, exp_error, roundings
from wootz.testing.cases.case import Case, given, normal, sweep
from wootz.testing.checker import Checker
from wootz.testing.checkers.elementwise import activation_cases, gated_cases
from wootz.testing.problem import Problem

_ENDS = given([-np.inf, -200, 0, 200])


def _sigmoid_cases() -> Iterator[Case]:
    yield Case("basic", x=_ENDS, expect={"out": [0, 0, 0.5, 1]})
    yield from activation_cases(lambda x: {"x": x}, ("x",))


def _sigmoid_mul_cases() -> Iterator[Case]:
    yield Case("basic", gate=given([[0], [1]]), up=given([[2, 4], [1, 0]]), expect={"out": [[1, 2], [0.731059, 0]]})
    yield from gated_cases()
    for shape, dtype, small in sweep([(64,), (3, 1), (2, 1, 64), (2, 3, 1), (1, 1, 1), ()]):
        yield Case("broadcast", small=small, gate=normal(shape, dtype, 2), up=normal((2, 3, 64), dtype))


def _softplus_cases() -> Iterator[Case]:
    yield Case("basic", x=_ENDS, expect={"out": [0, 0, 0.693147, 200]})
    yield from activation_cases(lambda x: {"x": x}, ("x",))


def _relu_cases() -> Iterator[Case]:
    yield Case("basic", x=given([-1, 3]), squared=True, expect={"out": [0, 9]})
    yield from activation_cases(lambda x: {"x": x}, ("x",))
    for dtype in STORAGE:
        yield Case("squared", x=normal((3, 150), dtype, 200).having((1, 5), np.nan), squared=True)
        yield Case("squared", x=normal((3, 64), dtype), squared=True, out="x")


def _sigmoid_bound(problem: Problem) -> list[Bound]:
    is_gated, exact = problem.op is SIGMOID_MUL, problem.exact()
    x, up = wide(problem["gate" if is_gated else "x"]), np.abs(wide(problem["up"])) if is_gated else 1.0
    # An error in exp(-x) reaches 1 + exp(-x) in proportion to its share of that sum.
    relative = exp_error(x) / (1 + np.exp(x)) + roundings(5)
    return [Bound.around(exact, np.abs(exact) * relative + np.where(x < -80, EXP_FLOOR, 0) * up + problem.tiny)]


def _softplus_bound(problem: Problem) -> list[Bound]:
    x, exact = wide(problem["x"]), problem.exact()
    # Only the term log1p(exp(-|x|)) takes on the errors of exp and log1p, and no more than in proportion.
    error = np.log1p(np.exp(-np.abs(x))) * (exp_error(x) + ELEMENTARY) + exact * roundings(2) + EXP_FLOOR
    return [Bound.around(exact, error)]


def _relu_bound(problem: Problem) -> list[Bound]:
    return [Bound.around(problem.exact(), 0)]  # one correctly rounded operation, whose zero may have either sign


SIGMOID_CHECKER = Checker(SIGMOID, _sigmoid_cases, _sigmoid_bound)
SIGMOID_MUL_CHECKER = Checker(SIGMOID_MUL, _sigmoid_mul_cases, _sigmoid_bound)
SOFTPLUS_CHECKER = Checker(SOFTPLUS, _softplus_cases, _softplus_bound)
RELU_CHECKER = Checker(RELU, _relu_cases, _relu_bound)
