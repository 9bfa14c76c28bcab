"""Checks one scheme on whichever vector path this process has."""

import numpy as np
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.core.quantized import Quantized, Scheme
from wootz.dispatch.choice import CPU


def check(bits, group, has_mins):
    """Whole numbers, with 127 in each block of x so that rounding it to int8 changes nothing, make every sum exact."""
    rng = np.random.default_rng(0)
    x = rng.integers(-127, 128, 64).astype(np.float32)
    x[::32] = 127
    codes, ones = rng.integers(0, 2**bits, (40, 64), np.uint8), np.ones((40, 1), np.float16)
    factors, min_factors = rng.integers(-3, 4, (2, 40, 64 // group), np.int8)
    mins = {"mins": ones, "min_factors": min_factors} if has_mins else {}
    matrix = Quantized(Scheme("trial", bits, 1, 64, group), 64, codes, ones, factors, **mins)
    weight = wz.Weight(*CPU.pack(matrix))
    assert_array_equal(wz.dequantize(weight), matrix.values())
    assert_array_equal(wz.linear(x, weight, activations="int8"), matrix.values() @ x)
