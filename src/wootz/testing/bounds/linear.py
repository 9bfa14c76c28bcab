"""Bounds of the ops that read a weight matrix."""

from dataclasses import replace

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.quantized import BLOCK, Quantized, stored_columns, whole_blocks
from wootz.core.weight import unpacked
from wootz.ops.formulas import rounded, wide
from wootz.testing.bounds.interval import LARGEST_WHOLE, Bound, is_whole, roundings
from wootz.testing.matrices import Matrix, rows_of, values_of
from wootz.testing.problem import Problem

_CHUNK = 1 << 18  # weights at a time, so that their float64 copies stay in the cache


def linear(problem: Problem) -> list[Bound]:
    matrix, bias = unpacked(problem["weight"]), problem["bias"]
    rows, columns = matrix.shape
    x = _Activations(problem, matrix)
    exact, error = np.empty((2, len(x.values), rows))
    step = max(16, _CHUNK // max(1, columns))
    for these in (np.s_[first : first + step] for first in range(0, rows, step)):
        part = None if bias is None else wide(bias[these])
        exact[:, these], error[:, these] = _product(problem, x, rows_of(matrix, these), part)
    shape = problem.outputs["out"].shape
    return [Bound.around(exact.reshape(shape), error.reshape(shape))]


class _Activations:
    """What the bound needs to know of x, as `[M, K]`."""

    def __init__(self, problem: Problem, matrix: Matrix) -> None:
        x = problem["x"]
        self.dtype = x.dtype
        self.values = wide(x).reshape(int(np.prod(x.shape[:-1])), x.shape[-1])
        self.sizes = np.abs(self.values)
        self.nonzero = np.count_nonzero(self.values, axis=1)[:, None]
        self.is_whole = is_whole(self.values)
        self.only_selects = self.is_whole and self.sizes.max(initial=0) <= 1
        self.int8_error = None
        if isinstance(matrix, Quantized) and problem["activations"] == "int8":
            self.int8_error = _int8_error(self.values)
            if matrix.order is not None:  # the blocks may follow the stored order, which keeps groups whole
                gathered = np.where(matrix.order >= 0, self.values[:, matrix.order], 0)
                in_order = _int8_error(gathered)[:, stored_columns(matrix.order)]
                self.int8_error = np.maximum(self.int8_error, in_order)
            self.is_whole = self.is_whole and not self.int8_error.any()


def _int8_error(x: HostArray) -> HostArray:
    """How far each element moves when it is rounded to a multiple of its block's `amax / 127`."""
    blocks = np.pad(x, ((0, 0), (0, whole_blocks(x.shape[1]) - x.shape[1]))).reshape(len(x), -1, BLOCK)
    scale = np.abs(blocks).max(-1, keepdims=True) / 127
    moved = np.abs(blocks - scale * np.rint(blocks / np.where(scale == 0, 1, scale)))
    # The scale and the quotient are themselves rounded, which near a tie picks the other neighbour.
    moved += roundings(8) * np.abs(blocks) * (scale != 1)
    return moved.reshape(len(x), -1)[:, : x.shape[1]]


def _product(problem: Problem, x: _Activations, matrix: Matrix, bias: HostArray | None) -> tuple[HostArray, HostArray]:
    """The exact `[M, n]` result for some rows of the weight, and its error."""
    weight = wide(values_of(matrix))
    exact = problem.but(x=x.values, weight=weight, bias=bias).exact()
    sizes, is_exact = np.abs(weight), x.is_whole and is_whole(weight)
    if isinstance(matrix, Quantized) and matrix.mins is not None:
        # A kernel may sum the scaled codes and the minimums apart.
        scaled = replace(matrix, mins=None).values()
        sizes, is_exact = np.abs(scaled) + np.abs(scaled - weight), is_exact and is_whole(scaled)
    terms = x.sizes @ sizes.T
    count = np.minimum(x.nonzero, np.count_nonzero(sizes, axis=1))
    # Scales cost roundings of their own; a product with 1 costs none.
    steps = count + (4 if isinstance(matrix, Quantized) else -1 if x.only_selects else 0)
    if bias is not None:
        terms, steps, is_exact = terms + np.abs(bias), steps + 1, is_exact and is_whole(bias)
    steps = np.where((count == 0) | (is_exact & (terms <= LARGEST_WHOLE)), 0, steps)
    error = roundings(steps) * terms + steps * problem.tiny
    if x.int8_error is not None:
        error += x.int8_error @ np.abs(weight).T
    if isinstance(matrix, Quantized) and x.dtype.itemsize == 2:
        error += x.sizes @ np.abs(rounded(weight, x.dtype) - weight).T
    return exact, error


def embedding(problem: Problem) -> list[Bound]:
    table, ids = problem["table"], problem["ids"]
    if isinstance(matrix := unpacked(table), Quantized):
        values = wide(values_of(rows_of(matrix, ids.ravel()))).reshape(problem.outputs["out"].shape)
        return [Bound.around(values, 0)]  # the sign of a zero depends on how its scale is applied
    return [Bound.exactly(problem.but(table=matrix).exact())]
