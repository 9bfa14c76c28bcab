"""The other ways through a norm, a softmax or RoPE give the bits of the plain one."""

import numpy as np
import pytest

import wootz as wz
from wootz.backends.cpu.kernels.columns import Columns
from wootz.backends.cpu.program import Program
from wootz.core import arrays
from wootz.core.dtypes import bfloat16, float32
from wootz.core.spec import Spec
from wootz.testing.cases.rows import COLUMNS

CALLS = {
    "softmax": lambda x, weight, axis: wz.softmax(x, axis=axis),
    "log_softmax": lambda x, weight, axis: wz.log_softmax(x, axis=axis),
    "rms_norm": lambda x, weight, axis: wz.rms_norm(x, weight, axis=axis, eps=0.0),
    "add_rms_norm": lambda x, weight, axis: wz.add_rms_norm(x, x / 2, weight, axis=axis, eps=0.0)[0],
}


@pytest.mark.parametrize("op", CALLS)
@pytest.mark.parametrize(("shape", "axis"), COLUMNS)
def test_a_column_has_the_bits_of_a_row(op, shape, axis):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal(shape, float32), rng.standard_normal(shape[axis], float32)
    x[..., 1] *= 1e30
    x[..., 2] *= 1e-30
    assert Columns.plan(Program(), [Spec.of(x, 0)], axis)
    as_rows = CALLS[op](np.ascontiguousarray(np.moveaxis(x, axis, -1)), weight, -1)
    assert np.moveaxis(CALLS[op](x, weight, axis), axis, -1).tobytes() == as_rows.tobytes()


@pytest.mark.parametrize("misalignment", [0, 1])
@pytest.mark.parametrize("dtype", [float32, bfloat16])
def test_results_too_large_for_the_cache_have_the_bits_of_small_ones(dtype, misalignment):
    few = np.random.default_rng(0).standard_normal((8, 32, 128), float32).astype(dtype)
    x, weight, tables = np.tile(few, (256, 1, 1)), few[0, 0], wz.rope_tables(128, 8)
    out = arrays.empty((x.size + 1,), dtype)[misalignment:][: x.size].reshape(x.shape)
    wz.rope(x, *tables, np.arange(len(x)) % 8, out=out)
    assert out.tobytes() == 256 * wz.rope(few, *tables, np.arange(8)).tobytes()
    wz.add_rms_norm(x, x, weight, out=out)
    assert out.tobytes() == 256 * wz.add_rms_norm(few, few, weight)[0].tobytes()
