"""The paths of `linear` and `expert_linear` on CUDA that the checker's small cases do not reach."""

from dataclasses import replace

import numpy as np
import pytest
from gpu.samples import assert_right, normal, run, there

import wootz as wz
from wootz.backends.cuda import program
from wootz.backends.cuda.kernels import linear
from wootz.core.device import open_device
from wootz.core.weight import shaped, unpacked
from wootz.dispatch.choice import CPU
from wootz.dispatch.state import plans
from wootz.testing import assert_matches
from wootz.testing.cases.weights import COVERING_FORMATS, FORMATS, FURTHER_FORMATS, coded

pytestmark = pytest.mark.usefixtures("is_emulated")
# Between them they reach every branch of the reader.
READERS = ("Q4_0", "Q5_1", "Q4_K", "Q6_K", "Q3_K", "awq", *COVERING_FORMATS)


@pytest.fixture
def tensor_cores():
    if not open_device("cuda").traits.has_tensor_cores:
        pytest.skip("this GPU has none")


def weight_in(format, shape):
    return coded(format, shape).make(np.random.default_rng(0))


def names(launched):
    return [kernel.name for kernel in launched]


def integers(shape, seed):
    """They are small, so that one term too many or too few shows."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype("float16")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "format",
    [pytest.param(name, marks=() if name in READERS else pytest.mark.soak) for name in (*FORMATS, *FURTHER_FORMATS)],
)
def test_few_rows_are_one_launch_on_tensor_cores(tensor_cores, launched, format, dtype):
    x, weight, bias = normal((3, 768), dtype), weight_in(format, (40, 768)), normal(40, seed=1)
    assert_right(wz.linear, x, weight, bias, activations="int8", out_dtype="float32")
    assert names(launched) == ["arrange"] * (format == "gptq-act-order") + ["tensor_gemv"]


@pytest.mark.parametrize("rows", [1, 140])
def test_float32_keeps_its_bits_on_tensor_cores(tensor_cores, launched, rows):
    x, weight = normal((rows, 256)), weight_in("Q4_K", (40, 256))
    assert_matches("linear", run(wz.linear, x, weight, activations="mxint8"), x, weight, activations="exact")
    assert names(launched) == ["tensor_gemv"]


@pytest.mark.parametrize("rows", [1, 5, 16, 17, 33, 65, 130])
@pytest.mark.parametrize(("format", "columns"), [("float16", 40), ("float16", 616), ("q4_0", 24), ("q4_0", 616)])
def test_any_rows_and_columns_in_a_graph(tensor_cores, launched, rows, format, columns):
    x, weight = integers((rows, columns), 0), integers((131, columns), 1)
    weight = wz.pack(weight) if format == "float16" else wz.quantize(weight, format)
    operands = there(x), there(weight)
    with wz.capture() as graph:  # where no product is cuBLAS's
        result = wz.linear(*operands, out_dtype="float32")
    graph.replay()
    assert_matches("linear", result, x, weight, out_dtype="float32")
    assert {"tensor_gemv", "tensor_gemm"} & set(names(launched))


def test_a_warp_takes_many_steps_and_repeats_its_bits():
    x, weight = normal((3, 5000), "float16"), wz.quantize(normal((33, 5000), seed=1), "q4_0")
    first, second = (run(wz.linear, x, weight, out_dtype="float32") for _ in range(2))
    assert_matches("linear", first, x, weight, out_dtype="float32")
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("format", "dtype", "is_biased"),
    [
        ("Q6_K", "float16", False),
        ("gptq-act-order", "bfloat16", True),
        ("Q4_K", "float32", True),
    ],
)
def test_many_rows_go_through_cublas_in_pieces(emulator, launched, monkeypatch, format, dtype, is_biased):
    x, weight = normal((130, 256), dtype), weight_in(format, (296, 256))
    monkeypatch.setattr(linear, "_DEQUANTIZED_BYTES", 160 * x[0].nbytes)
    before = emulator.count("cuBLAS calls")
    assert_right(wz.linear, x, weight, normal(296, seed=1) if is_biased else None)
    assert names(launched).count("dequantize") == emulator.count("cuBLAS calls") - before == 2


def test_a_weight_beyond_float16_is_not_rounded_to_it():
    matrix = unpacked(weight_in("Q8_0", (128, 128)))
    weight = wz.Weight(*CPU.pack(replace(matrix, scales=np.full_like(matrix.scales, 4096))))
    x = normal((130, 128), "float16")
    expected = x.astype(np.float64) @ wz.dequantize(weight).T
    result = run(wz.linear, x, weight, out_dtype="float32")
    np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


def stack_in(format, shape):
    if format == "float16":
        return wz.pack(normal(shape, format, 1))
    flat = weight_in(format, (shape[0] * shape[1], shape[2]))
    return wz.Weight(*shaped(shape, flat._layout, flat._data))


@pytest.mark.parametrize("format", ["float16", "MXFP4"])
@pytest.mark.parametrize(("tokens", "launches"), [(1, 1), (4, 2), (70, 2)])
def test_a_graph_follows_the_routing(launched, format, tokens, launches):
    x, weight, bias = normal((tokens, 160), "float16"), stack_in(format, (5, 45, 160)), normal((5, 45), seed=2)
    ids = wz.zeros((tokens, 3), "int32", "cuda")
    operands = there(x), there(weight), ids, there(bias)
    with wz.capture() as graph:
        result = wz.expert_linear(*operands)
    assert len(set(launched)) == launches
    drawn = np.random.default_rng(0).integers(-1, 5, ids.shape, np.int32)
    for chosen in (drawn, np.full_like(drawn, 4)):
        wz.copy(chosen, out=ids)
        graph.replay()
        assert_matches("expert_linear", result, x, weight, chosen, bias)

    drawn[0] = 5, -1, -2
    wz.copy(drawn, out=ids)
    graph.replay()
    values = wz.to_numpy(result)
    np.testing.assert_array_equal(np.isnan(values), np.broadcast_to(np.isin(drawn, (5, -2))[..., None], values.shape))
    assert not values[drawn == -1].any()


@pytest.mark.parametrize("tokens", [1, 9])
def test_the_grids_of_experts_fold(launched, monkeypatch, tokens):
    monkeypatch.setattr(program, "MAX_GRID_X", 4)
    ids = np.random.default_rng(0).integers(0, 4, (tokens, 3), np.int32)
    assert_right(wz.expert_linear, normal((tokens, 160), "float16"), stack_in("MXFP4", (4, 45, 160)), ids)
    plans.clear()


@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (5, 0)])
def test_an_empty_weight(rows, columns):
    weight, bias = wz.quantize(normal((rows, columns)), "q4_0"), normal(rows)
    np.testing.assert_array_equal(run(wz.linear, normal((40, columns)), weight, bias), np.tile(bias, (40, 1)))
    assert wz.dequantize(there(weight)).shape == (rows, columns)
