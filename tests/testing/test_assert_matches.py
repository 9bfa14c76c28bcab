"""`assert_matches`, and through it the edges of the bounds."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16

import wootz as wz
from wootz.testing import assert_matches


def matches(op, result, *args, **kwargs):
    try:
        assert_matches(op, result, *args, **kwargs)
    except AssertionError:
        return False
    return True


def f32(values):
    return np.array(values, np.float32)


def test_a_mismatch_names_the_element_the_values_the_bound_and_the_convention():
    x = torch.tensor([[0.0, 1.0]])
    assert_matches("gelu", torch.nn.functional.gelu(x), x, approximate="none")
    text = r"gelu: out\[0, 1\] is 0.84134\d+, expected 0.84119199\d, bound \[0.84119\d+, 0.84119\d+\] .* erf form"
    with pytest.raises(AssertionError, match=text):
        assert_matches("gelu", torch.nn.functional.gelu(x), x)


def test_both_outputs_of_add_rms_norm_are_compared():
    x, residual = f32([[1, 2]]), f32([[0.5, 0.5]])
    normed, summed = wz.add_rms_norm(x, residual, backend="reference")
    assert matches("add_rms_norm", (normed, summed), x, residual)
    assert not matches("add_rms_norm", (normed, np.nextafter(summed, 9)), x, residual)
    assert not matches("add_rms_norm", (summed, summed), x, residual)
    with pytest.raises(TypeError, match=r"needs to be a tuple \(out, sum_out\), got ndarray"):
        assert_matches("add_rms_norm", normed, x, residual)


def test_write_kv_is_compared_over_the_whole_cache_which_stays_as_it_was():
    k, empty = f32([[[1, 2]]]), np.zeros((1, 2, 1, 2), np.float16)
    written = np.array([[[[0, 0]], [[1, 2]]]], np.float16)
    assert matches("write_kv", (written, written), k, k, empty, empty, [1])
    assert not matches("write_kv", (written, written.clip(1)), k, k, empty, empty, [1])
    assert not empty.any()


def test_an_invalid_call_raises_what_the_op_would():
    with pytest.raises(ValueError, match=r"assert_matches: rms_norm: weight needs shape \(2,\)"):
        assert_matches("rms_norm", f32([1, 1]), f32([1, 1]), f32([1]))


def test_exact_ops_keep_the_sign_of_zero_and_nan():
    x = f32([-0.0, np.nan])
    assert matches("copy", x, x)
    assert not matches("copy", f32([0.0, np.nan]), x)
    assert not matches("copy", f32([-0.0, np.inf]), x)


def test_a_sum_of_integers_is_exact_and_any_other_has_a_bound():
    x, weight = np.ones((1, 14336), np.float32), np.ones((1, 14336), np.float32)
    assert not matches("linear", np.nextafter(f32([[14336]]), 0), x, weight)
    assert matches("linear", f32([[21504.5]]), x * 1.5, weight)
    assert not matches("linear", f32([[21530]]), x * 1.5, weight)


@pytest.mark.parametrize(("above_tie", "other_neighbour_passes"), [(2**-22, True), (2**-16, False)])
def test_an_intermediate_rounding_may_go_either_way_only_near_a_tie(above_tie, other_neighbour_passes):
    # x / sqrt(x² + eps) lies just above the tie between 0.5 and the next bfloat16.
    options = {"eps": (0.5 + 2**-9 + above_tie) ** -2 - 1, "round_normed": bfloat16}
    assert matches("rms_norm", f32([3 * (0.5 + 2**-8)]), f32([1]), f32([3]), **options)
    assert matches("rms_norm", f32([3 * 0.5]), f32([1]), f32([3]), **options) == other_neighbour_passes


def test_int8_mode_widens_the_bound_by_what_rounding_x_costs():
    # The first block has steps of 1, so 2.25 moves by 0.25. The second has steps of 2, so 5.5 moves by 0.5.
    x, matrix = np.zeros((1, 64), np.float32), np.zeros((1, 64), np.float32)
    x[0, [0, 1, 32, 33]], matrix[0, [1, 33]] = [127, 2.25, 254, 5.5], -8
    weight, exact = wz.quantize(matrix, "q4_0"), -8 * (2.25 + 5.5)
    assert matches("linear", f32([[exact + 8 * 0.75]]), x, weight, activations="int8")
    assert not matches("linear", f32([[exact + 8 * 0.751]]), x, weight, activations="int8")
    assert not matches("linear", f32([[exact + 0.001]]), x, weight)
    assert not matches("linear", f32([[exact + 0.001]]), x, wz.pack(matrix), activations="int8")


@pytest.mark.parametrize(("dtype", "allowed"), [(bfloat16, True), (np.float32, False)])
def test_only_16_bit_activations_may_round_dequantized_weights(dtype, allowed):
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 32)).astype(dtype), wz.quantize(rng.standard_normal((8, 32)), "q8_0")
    result = f32(x) @ f32(wz.dequantize(weight).astype(bfloat16)).T
    assert matches("linear", result, x, weight, out_dtype="float32") == allowed


def test_a_draw_is_held_to_its_seed_only_if_that_is_given():
    logits = f32([0, 0, 0, 0, -np.inf])
    drawn = wz.sample(logits, seed=1, backend="reference")
    assert [matches("sample", np.array(id), logits, seed=1) for id in range(5)] == list(np.arange(5) == drawn)
    assert [matches("sample", np.array(id), logits) for id in range(6)] == [True] * 4 + [False] * 2
