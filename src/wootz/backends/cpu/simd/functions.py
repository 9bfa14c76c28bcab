"""These elementary functions of float32 tiles are each good to a few units of the last place."""

import math
from collections.abc import Sequence

from wootz.backends.cpu.jit import traced
from wootz.backends.cpu.jit.tile import F32, I32, Tile
from wootz.backends.cpu.simd.basics import Float, absolute, elementwise, fma, maximum, minimum, to_float32, where

ROUNDER = 1.5 * 2**23  # added to a small float, leaves the nearest integer in the low bits
_LN2_HEAD = 0.693359375  # so short that its product with an exponent is exact
_ROOT_HALF_BITS = 0x3F3504F3  # of the float32 nearest to the root of a half
# Fits of (exp(r) - 1 - r) / r² for |r| <= ln(2) / 2, and of the normal tail over t exp(-x²/2). Highest power first.
_EXP = (0.0013882515, 0.008366538, 0.0416672, 0.16666543, 0.49999997)
_TAIL = (0.026295671, -0.15563747, 0.30207828, -0.21275054, 0.20669836, 0.03075827, 0.10432199, 0.09843277, 0.09980266)


def _polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    value = fma(x, *coefficients[:2])
    for coefficient in coefficients[2:]:
        value = fma(value, x, coefficient)
    return value


def _reduced(x: Tile) -> tuple[Tile, Tile]:
    """Returns `(r, 2^(n-1))` with `x = n ln(2) + r`. It is half the power because n may be 128, and 0 for n = -126."""
    shifted = fma(x, 1 / math.log(2), ROUNDER + 126)
    n = shifted - (ROUNDER + 126)
    r = fma(n, _LN2_HEAD - math.log(2), fma(n, -_LN2_HEAD, x))
    return r, (shifted.view(I32) << 23).view(F32)


@traced
def exp(x: Tile) -> Tile:
    """Computes e^x, and 0 for results below 2^-125.5: subnormal factors would slow the products that follow."""
    return exp_of_negative(minimum(88.8, to_float32(x)))


@traced
def exp_of_negative(x: Tile) -> Tile:
    """Computes `exp` without its guard against overflow."""
    r, half_power = _reduced(maximum(-87.3, x))
    return _polynomial(r, [2 * coefficient for coefficient in (*_EXP, 1, 1)]) * half_power


@traced
def tanh(x: Tile) -> Tile:
    x = to_float32(x)
    r, half_power = _reduced(minimum(20.0, 2 * absolute(x)))
    # Half of exp(2|x|) - 1, in a form that does not cancel near 0.
    half = fma(half_power, fma(r * r, _polynomial(r, _EXP), r), half_power - 0.5)
    return elementwise("copysign", half / (half + 1), x)


@traced
def sqrt(x: Tile) -> Tile:
    return elementwise("sqrt", to_float32(x))


@traced
def log(x: Tile) -> Tile:
    """Computes the natural logarithm as `n ln(2) + 2 atanh(s)`, where |s| is at most 0.172."""
    x = to_float32(x)
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**23, x).view(I32)
    exponent = (bits - _ROOT_HALF_BITS).signed_shift(23)
    fraction, n = (bits - (exponent << 23)).view(F32), exponent.astype(F32)
    n = where(is_subnormal, n - 23, n)
    twice = 2 * (fraction - 1) / (fraction + 1)
    squared = 0.25 * twice * twice
    of_fraction = fma(twice * squared, _polynomial(squared, [1 / odd for odd in range(9, 1, -2)]), twice)
    value = fma(n, _LN2_HEAD, fma(n, math.log(2) - _LN2_HEAD, of_fraction))
    return where(x > 0, where(x < math.inf, value, x), where(x == 0, x - math.inf, x * math.nan))


@traced
def softplus(x: Tile) -> Tile:
    """Computes `log(1 + exp(x))` as `max(x, 0) + 2 atanh(s)`, where s is at most a third."""
    e = exp_of_negative(-absolute(x))
    twice = e / fma(e, 0.5, 1)
    return fma(twice, _polynomial(0.25 * twice * twice, [1 / odd for odd in range(15, 0, -2)]), maximum(0.0, x))


@traced
def normal_cdf(x: Tile) -> Tile:
    x = to_float32(x)
    t = 1 / fma(absolute(x), 0.25, 1)
    tail = exp_of_negative(-0.5 * x * x) * t * _polynomial(t, _TAIL)
    return where(x < 0, tail, 1 - tail)


@traced
def softcap(x: Tile, cap: Float) -> Tile:
    """Computes `cap * tanh(x / cap)`."""
    ratio = x / cap
    return where(absolute(ratio) < 2.0**-13, x, tanh(ratio) * cap)  # a tiny ratio may have lost bits
