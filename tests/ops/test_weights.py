"""Weight formats, against the gguf package and against each checkpoint format's definition."""

import hashlib
import pickle
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import wootz as wz

# Every type that the gguf package can dequantize, but for the floats.
GGUF_TYPES = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]


def random_blocks(name, shape, seed=0):
    """Any bytes. With them the scales take every size, and some are not finite."""
    size = gguf.quant_shape_to_byte_shape(shape, gguf.GGMLQuantizationType[name])
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def gguf_values(data, name):
    with np.errstate(all="ignore"):
        return gguf.dequantize(data, gguf.GGMLQuantizationType[name])


def words(codes, nibble_holds=range(8)):
    """Eight codes of the last axis to an int32."""
    grouped = codes.reshape(len(codes), -1, 8).astype(np.uint32)
    return sum(grouped[..., column] << 4 * nibble for nibble, column in enumerate(nibble_holds)).view(np.int32)


def checkpoint(g_idx, rows=24, dtype=np.float16, lowest_zero=0):
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 16, (rows, len(g_idx)))
    zeros = lowest_zero + rng.integers(0, 16, (g_idx.max() + 1, rows))
    scales = rng.standard_normal(zeros.shape).astype(dtype)
    return (
        codes,
        zeros,
        scales,
        scales.astype(np.float32)[g_idx].T * (codes - zeros[g_idx].T).astype(np.float32),
    )


def assert_holds(weight, expected):
    """By every way of reading a Weight."""
    assert weight.shape == expected.shape
    assert_array_equal(wz.dequantize(weight), expected, strict=True)
    assert_array_equal(wz.dequantize(pickle.loads(pickle.dumps(weight))), expected)
    assert_array_equal(wz.embedding(weight, np.arange(len(expected)), out_dtype="float32"), expected)
    assert_array_equal(wz.linear(np.eye(expected.shape[1], dtype=np.float32), weight), expected.T)


@pytest.mark.parametrize("name", GGUF_TYPES)
@pytest.mark.parametrize("shape", [(1, 256), (77, 768)])
def test_gguf_values_equal_the_gguf_packages(name, shape):
    data = random_blocks(name, shape)
    weight, expected = wz.Weight.from_gguf(data, name, shape), gguf_values(data, name)
    assert weight.format == name.lower()
    assert_array_equal(wz.dequantize(weight), expected, strict=True)
    assert_array_equal(wz.embedding(weight, np.arange(len(expected))), expected)
    unpickled = pickle.loads(pickle.dumps(weight))
    assert (unpickled.format, unpickled.nbytes) == (weight.format, weight.nbytes)
    assert_array_equal(wz.dequantize(unpickled), expected)


@pytest.mark.parametrize("name", ["Q4_K", "Q2_K", "IQ4_XS", "IQ1_M"])
def test_a_damaged_block_spoils_only_its_own_output(name):
    data = random_blocks(name, (400, 512))
    data[7] = 0xFF
    values = gguf_values(data, name)
    is_sound = np.isfinite(values).all(axis=1)
    for mode in ("exact", "int8"):
        y = wz.linear(np.ones(512, np.float32), wz.Weight.from_gguf(data, name, values.shape), activations=mode)
        assert_array_equal(np.isfinite(y), is_sound)


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_a_weight_takes_little_more_than_its_file(name):
    data = random_blocks(name, (64, 1024))
    most = 1.65 if name.startswith(("IQ1", "IQ2", "IQ3")) else 1.08 if name.endswith(("FP4", "Q1_0")) else 1.04
    assert wz.Weight.from_gguf(data.tobytes(), name, (64, 1024)).nbytes <= most * data.nbytes


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_quantizers_equal_the_gguf_packages(name, dtype):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((700, 256)) * 10.0 ** rng.integers(-8, 4, (700, 1))
    matrix[0] = 0
    matrix[1] = np.tile([127, *(np.arange(31) - 15.5)], 8)  # ties
    matrix[2] = np.tile([8, -8, *(np.arange(30) / 2 - 7.5)], 8)
    matrix[3] = np.tile([127, *[np.nextafter(np.float32(0.5), 0)] * 31], 8)
    matrix, kind = matrix.astype(dtype), gguf.GGMLQuantizationType[name]
    expected = gguf.dequantize(gguf.quantize(matrix.astype(np.float32), kind), kind)
    assert_array_equal(wz.dequantize(wz.quantize(matrix, name.lower())), expected)


@pytest.mark.parametrize("columns", [1, 33, 128, 200, 576])
def test_int4_is_within_half_a_step_of_its_own_group(columns):
    matrix = np.random.default_rng(0).standard_normal((9, columns), np.float32)
    matrix[:, :128] *= 100
    values = wz.dequantize(wz.quantize(matrix, "int4"))
    for start in range(0, columns, 128):
        group = np.s_[:, start : start + 128]
        assert (abs(values - matrix)[group].max(1) <= abs(matrix[group]).max(1) / 14 * 1.001).all()
        assert max(len(set(row)) for row in values[group]) <= 16


GROUPINGS = {
    "128": np.arange(256) // 128,
    "short last": np.arange(960) // 128,
    "one": np.zeros(200, int),
    "16": np.arange(64) // 16,
    "act-order": np.random.default_rng(0).permutation(np.arange(320) // 128),
    "uneven": np.random.default_rng(0).choice([0, 1, 1, 1, 3], 264),
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_gptq(grouping, dtype):
    g_idx = GROUPINGS[grouping]
    codes, zeros, scales, expected = checkpoint(g_idx, dtype=dtype, lowest_zero=1)
    tensors = words(codes).T, scales, words(zeros - 1)
    assert_holds(wz.Weight.from_gptq(*tensors, g_idx.astype(np.int32)), expected)
    if (np.diff(g_idx) >= 0).all():
        assert_array_equal(wz.dequantize(wz.Weight.from_gptq(*tensors)), expected)


def test_gptq_without_zeros_is_symmetric():
    codes, _, scales, _ = checkpoint(GROUPINGS["128"], rows=5)
    weight = wz.Weight.from_gptq(torch.from_numpy(words(codes).T), torch.from_numpy(scales))
    assert_holds(weight, np.repeat(scales.T, 128, 1).astype(np.float32) * (codes - 8).astype(np.float32))


def test_awq():
    codes, zeros, scales, expected = checkpoint(GROUPINGS["128"])
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    weight = wz.Weight.from_awq(words(codes.T, order), scales, words(zeros, order))
    assert weight.format == "awq"
    assert_holds(weight, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (33, 47), (130, 64)])
def test_pack_is_lossless_and_copies(dtype, shape):
    matrix = np.random.default_rng(0).standard_normal(shape[::-1]).astype(dtype).T
    expected, weight = matrix.astype(np.float32), wz.pack(matrix)
    matrix[:] = 0
    assert weight.format == np.dtype(dtype).name
    assert_holds(weight, expected)


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
@pytest.mark.parametrize("make", [wz.pack, lambda matrix: wz.quantize(matrix, "q4_0")])
def test_empty_weights(shape, make):
    weight = make(np.zeros(shape, np.float32))
    assert wz.dequantize(pickle.loads(pickle.dumps(weight))).shape == shape
    for mode in ("exact", "int8"):
        result = wz.linear(np.ones((2, shape[1]), np.float32), weight, activations=mode)
        assert_array_equal(result, np.zeros((2, shape[0])))


@pytest.mark.parametrize("format", ["q4_0", "q8_0", "int4"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("mode", ["int8", "mxint8"])
def test_int8_mode_turns_a_row_that_is_not_finite_into_nan(format, value, mode):
    x = np.ones((2, 64), np.float32)
    x[0, 3] = value
    y = wz.linear(x, wz.quantize(np.random.default_rng(0).standard_normal((4, 64)), format), activations=mode)
    assert np.isnan(y).tolist() == [[True] * 4, [False] * 4]


def test_mxint8_rounds_to_the_least_power_of_two_that_holds_a_block():
    x, identity = np.zeros((5, 32), np.float32), wz.quantize(-8 * np.eye(32), "q4_0")
    x[:, :2] = [[127, 2.75], [127.25, 2.75], [-1, 0.02], [127 * 2.0**104, 2.0**104], [128 * 2.0**104, 0]]
    rounded = [[127, 3], [128, 2], [-1, 1 / 64], [127 * 2.0**104, 2.0**104], [np.nan, np.nan]]
    assert_array_equal(wz.linear(x, identity, activations="mxint8")[:, :2] / -8, rounded)


@pytest.mark.parametrize("mode", ["int8", "mxint8"])
def test_a_row_has_the_same_bits_in_a_tile_of_any_height(mode):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((20, 96), np.float32), wz.quantize(rng.standard_normal((70, 96)), "q8_0")
    whole = wz.linear(x, weight, activations=mode)
    for rows in range(1, 14):
        assert_array_equal(wz.linear(x[:rows], weight, activations=mode), whole[:rows])


def test_pickles_of_format_version_1_open():
    """The file holds (Weight, its values as nested lists) pairs. It must never be written again."""
    pairs = pickle.loads((Path(__file__).parent / "weights-v1.pickle").read_bytes())
    assert len({weight.format for weight, _ in pairs}) == 14
    for weight, expected in pairs:
        assert_array_equal(wz.dequantize(weight), np.array(expected, np.float32))


def test_pickles_of_format_version_2_open():
    """The file holds (Weight, the SHA-256 of its values) pairs. It must never be written again."""
    pairs = pickle.loads((Path(__file__).parent / "weights-v2.pickle").read_bytes())
    assert len({weight.format for weight, _ in pairs}) == 17
    for weight, digest in pairs:
        assert hashlib.sha256(wz.dequantize(weight) + 0).hexdigest() == digest


@pytest.mark.parametrize(("name", "version"), [("Q4_K", 1), ("Q6_K", 1), ("Q3_K", 2), ("IQ4_NL", 2)])
def test_a_pickle_has_the_oldest_version_that_reads_it_right(name, version):
    state = wz.Weight.from_gguf(random_blocks(name, (1, 256)), name, (1, 256)).__getstate__()
    assert (state["version"], "table" in state["scheme"]) == (version, version == 2)


def test_a_pickle_from_the_future_is_refused():
    state = wz.pack(np.ones((1, 1), np.float32)).__getstate__() | {"version": 4}
    with pytest.raises(ValueError, match="format version 4"):
        wz.Weight.__new__(wz.Weight).__setstate__(state)


ONES, WORDS = np.ones((2, 64), np.float32), np.zeros((24, 8), np.int32)


def holding(value):
    return np.where(np.arange(128).reshape(2, 64) == 69, value, ONES).astype(np.float32)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (
            lambda: wz.Weight.from_gguf(bytes(292), "Q8_K", (1, 256)),
            ValueError,
            "from_gguf: type needs .* got 'Q8_K'",
        ),
        (
            lambda: wz.Weight.from_gguf(bytes(35), "Q8_0", (1, 32)),
            ValueError,
            "data needs 34 bytes .* got 35",
        ),
        (lambda: wz.Weight.from_gguf(bytes(144), "Q4_K", (2, 128)), ValueError, "multiple of 256"),
        (lambda: wz.Weight.from_gguf(bytes(18), "Q4_0", (32,)), ValueError, r"shape needs to be \(N, K\)"),
        (lambda: wz.Weight.from_gguf(ONES, "Q4_0", (1, 32)), TypeError, "data needs to hold bytes"),
        (lambda: wz.quantize(ONES, "q3_0"), ValueError, "quantize: format needs"),
        (lambda: wz.quantize(holding(np.nan), "q4_0"), ValueError, r"finite values, got nan at \[1, 5\]"),
        (lambda: wz.quantize(holding(np.nan), "int4"), ValueError, "finite values"),
        (lambda: wz.quantize(holding(-np.inf), "q8_0"), ValueError, "finite values, got -inf"),
        (lambda: wz.quantize(holding(1e7), "q4_0"), ValueError, "within the range of q4_0"),
        (lambda: wz.pack(ONES[0]), ValueError, r"pack: weight needs shape \[N, K\]"),
        (lambda: wz.pack(ONES.astype(np.float64)), TypeError, "got float64"),
        (lambda: wz.dequantize(ONES), TypeError, "needs to be a Weight"),
        (lambda: wz.Weight.from_gptq(WORDS, ONES), ValueError, r"scales needs shape \[groups, 8\]"),
        (
            lambda: wz.Weight.from_gptq(WORDS, ONES[:, :8]),
            ValueError,
            "g_idx is needed",
        ),  # 96 + 96, or 128 + 64
        (
            lambda: wz.Weight.from_gptq(WORDS, ONES[:, :8], None, [2] * 192),
            ValueError,
            "g_idx needs values from 0 to 1",
        ),
        (
            lambda: wz.Weight.from_gptq(WORDS, ONES[:, :8], WORDS[:2, :2]),
            ValueError,
            r"qzeros needs shape \(2, 1\)",
        ),
        (lambda: wz.Weight.from_awq(ONES, ONES, WORDS), TypeError, "from_awq: qweight needs type int32"),
    ],
)
def test_errors_name_the_cause(make, error, text):
    with pytest.raises(error, match=text):
        make()
