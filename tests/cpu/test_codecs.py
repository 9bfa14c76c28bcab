"""The CPU's codec and int8 product hold for schemes that no format of today has."""

import pytest

from wootz.backends.cpu.isa import TARGET

# Whole numbers, with 127 in each block of x so that rounding it to int8 changes nothing, make every sum exact.
SCRIPT = """
import numpy as np, wootz as wz
from wootz.backends.cpu import panels
from wootz.core.quantized import Quantized, Scheme

rng = np.random.default_rng(0)
x = rng.integers(-127, 128, 64).astype(np.float32)
x[::32] = 127
for bits, group in [(2, 32), (3, 32), (4, 16)]:
    codes, factors = rng.integers(0, 2**bits, (40, 64), np.uint8), rng.integers(1, 4, (40, 64 // group), np.int8)
    matrix = Quantized(Scheme("trial", bits, 1, group=group), 64, codes, np.ones((40, 2), np.float16), factors)
    weight = wz.Weight(*panels.pack(matrix))
    np.testing.assert_array_equal(wz.dequantize(weight), matrix.values())
    np.testing.assert_array_equal(wz.linear(x, weight, activations="int8"), matrix.values() @ x)
print("exact")
"""


@pytest.mark.skipif(TARGET.path not in ("avx2", "avx512"), reason="only x86 without VNNI sums in 16 bits")
def test_codes_that_never_fill_a_run_of_16_bit_sums_are_counted(run_python):
    assert run_python(SCRIPT, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c") == "exact"
