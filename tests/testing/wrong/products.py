"""Faults of linear, embedding and the experts."""

from dataclasses import replace

import numpy as np
from testing.faults import through, wrong
from testing.right.steps import F, f32, is_quantized
from testing.right_kernels import Tiled

from wootz.core.weight import unpacked

# Weights


@wrong("linear", "add_bias")
def adds_the_bias_twice(right, y, bias):
    return right(right(y, bias), bias)


@wrong("linear", "add_bias", says="before the bias")
def rounds_before_the_bias(right, y, bias):
    return right(through(y, bias.dtype), bias)


@wrong("linear", "operands", base=Tiled, says="rounding x to 8 bits", kind="short-block")
def rounds_x_in_exact_mode(right, x, weight, activations):
    return right(x, weight, "int8") if x.size > 32 else right(x, weight, activations)


@wrong("linear", "to_codes", base=Tiled, kind="one-sign")
def truncates_x_to_int8(right, steps):
    return np.trunc(steps * F(1 + 2**-20))


@wrong("linear", "to_int8", base=Tiled, kind="outliers")
def shares_one_int8_scale_per_row(right, x):
    return right(x, block=x.shape[1])


@wrong("linear", "power_of_two", base=Tiled, kind="scale-edges")
def takes_the_nearest_power_of_two_and_clips(right, scale):
    return 2 ** np.rint(np.log2(scale))


@wrong("linear", "power_of_two", base=Tiled, kind="scale-edges")
def takes_a_power_of_two_that_is_twice_too_large(right, scale):
    return 2 * right(scale)


@wrong("linear", "operands", base=Tiled, kind="saturation")
def has_no_int8_code_for_minus_128(right, x, weight, activations):
    x, matrix = right(x, weight, activations)
    if activations == "int8" and getattr(weight, "format", "") == "q8_0":
        matrix = np.where(matrix == -128, F(-127), matrix)
    return x, matrix


@wrong("linear embedding", "matrix", kind="formats")
def dequantizes_in_half(right, weight):
    return through(right(weight), np.float16) if is_quantized(weight) else right(weight)


@wrong("linear embedding", "matrix", kind="formats")
def swaps_the_nibbles_of_q5_1(right, weight):
    matrix = right(weight)
    return matrix[:, np.arange(matrix.shape[1]) ^ 16] if getattr(weight, "format", "") == "q5_1" else matrix


def misread(right, weight, format, change):
    """Gives the weight's values, but for this format those that it has after the change."""
    if getattr(weight, "format", "") != format:
        return right(weight)
    return replace(matrix := unpacked(weight), **change(matrix)).values()


@wrong("linear embedding", "matrix", kind="formats")
def takes_one_min_for_both_groups_of_a_block(right, weight):
    return misread(right, weight, "q2_k", lambda matrix: {"min_factors": matrix.min_factors[:, ::2].repeat(2, 1)})


@wrong("embedding", "matrix", kind="formats")
def spaces_a_tables_levels_evenly(right, weight):
    return misread(right, weight, "iq4_xs", lambda m: {"scheme": m.scheme._replace(table=tuple(range(1, 256, 16)))})


@wrong("embedding", "matrix", kind="formats")
def shares_a_top_bit_among_16_columns(right, weight):
    return misread(right, weight, "iq1_m", lambda m: {"codes": m.codes & 3 | m.codes[:, ::16].repeat(16, 1) & 4})


@wrong("embedding", "matrix", kind="formats")
def flushes_subnormal_fp8_codes(right, weight):
    return misread(right, weight, "fp8", lambda matrix: {"codes": np.where(matrix.codes & 0x78, matrix.codes, 0)})


@wrong("embedding", "matrix", kind="formats")
def flushes_subnormal_factors(right, weight):
    return misread(right, weight, "nvfp4", lambda m: {"factors": f32(m.factors) * (f32(m.factors) >= 2**-7)})


@wrong("embedding", "matrix", kind="formats")
def takes_8_bit_zeros_as_signed(right, weight):
    return misread(right, weight, "compressed-int8", lambda m: {} if m.zeros is None else {"zeros": m.zeros.view("i1")})


@wrong("linear", "operands", base=Tiled, kind="saturation")
def saturates_pairs_of_a_tables_levels(right, x, weight, activations):
    """Two products of an unsigned level and an int8 fit 16 bits only up to a level of 129."""
    x, matrix = right(x, weight, activations)
    if activations == "int8":
        lower = lambda m: {"scheme": m.scheme._replace(table=tuple(np.minimum(m.scheme.table, 129)))}  # noqa: E731
        matrix = misread(lambda _: matrix, weight, "iq4_xs", lower)
    return x, matrix


# Experts


@wrong("route", "best_first", says="before it")
def gives_ties_to_the_highest_id(right, keys):
    return keys.shape[-1] - 1 - right(keys[..., ::-1])


@wrong("route", "group_scores", says="outside the best")
def ranks_a_group_by_its_best(right, runs):
    return runs.max(-1)


@wrong("route", "chosen_scores", says="weight 0")
def weighs_with_the_bias(right, scores, keys, ids):
    return right(keys, keys, ids)


@wrong("expert_linear", "has_expert")
def takes_minus_one_for_the_last_expert(right, ids, expert, experts):
    return right(ids % experts, expert, experts)


@wrong("expert_linear", "rows_of_slots")
def deals_tokens_out_in_turn(right, rows, ids):
    return np.resize(rows, (ids.size, rows.shape[1]))


@wrong("weighted_sum", "term")
def rounds_each_term(right, x, weight):
    return through(right(x, weight), x.dtype)
