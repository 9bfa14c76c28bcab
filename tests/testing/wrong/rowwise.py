"""Faults of norms, element-wise ops and softmax."""

import numpy as np
from testing.faults import through, wrong
from testing.right.steps import F, f32
from testing.right_kernels import Plain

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


@wrong("layer_norm", "standardize", kind="large-mean")
def subtracts_the_squared_mean(right, x, eps):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / np.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + F(eps))


@wrong("layer_norm", "standardize")
def takes_the_sample_variance(right, x, eps):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(
        x.var(-1, keepdims=True) * F(x.shape[-1] / max(1, x.shape[-1] - 1)) + F(eps)
    )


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


@wrong("sigmoid sigmoid_mul", "logistic")
def overflows_for_large_arguments(right, x):
    return np.exp(x) / (1 + np.exp(x))


@wrong("softplus", kind="range")
def adds_one_before_the_log(right, x, *, out=None):
    return np.where(f32(x) > 20, f32(x), np.log(1 + np.exp(f32(x)))).astype(x.dtype)


@wrong("relu", kind="non-finite")
def drops_nan(right, x, **options):
    return right(np.fmax(f32(x), 0).astype(x.dtype), **options)
