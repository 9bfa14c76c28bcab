"""These ops work element by element. An item is a piece of a row, after merging all the axes that the strides allow."""

import math
from collections.abc import Callable

from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.program import Program, are_fast, rows, variable
from wootz.backends.cpu.simd import functions
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, Float, fma, full, maximum, minimum, where
from wootz.core.dtypes import INDICES
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec, merge_axes

_PIECE = 2048  # elements
_Function = Callable[[Tile, Tile], Tile]


@routine
def _map(first: int, last: int, function: _Function, a: Rows, b: Rows, out: Rows, constant: float) -> None:
    """Stores `function(a, b)`, with `constant` for an absent b."""
    pieces = (a.width + _PIECE - 1) // _PIECE
    for item in range(first, last):
        r, start = item // pieces, item % pieces * _PIECE
        x, y, to = a[r], b[r], out[r]
        varies = y.step != 0 and y.size > 1
        fixed = 0.0 if varies else y.number(0, constant)
        for i in range(start, min(start + _PIECE, x.size), STEP):
            to.store(i, function(x.load(i), y.load(i) if varies else full(WIDE, fixed)))


@routine
def _copy_integers(first: int, last: int, a: Rows, out: Rows) -> None:
    for r in range(first, last):
        x, to = a[r], out[r]
        for i in range(x.size):
            to.set_integer(i, x.integer(i))


@traced
def _add(a: Tile, b: Tile) -> Tile:
    return a + b


@traced
def _mul(a: Tile, b: Tile) -> Tile:
    return a * b


@traced
def _silu_mul(gate: Tile, up: Tile) -> Tile:
    return gate / (1 + functions.exp(-gate)) * up


class _ClampedSiluMul(Record):
    alpha: Float
    limit: Float
    up_offset: Float

    def __call__(self, gate: Tile, up: Tile) -> Tile:
        # In this order of their arguments, `minimum` and `maximum` keep NaN.
        gate, up = minimum(self.limit, gate), maximum(-self.limit, minimum(self.limit, up))
        return gate / (1 + functions.exp(gate * -self.alpha)) * (up + self.up_offset)


@traced
def _gelu_tanh_mul(gate: Tile, up: Tile) -> Tile:
    # (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), which does not cancel for negative u.
    factor = -2 * math.sqrt(2 / math.pi)
    return gate / (1 + functions.exp(gate * fma(gate * gate, factor * 0.044715, factor))) * up


@traced
def _gelu_erf_mul(gate: Tile, up: Tile) -> Tile:
    return gate * functions.normal_cdf(gate) * up


@traced
def _sigmoid(x: Tile, _: Tile) -> Tile:
    return 1 / (1 + functions.exp(-x))


@traced
def _times_sigmoid(up: Tile, gate: Tile) -> Tile:
    return _sigmoid(gate, up) * up


@traced
def _softplus(x: Tile, _: Tile) -> Tile:
    return functions.softplus(x)


@traced
def _relu(x: Tile, squared: Tile) -> Tile:
    positive = maximum(0.0, x)
    return where(squared > 0, positive * positive, positive)


_GELU_MUL = {"tanh": _gelu_tanh_mul, "none": _gelu_erf_mul}


def _launch(program: Program, function: _Function, a: Spec, b: Spec | None, out: Spec, constant: float = 1.0) -> None:
    a, out, *second = merge_axes(a, out, *([] if b is None else [b.broadcast_to(a.shape)]))
    b, width = second[0] if second else None, a.shape[-1]
    arrays = (rows(spec, fast=are_fast(a, b, out)) for spec in (a, b, out))
    pieces = a.size // width * ceil_div(width, _PIECE)
    program.launch(_map, pieces, 8 * width // ceil_div(width, _PIECE), function, *arrays, constant)


def add(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _launch(program, _add, a, b, out)


def mul(program: Program, a: Spec, b: Spec, out: Spec) -> None:
    _launch(program, _mul, a, b, out)


def silu_mul(
    program: Program, gate: Spec, up: Spec, out: Spec, alpha: float, limit: float | None, up_offset: float
) -> None:
    if (alpha, limit, up_offset) == (1, None, 0):
        _launch(program, _silu_mul, gate, up, out)
    else:
        settings = alpha, math.inf if limit is None else limit, up_offset
        _launch(program, _ClampedSiluMul(*map(variable, settings)), gate, up, out)


def gelu_mul(program: Program, gate: Spec, up: Spec | None, out: Spec, approximate: str) -> None:
    _launch(program, _GELU_MUL[approximate], gate, up, out)


def silu(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, _silu_mul, x, None, out)


def gelu(program: Program, x: Spec, out: Spec, approximate: str) -> None:
    gelu_mul(program, x, None, out, approximate)


def sigmoid(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, _sigmoid, x, None, out)


def sigmoid_mul(program: Program, gate: Spec, up: Spec, out: Spec) -> None:
    _launch(program, _times_sigmoid, up, gate, out)


def softplus(program: Program, x: Spec, out: Spec) -> None:
    _launch(program, _softplus, x, None, out)


def relu(program: Program, x: Spec, out: Spec, squared: bool) -> None:
    _launch(program, _relu, x, None, out, float(squared))


def softcap(program: Program, x: Spec, out: Spec, cap: float) -> None:
    _launch(program, functions.softcap, x, None, out, cap)


def copy(program: Program, x: Spec, out: Spec) -> None:
    if x.dtype in INDICES:
        x, out = merge_axes(x, out)
        program.launch(_copy_integers, x.size // x.shape[-1], 16 * x.shape[-1], rows(x), rows(out))
    else:
        _launch(program, _mul, x, None, out)
