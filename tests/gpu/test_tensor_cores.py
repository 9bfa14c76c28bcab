"""The kernels on tensor cores, and the layouts of fragments that they and the emulator both rely on."""

import numpy as np
import pytest

from wootz.core.device import open_device

DTYPES = ["float16", "bfloat16"]


@pytest.fixture(autouse=True)
def _tensor_cores(is_emulated):
    if not open_device("cuda").traits.has_tensor_cores:
        pytest.skip("this GPU has none")


def layout(threads, values):
    """The offsets `[thread, value]` of a CuTe layout, from (size, stride) pairs, the fastest first."""

    def offsets(modes):
        sizes, strides = zip(*modes, strict=True)
        return np.array(np.unravel_index(np.arange(np.prod(sizes)), sizes, order="F")).T @ strides

    return offsets(threads)[:, None] + offsets(values)


# The shapes and strides that NVIDIA's CUTLASS 4.2 publishes in cute/atom/mma_traits_sm80.hpp, for
# SM80_16x8x16_F32F16F16F32_TN. An offset counts down the columns of A[16, 16], B[8, 16] and C[16, 8].
A = layout([(4, 32), (8, 1)], [(2, 16), (2, 8), (2, 128)])
B = layout([(4, 16), (8, 1)], [(2, 8), (2, 64)])
C = layout([(4, 32), (8, 1)], [(2, 16), (2, 8)])
# And in copy_traits_sm75.hpp, for SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T. An offset counts the bits of the rows
# that the threads name, end to end.
LOADED = {
    "false": layout([(32, 32)], [(32, 1), (4, 1024)]),
    "true": layout([(4, 256), (8, 16)], [(16, 1), (2, 128), (4, 1024)]),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_product_has_cutlass_layouts(probe, dtype):
    a, b, c = (np.random.default_rng(n).integers(-9, 10, shape) for n, shape in enumerate([(16, 16), (8, 16), (16, 8)]))
    pairs = [matrix.ravel("F")[places].astype(dtype) for matrix, places in ((a, A), (b, B))]
    registers = np.hstack([part.view(np.uint32) for part in (*pairs, c.ravel("F")[C].astype(np.float32))])
    body = f"""
        u32* own = x + 10 * t;
        const u32 a[4] = {{own[0], own[1], own[2], own[3]}};
        float sums[4];
        memcpy(sums, own + 6, 16);
        multiply<{str(dtype == "bfloat16").lower()}>(sums, a, own[4], own[5]);
        memcpy(own + 6, sums, 16);"""
    np.testing.assert_array_equal(probe(body, registers)[:, 6:].view(np.float32), (a @ b.T + c).ravel("F")[C])


@pytest.mark.parametrize("transposed", LOADED)
def test_loaded_matrices_have_cutlass_layouts(probe, transposed):
    rows = np.random.default_rng(0).integers(0, 2**32, (32, 4), np.uint32)
    body = f"""
        __shared__ Piece rows[32];
        rows[31 - t] = ((Piece*)x)[t];
        __syncthreads();
        load_matrices<{transposed}>(((Piece*)x)[t].at, &rows[31 - t]);"""
    given, loaded = (np.unpackbits(words.view(np.uint8), 1, bitorder="little") for words in (rows, probe(body, rows)))
    np.testing.assert_array_equal(loaded, given.ravel()[LOADED[transposed]])
