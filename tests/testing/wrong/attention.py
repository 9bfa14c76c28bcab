"""Faults of RoPE, attention and its caches."""

import numpy as np
from ml_dtypes import bfloat16
from testing.faults import through, wrong
from testing.right.steps import F, f32
from testing.right_kernels import Plain, Tiled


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
