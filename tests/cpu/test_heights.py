"""The number of rows of x chooses `linear`'s kernel, its register tile and its bands. None of them changes a bit."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.backends.cpu.kernels.linear import BAND
from wootz.testing.cases.weights import coded


@pytest.mark.parametrize(
    ("format", "columns", "activations", "heights"),
    [
        ("Q4_K", 1280, "mxint8", (*range(2, 15), 23, BAND + 1)),
        ("Q6_K", 768, "int8", (8, 12, BAND + 1)),  # two groups in a block
        ("gptq", 1152, "int8", (8, 13)),  # zeros in the header
    ],
)
def test_a_row_has_the_same_bits_at_every_height(format, columns, activations, heights):
    rng = np.random.default_rng(0)
    # The weight has more panels than a group, and more blocks than a piece or than a run of x's.
    weight, bias = coded(format, (296, columns)).make(rng), rng.standard_normal(296, np.float32)
    x = rng.standard_normal((max(heights), columns), np.float32)
    x *= np.repeat(2 ** rng.uniform(-9, 9, (len(x), columns // 32)), 32, axis=1)  # no block can take another's scale
    alone = np.stack([wz.linear(row, weight, bias, activations=activations) for row in x])
    wz.testing.assert_matches("linear", alone[:8], x[:8], weight, bias, activations=activations)
    for height in heights:
        assert_array_equal(wz.linear(x[:height], weight, bias, activations=activations), alone[:height])
