"""Faults that a kernel of any op can have."""

import itertools

import numpy as np
from ml_dtypes import bfloat16
from numpy.lib.stride_tricks import as_strided
from testing.faults import wrong
from testing.right.steps import F, f32
from testing.right_kernels import Plain

import wootz as wz

# Rounding and precision


@wrong("rms_norm silu add mul copy rope linear softmax write_kv gelu_mul", "round", says="truncation")
def truncates(right, y, dtype):
    y = f32(y)
    chopped = np.where(np.isnan(y), y, (y.view(np.uint32) & np.uint32(0xFFFF0000)).view(F))
    return right(chopped if dtype == bfloat16 else y, dtype)


@wrong("copy add", "round")
def rounds_ties_away_from_zero(right, y, dtype):
    y = f32(y)
    nudged = np.where(np.isfinite(y), (y.view(np.uint32) | np.uint32(1)).view(F), y)
    return right(nudged if dtype == bfloat16 else y, dtype)


@wrong("copy", "round")
def rounds_nan_to_infinity(right, y, dtype):
    bits = f32(y).view(np.uint32)
    by_bits = ((bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(bfloat16)
    return by_bits if dtype == bfloat16 else right(y, dtype)


@wrong("copy mul", "round")
def flushes_half_subnormals(right, y, dtype):
    return right(np.where(np.abs(f32(y)) < 2**-14, f32(y) * 0, y) if dtype == np.float16 else y, dtype)


@wrong("rms_norm add_rms_norm softmax log_softmax", "sum")
def accumulates_in_half(right, x):
    return f32(np.cumsum(x.astype(np.float16), -1)[..., -1:])


@wrong("linear")
def accumulates_half_inputs_in_half(right, x, weight, bias=None, **options):
    if x.dtype != np.float16 or bias is not None or isinstance(weight, wz.Weight) or x.shape[-1] <= 256:
        return right(x, weight, bias, **options)
    halves = [right(x[..., part], weight[:, part], activations="exact") for part in np.s_[:256, 256:]]
    return Plain().emit(f32(halves[0]) + f32(halves[1]), options.get("out_dtype") or x.dtype, options["out"])


@wrong("linear attention", "dot")
def multiplies_in_tf32(right, a, b):
    return right(*((np.array(x).view(np.uint32) & np.uint32(0xFFFFE000)).view(F) for x in (a, b)))


@wrong("silu softmax", "exp")
def takes_a_rough_exp(right, x):
    return right(x) * (1 + F(2e-5) * np.sin(np.nan_to_num(x)))


# Tails, and faults that only model sizes reach


@wrong("rms_norm add_rms_norm softmax log_softmax", "sum")
def drops_the_tail(right, x):
    return right(x[..., : x.shape[-1] // 8 * 8 or None])


@wrong("linear", "dot", only_large=True, kind="integers")
def drops_one_term_of_14336(right, a, b):
    return right(a[:, :-1], b[:, :-1]) if a.shape[1] == 14336 else right(a, b)


@wrong("rms_norm", "sum", only_large=True)
def drops_one_square_past_8192(right, x):
    return right(np.delete(x, 8192, -1) if x.shape[-1] > 8192 else x)


@wrong("softmax log_softmax", "sum", only_large=True)
def drops_one_id_of_151936(right, x):
    return right(np.delete(x, 2**17, -1) if x.shape[-1] > 2**17 else x)


@wrong("attention paged_attention", "mix", only_large=True, kind="one-hot")
def drops_a_key_between_splits(right, scores, v, dtype):
    return right(np.delete(scores, 8192, 1), np.delete(v, 8192, 0), dtype) if len(v) > 8192 else right(scores, v, dtype)


@wrong("argmax", only_large=True)
def keeps_ids_in_16_bits(right, logits):
    return np.asarray(right(logits) % 2**16)


@wrong("embedding", only_large=True)
def reads_ids_as_16_bits(right, table, ids, **options):
    return right(table, ids % 2**16, **options)


@wrong("rope", "angles", only_large=True)
def wraps_positions_at_65536(right, table, positions):
    return right(table, positions % 2**16)


@wrong("rms_norm", "emit", only_large=True, says="never written")
def stops_at_65535_rows(right, y, dtype, out):
    right(y[:65535], dtype, out[:65535])
    return out


# Memory


@wrong("rms_norm silu gelu softcap add linear attention embedding", "emit", says="wrote outside out")
def writes_past_the_end(right, y, dtype, out):
    right(y, dtype, out)
    if out.size and out.flags.c_contiguous:
        as_strided(out, (out.size + 1,), (out.itemsize,))[-1] = 0
    return out


@wrong("copy", says="wrote outside out")
def copies_one_element_too_many(right, x, *, out_dtype=None, out=None):
    if x.flags.c_contiguous and out.flags.c_contiguous and x.dtype == out.dtype and x.size:
        as_strided(out, (x.size + 1,), (x.itemsize,))[:] = as_strided(x, (x.size + 1,), (x.itemsize,))
    return right(x, out=out)


@wrong("gelu", "emit", says="wrote outside")
def writes_a_strided_output_densely(right, y, dtype, out):
    right(y, dtype, out)
    if min(out.strides) > out.itemsize:
        as_strided(out, (2,), (out.itemsize,))[1] = 0
    return out


@wrong("silu_mul log_softmax paged_attention", "emit", says="never written")
def leaves_the_last_element_unwritten(right, y, dtype, out):
    right(y[..., :-1], dtype, out[..., :-1])
    return out


@wrong("softcap")
def masks_an_overread_by_multiplying(right, x, cap, *, out=None):
    beyond = as_strided(x, (x.size + 1,), (x.itemsize,))[-1] if x.flags.c_contiguous and x.size else 0
    return right(x + beyond * 0, cap, out=out)


@wrong("silu_mul", says="input gate was changed")
def uses_its_input_as_scratch(right, gate, up, **options):
    result = right(gate, up, **options)
    gate[...] = result
    return result


@wrong("silu softmax")
def ignores_strides(right, x, **options):
    return right(as_strided(x, x.shape, np.empty_like(x, order="C").strides) if min(x.strides) > 0 else x, **options)


@wrong("rms_norm")
def keeps_offsets_in_32_bits(right, x, *args, **options):
    if x.strides[0] == 2**30 * x.itemsize and len(x) == 3:
        x = np.stack([x[0], x[1], as_strided(x, x.shape, (-x.strides[0], x.strides[1]))[2]])
    return right(x, *args, **options)


@wrong("linear", "emit", says="second run")
def scales_the_old_output_by_zero(right, y, dtype, out):
    return right(y + 0 * f32(out), dtype, out)


@wrong("silu", "swish", says="second run")
def differs_from_run_to_run(right, x, runs=itertools.count()):  # noqa: B008
    return right(x) * F(1 + next(runs) % 2 * 2**-23)


@wrong("gelu", says="raised ValueError")
def fails_on_an_empty_batch(right, x, **options):
    x.max()
    return right(x, **options)


@wrong("softmax", "peak")
def lets_nan_reach_other_rows(right, x):
    return right(x) + 0 * x.max(initial=0)
