"""Faults that belong to one op or family."""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16
from testing.faults import through, wrong
from testing.right_kernels import F, Plain, Tiled, f32, is_quantized

from wootz.core.weight import unpacked

# Norms


@wrong("rms_norm add_rms_norm", "normalize", says="eps added outside the root")
def puts_eps_outside_the_root(right, x, eps):
    return x / (np.sqrt((x * x).mean(-1, keepdims=True)) + F(eps))


@wrong("rms_norm", "normalize")
def ignores_eps(right, x, eps):
    return right(x, 1e-6)


@wrong("rms_norm", "normalize")
def divides_by_the_padded_width(right, x, eps):
    return right(np.concatenate([x, x[..., :1] * np.zeros(-x.shape[-1] % 4, F)], -1), eps)[..., : x.shape[-1]]


@wrong("rms_norm add_rms_norm", "weigh", says="without round_normed")
def ignores_round_normed(right, y, weight, offset, round_normed):
    return right(y, weight, offset, None)


@wrong("rms_norm", says="before the weight")
def always_rounds_before_the_weight(right, x, weight=None, *, round_normed=None, **options):
    return right(x, weight, round_normed=round_normed or x.dtype, **options)


@wrong("rms_norm", "weigh", says="weight_offset=0")
def ignores_weight_offset(right, y, weight, offset, round_normed):
    return right(y, weight, 0, round_normed)


@wrong("add_rms_norm", "stream", says="sum_out[")
def leaves_the_residual_stale(right, x, residual):
    return right(x, residual)[0], residual.copy()


@wrong("add_rms_norm", "stream", says="before it is rounded")
def normalizes_the_unrounded_sum(right, x, residual):
    return f32(x) + f32(residual), right(x, residual)[1]


@wrong("add_rms_norm")
def adds_twice_in_place(right, x, residual, *args, sum_out=None, **options):
    if sum_out is residual:
        residual += x.astype(residual.dtype)
    return right(x, residual, *args, sum_out=sum_out, **options)


# Activations


@wrong("gelu gelu_mul", "phi", says="the erf form")
def takes_erf_for_tanh(right, x, approximate):
    return right(x, "none")


@wrong("gelu", "phi", says="the tanh form")
def takes_tanh_for_erf(right, x, approximate):
    return right(x, "tanh")


@wrong("gelu", "phi")
def overflows_in_tanh(right, x, approximate):
    e = np.exp(F(1.5957691216) * (x + F(0.044715) * x * x * x))
    return (1 + (e - 1) / (e + 1)) / 2 if approximate == "tanh" else right(x, approximate)


@wrong("silu_mul gelu_mul", "gate", says="before the product")
def rounds_the_activation(right, activated, up):
    return right(through(activated, up.dtype), up)


@wrong("silu_mul", "clamp")
def clamps_the_gate_from_below_too(right, gate, up, limit):
    return right(np.maximum(gate, -F(limit)), up, limit)


@wrong("softcap", "cap")
def clips_instead(right, x, cap):
    return np.clip(x, -cap, cap)


@wrong("add mul")
def rounds_a_scalar_to_the_arrays_type(right, a, b, *, out=None):
    return right(a, np.asarray(b).astype(a.dtype) if np.ndim(b) == 0 else b, out=out)


@wrong("softmax log_softmax", "peak")
def subtracts_no_maximum(right, x):
    return F(0)


@wrong("softmax attention", "peak")
def starts_its_maximum_at_zero(right, x):
    return np.maximum(right(x), 0)


@wrong("log_softmax", "log_probabilities")
def takes_the_log_of_softmax(right, x):
    return np.log(Plain().probabilities(x))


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


# RoPE and attention


@wrong("rope", says="interleaved pairs")
def always_interleaves(right, *arrays, interleaved, out=None):
    return right(*arrays, interleaved=True, out=out)


@wrong("rope", "angles")
def uses_the_first_tokens_position(right, table, positions):
    return right(table, np.full_like(positions, positions.flat[0]) if positions.size else positions)


@wrong("rope")
def rounds_its_tables(right, x, cos, sin, positions, **options):
    return right(x, cos.astype(x.dtype), sin.astype(x.dtype), positions, **options)


@wrong("attention paged_attention", "kv_head", says="h % Hkv")
def groups_heads_by_remainder(right, head, heads, kv_heads):
    return head % kv_heads


@wrong("attention", "visible", says="does not count the query's own")
def widens_the_window_by_one(right, queries, keys, causal, window):
    return right(queries, keys, causal, window and window + 1)


@wrong("attention paged_attention", "visible")
def narrows_the_window_by_one(right, queries, keys, causal, window):
    return right(queries, keys, causal, window and window - 1)


@wrong("attention", "visible", says="top left")
def aligns_causal_to_the_top_left(right, queries, keys, causal, window):
    return np.tri(queries, keys, dtype=bool) if causal and not window else right(queries, keys, causal, window)


@wrong("attention", "rescale", base=Tiled)
def forgets_to_rescale(right, old_peak, peak):
    return F(1)


@wrong("attention", "mix")
def rounds_probabilities_of_float32(right, scores, v, dtype):
    return through(Plain().probabilities(scores), bfloat16 if dtype == F else dtype) @ v


@wrong("attention", "mix", only_large=True, kind="integers")
def merges_long_contexts_in_half(right, scores, v, dtype):
    if dtype != bfloat16 or len(v) < 4096:
        return right(scores, v, dtype)
    p, y = Plain().probabilities(scores), F(0)
    for start in range(0, len(v), 32):
        y = through(y + p[:, start : start + 32] @ v[start : start + 32], dtype)
    return y


@wrong("attention")
def multiplies_unwritten_values_by_zero(right, q, k, v, **options):
    return right(q, k, v + 0 * f32(v).sum(1, keepdims=True), **options)


@wrong("attention", "attend")
def gives_nan_without_a_visible_key(right, q, k, v, mask, *options):
    y, lse = right(q, k, v, mask, *options)
    return np.where(mask.any(-1).T[..., None] | (len(k) == 0), y, np.nan), lse


@wrong("attention paged_attention", "attend")
def ignores_softcap(right, q, k, v, mask, sinks, causal, scale, window, softcap):
    return right(q, k, v, mask, sinks, causal, scale, window, None)


@wrong("paged_attention", "gather")
def takes_pages_as_consecutive(right, cache, pages, start, stop):
    return right(cache, (pages[0] + np.arange(len(pages), dtype=np.int64)) % len(cache), start, stop)


@wrong("paged_attention", "gather", says="IndexError")
def reads_unseen_pages(right, cache, pages, start, stop):
    cache[pages]
    return right(cache, pages, start, stop)


@wrong("write_kv")
def writes_slot_minus_one(right, k, v, k_cache, v_cache, slots, **scales):
    right(k, v, k_cache, v_cache, slots % (k_cache.shape[0] * k_cache.shape[1]), **scales)


@wrong("write_kv")
def drops_the_tail_of_a_head(right, k, v, k_cache, v_cache, slots):
    right(*(array[..., : k.shape[-1] // 8 * 8] for array in (k, v, k_cache, v_cache)), slots)


@wrong("attention paged_attention", "attend", says="sinks that are scaled", kind="sinks")
def scales_the_sinks(right, q, k, v, mask, sinks, causal, scale, *options):
    return right(q, k, v, mask, f32(sinks) * F(scale or q.shape[-1] ** -0.5), causal, scale, *options)


@wrong("attention paged_attention", "attend", says="lse[", kind="sinks")
def leaves_the_sink_out_of_the_lse(right, q, k, v, mask, sinks, *options):
    return right(q, k, v, mask, sinks, *options)[0], right(q, k, v, mask, None, *options)[1]


@wrong("attention paged_attention", "log_denominator", says="lse[", kind="lse")
def rounds_the_lse_to_half(right, scores):
    return through(right(scores), np.float16)


@wrong("attention paged_attention", "unattended", says="lse[", kind="lse")
def gives_an_empty_softmax_a_finite_lse(right, q, v):
    y, lse = right(q, v)
    return y, np.maximum(lse, np.finfo(F).min)


@wrong("attention paged_attention", "attend", kind="value-width")
def scales_by_the_width_of_the_values(right, q, k, v, mask, sinks, causal, scale, *options):
    return right(q, k, v, mask, sinks, causal, scale or v.shape[-1] ** -0.5, *options)


@wrong("attention paged_attention", "attend", kind="latent")
def scores_only_the_channels_of_the_values(right, q, k, v, mask, sinks, causal, scale, *options):
    return right(q[..., : v.shape[-1]], v, v, mask, sinks, causal, scale or q.shape[-1] ** -0.5, *options)


@wrong("paged_attention", "dequantize", kind="int8")
def interleaves_the_scales(right, codes, scales):
    return f32(codes) * np.tile(scales, codes.shape[-1] // scales.shape[-1])


@wrong("paged_attention", "dequantize", kind="int8")
def dequantizes_to_half(right, codes, scales):
    return through(right(codes, scales), np.float16)


@wrong("write_kv", "cache_codes", says="_cache[", kind="int8")
def truncates_the_quotients(right, runs, scales):
    return np.trunc(np.nan_to_num(runs / scales[..., None], posinf=0, neginf=0))


@wrong("write_kv", "cache_scales", says="_scales[", kind="int8")
def rounds_the_scales_to_half(right, runs):
    return through(right(runs), np.float16)


@wrong("write_kv", "cache_scales", says="_scales[", kind="int8")
def loses_a_nan(right, runs):
    return right(np.where(np.isnan(runs), 0, runs))


@wrong("merge_attention", "merge_terms")
def multiplies_an_empty_side_by_zero(right, outs, weights, is_empty):
    return outs * weights


@wrong("merge_attention", "peak", kind="large-scores")
def takes_no_maximum(right, logs):
    return np.zeros_like(right(logs))


@wrong("merge_attention", says="base 2", kind="widths")
def takes_logarithms_to_base_2(right, out_a, lse_a, out_b, lse_b, *, out=None, lse=None):
    y, log = right(out_a, lse_a * F(np.log(2)), out_b, lse_b * F(np.log(2)), out=out, lse=lse)
    return y, np.divide(log, F(np.log(2)), out=log)


# Sampling


@wrong("argmax", says="highest id")
def breaks_ties_upward(right, logits):
    return np.asarray(logits.shape[-1] - 1 - right(logits[..., ::-1]))


@wrong("argmax", "ranked", says="NaN ranking above")
def lets_nan_win(right, logits):
    return f32(logits)


@wrong("sample", "keep", says="outside the support")
def keeps_ties_beyond_top_k(right, z, temperature, top_k, *rest):
    return right(z, temperature, top_k and np.count_nonzero(z >= z[min(top_k, len(z)) - 1]), *rest)


@wrong("sample", "keep")
def drops_the_id_that_reaches_top_p(right, z, temperature, top_k, top_p, min_p):
    w = right(z, temperature, top_k, top_p, min_p)
    return w[:-1] if 0.5 < top_p < 1 and len(w) > 1 else w


@wrong("sample", "keep")
def applies_temperature_after_top_p(right, z, temperature, top_k, top_p, min_p):
    return right(z, temperature, len(right(z, 1, top_k, top_p, min_p)), 1, 0)


@wrong("sample", "keep", says="against a probability")
def runs_too_hot(right, z, temperature, *rest):
    return right(z, temperature, *rest) ** F(0.75)


@wrong("sample", "penalize")
def penalizes_each_occurrence(right, z, ids, penalty):
    for one in ids:
        right(z, np.array([one]), penalty)


@wrong("sample", "penalize")
def divides_negative_logits(right, z, ids, penalty):
    z[ids[ids >= 0]] /= F(penalty)


@wrong("sample", "penalize")
def takes_padding_for_the_last_id(right, z, ids, penalty):
    right(z, ids % len(z), penalty)


@wrong("sample", says="against a probability", kind="steps")
def ignores_the_step(right, logits, *, step, **options):
    return right(logits, step=0, **options)
