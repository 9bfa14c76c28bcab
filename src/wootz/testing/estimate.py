"""Estimates a custom op's bound, by running its definition with random errors far larger than float32's roundings.

Every NumPy operation's result is disturbed, so the bound widens just where the definition cancels, sums many terms,
leaves float32's range, or stands at the edge of a comparison.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from wootz.core.custom import CustomOp
from wootz.core.dtypes import INDICES
from wootz.testing.bounds import EXP_FLOOR, Bound, U
from wootz.testing.problem import Problem

# A real rounding errs by about 0.4 U, so all of six such draws fall short of it about once in 10^10.
_DRAWS, _NOISE, _MARGIN = 6, 32 * U, 1.5
_OF_FUNCTIONS = 4  # as a multiple of that noise, for exp, tanh and the like
_ROUNDED = {"add", "subtract", "multiply", "divide", "square", "sqrt", "reciprocal", "matmul", "vecdot"}
_EXACT = {
    *("absolute", "fabs", "negative", "positive", "sign", "copysign", "conjugate", "heaviside"),
    *("maximum", "minimum", "fmax", "fmin", "clip", "floor", "ceil", "rint", "trunc", "floor_divide"),
}
# These sum in compiled loops, and not through a ufunc.
_SUMMING = {"dot", "vdot", "inner", "tensordot", "einsum", "convolve", "correlate", "norm"}


class _Noise:
    """One run's errors. Two runs with one seed and opposite signs cross any nearby threshold between them."""

    def __init__(self, seed: int, sign: int) -> None:
        self._rng, self._sign = np.random.default_rng(seed), sign

    def disturb(self, values: Any, size: float) -> Any:
        if not _is_float(values):
            return values
        values = np.asarray(values * (1 + self._sign * size * self._rng.uniform(-_NOISE, _NOISE, np.shape(values))))
        if self._sign < 0:  # this run also meets the ends of float32's range
            magnitude = np.abs(values)
            values = np.where(
                magnitude < EXP_FLOOR, values * 0, np.where(magnitude > 1 / EXP_FLOOR, values * np.inf, values)
            )
        return values


class _Noisy(np.ndarray[Any, Any]):
    """Arithmetic on this array is disturbed, and gives another such array. Each run has a subclass with its noise."""

    noise: _Noise

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        inputs, targets = _each(inputs, _plain), keywords.get("out")
        keywords = {name: _each(value, _plain) for name, value in keywords.items()}
        if ufunc.__name__ in _EXACT or method == "at":
            size = 0.0
        elif method == "__call__" and ufunc.signature is None:
            size = 1 if ufunc.__name__ in _ROUNDED else _OF_FUNCTIONS
        else:
            size = _size_of_sum(_terms(ufunc, method, inputs, keywords))
            inputs = _each(inputs, lambda x: self.noise.disturb(x, size))
        result = getattr(ufunc, method)(*inputs, **keywords)
        if size:  # a comparison's result is no float, and stays as it is
            result = _each(result, lambda x: self.noise.disturb(x, size))
        if targets is None:
            return _each(result, self._wrapped)
        for target, values in zip(targets, result if isinstance(result, tuple) else (result,), strict=True):
            np.copyto(_plain(target), values, "unsafe")
        return targets[0] if len(targets) == 1 else targets

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        if function.__name__ not in _SUMMING:
            return _each(super().__array_function__(function, types, arguments, keywords), self._wrapped)
        size = _size_of_sum(max((length for x in arguments for length in getattr(x, "shape", ())), default=1))
        arguments = _each(_each(tuple(arguments), _plain), lambda x: self.noise.disturb(x, size))
        result = function(*arguments, **{name: _plain(value) for name, value in keywords.items()})
        return self._wrapped(self.noise.disturb(result, size))

    def __getitem__(self, index: Any) -> Any:
        return self._wrapped(super().__getitem__(index))  # a scalar would escape

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def _wrapped(self, values: Any) -> Any:
        return np.asarray(values).view(type(self)) if _is_float(values) else values


def bounds(problem: Problem) -> list[Bound]:
    op = cast(CustomOp, problem.op)
    exact = list(problem.exact_outputs().values())
    spreads = [np.zeros(values.shape) for values in exact]
    for seed in range(_DRAWS):
        for sign in (1, -1):
            returned = op.definition(**_disturbed_arguments(problem, _Noise(seed, sign)))
            for spread, values, other in zip(spreads, exact, returned if len(exact) > 1 else [returned], strict=True):
                # Where a run gives no number, the definition says nothing in float32, and the bound stays open.
                np.maximum(spread, np.abs(np.asarray(other) - values), out=spread)
    # The last term holds for a result that no disturbed operation has touched.
    return [
        Bound.around(values, _MARGIN * spread + 4 * U * np.abs(values) + EXP_FLOOR)
        for values, spread in zip(exact, spreads, strict=True)
    ]


def _disturbed_arguments(problem: Problem, noise: _Noise) -> dict[str, Any]:
    kind = type("Noisy", (_Noisy,), {"noise": noise})
    arguments = dict(problem.arguments)
    for name in problem.op.inputs:
        if (array := problem[name]) is not None:
            # The inputs are disturbed too, for a definition that leaves NumPy or calls `asarray`.
            is_exact = array.dtype in INDICES
            arguments[name] = array.copy() if is_exact else noise.disturb(np.array(array, np.float64), 1).view(kind)
    return arguments


def _terms(ufunc: Any, method: str, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    """Returns the number of terms in each sum of a reduction or a matrix product."""
    shape = np.shape(inputs[0]) or (1,)
    if method == "outer":
        return 1
    if ufunc.signature is not None:
        return shape[-1]
    axis = keywords.get("axis", 0)
    return math.prod(shape) if axis is None else math.prod(shape[each] for each in np.atleast_1d(axis))


def _size_of_sum(terms: int) -> float:
    """A sum in order errs by about a sixth of the root of its length, in roundings; ordinary ones by 0.4."""
    return max(1.0, math.sqrt(terms) / 2)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(change, value))
    return change(value)


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, _Noisy) else value


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
