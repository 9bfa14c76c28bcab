"""The layouts of a quantized Weight hold every format. These tests need no device."""

import numpy as np
import pytest

from wootz.backends.cuda.tiles import pack_tiles
from wootz.backends.webgpu.coded import pack_coded
from wootz.core.weight import unpacked
from wootz.testing.cases.weights import FORMATS, FURTHER_FORMATS, coded, fitted


@pytest.mark.parametrize("pack", [pack_coded, pack_tiles])
@pytest.mark.parametrize("format", [*FORMATS, *FURTHER_FORMATS])
def test_a_matrix_comes_back_as_it_was(pack, format):
    matrix = unpacked(coded(format, fitted(format, 21, 288)).make(np.random.default_rng(0)))
    layout, data = pack(matrix)
    again = layout.unpack(data)
    assert (again.scheme, again.columns, again.arrays().keys()) == (
        matrix.scheme,
        matrix.columns,
        matrix.arrays().keys(),
    )
    for name, array in matrix.arrays().items():
        assert name == "scales" or again.arrays()[name].dtype == array.dtype
        np.testing.assert_array_equal(again.arrays()[name].astype(np.float32), array.astype(np.float32), strict=True)


def test_tiles_are_packed_in_chunks():
    matrix = unpacked(coded("Q5_0", (150, 4128)).make(np.random.default_rng(0)))
    layout, data = pack_tiles(matrix)
    np.testing.assert_array_equal(layout.unpack(data).values(), matrix.values())
