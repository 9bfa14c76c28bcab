"""The kernel that repacks and quantizes large matrices gives what NumPy gives for small ones."""

import os

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.backends.cpu import packing
from wootz.backends.cpu.isa import TARGET
from wootz.backends.cpu.kernels.repacking import repack
from wootz.core.stored import FileArray, OpenFile, Stored
from wootz.ops.formats import ggml, rounding

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]
# Each is compiled on its own. These have blocks of whole words and of odd bytes, a lookup, and each coding.
FAST = ("Q4_K", "MXFP4")
SLOW = ("Q6_K", "Q8_0", "Q2_K", "IQ1_M", "TQ1_0")


def tier(name, fast, slow):
    return [] if name in fast else [pytest.mark.slow if name in slow else pytest.mark.soak]


def in_parts(rows, path):
    """Rows in a file, in memory with gaps between them, and in the file again. No part ends where a panel does."""
    path.write_bytes(b"odd" + rows.tobytes())
    file, spaced = OpenFile(path), np.concatenate([rows, rows], axis=1)[:, : rows.shape[1]]
    first = FileArray(file, 3, rows[:5].shape, rows.dtype)
    return first, spaced[5:43], FileArray(file, 3 + rows[:43].nbytes, rows[43:].shape, rows.dtype)


def assert_as_in_numpy(matrix):
    (layout, data), (expected_layout, expected) = repack(matrix), packing.pack(matrix.read())
    assert (layout, data.nbytes) == (expected_layout, expected.nbytes)
    assert wz.Weight(layout, data).__getstate__() == wz.Weight(layout, expected).__getstate__()


@pytest.mark.parametrize("name", [pytest.param(name, marks=tier(name, FAST, SLOW)) for name in ggml.TYPES])
def test_blocks(name, tmp_path):
    kind = ggml.TYPES[name]
    for columns in (kind.scheme.span, 65 * kind.scheme.span):
        rows = np.random.default_rng(0).integers(0, 256, (77, kind.row_bytes(columns)), np.uint8)
        assert_as_in_numpy(Stored(in_parts(rows[:, : kind.size * 21], tmp_path / "file"), kind))
        assert_as_in_numpy(Stored((rows[:9],), kind))


@pytest.mark.parametrize("dtype", FLOATS)
def test_floats(dtype, tmp_path):
    rows = np.random.default_rng(0).standard_normal((77, 1120)).astype(dtype)
    rows[0, :4] = 0, -0.0, np.nan, -np.inf
    assert_as_in_numpy(Stored(in_parts(rows, tmp_path / "file")))


@pytest.mark.parametrize("column", [0, 1, 63])
def test_one_tiny_bfloat16_value_is_noticed(column):
    rows = np.zeros((40, 64), ml_dtypes.bfloat16)
    for value, pairs in ((2.0**-55, TARGET.multiplies_pairs), (-(2.0**-55) * 255 / 256, False), (2.0**-133, False)):
        rows[39, column] = value
        assert repack(Stored((rows,)))[0].pairs == pairs


def hard_rows(dtype, columns):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((77, columns)) * 10.0 ** rng.integers(-8, 4, (77, 1))
    rows[0], rows[1], rows[2], rows[3] = -0.0, -abs(rows[1]), abs(rows[2]), rows[3] * 1e-38
    rows[4] = np.resize([127, *(np.arange(31) - 15.5)], columns)  # ties
    rows[5] = np.resize([8, -8, *(np.arange(30) / 2 - 7.5)], columns)
    rows[6] = np.resize([-8, 8, *(np.arange(30) / 2 - 7.5)], columns)
    rows[7] = np.resize([-8, 7, *(np.arange(30) / 2 - 7.5)], columns)
    rows[8] = np.resize([127, *[np.nextafter(np.float32(0.5), 0)] * 31], columns)
    return rows.astype(dtype)


@pytest.mark.parametrize("dtype", [pytest.param(d, marks=tier(d, FLOATS[2:], FLOATS[:1])) for d in FLOATS])
@pytest.mark.parametrize("format", rounding.FORMATS)
def test_quantizers(format, dtype, tmp_path):
    for columns in (32, 576, 1120):  # int4's last span is short
        matrix = Stored(in_parts(hard_rows(dtype, columns), tmp_path / "file"), quantizer=rounding.quantizer(format))
        weight = wz.Weight(*repack(matrix))
        assert weight._layout == packing.pack(matrix.read())[0]
        assert_array_equal(wz.dequantize(weight), matrix.read().values())


@pytest.mark.parametrize("format", rounding.FORMATS)
@pytest.mark.parametrize(("value", "needs"), [(np.nan, "finite"), (-np.inf, "finite"), (1e9, "values within")])
def test_a_large_matrix_that_cannot_be_rounded_is_refused(format, value, needs):
    rows = np.ones((512, 512), ml_dtypes.bfloat16)
    rows[300, 69] = value
    with pytest.raises(ValueError, match=rf"weight needs {needs} .* at \[300, 69\]"):
        wz.quantize(rows, format)


def test_a_file_cut_short_under_the_kernel_is_an_error(tmp_path):
    matrix = Stored(in_parts(np.ones((512, 512), ml_dtypes.bfloat16), tmp_path / "file"))
    assert (wz.dequantize(wz.Weight(*packing.pack(matrix))) == 1).all()
    os.truncate(tmp_path / "file", 400_000)
    assert repack(matrix) is None
    with pytest.raises(ValueError, match="file was cut short while it was being read"):
        packing.pack(matrix)
