"""The bound that is estimated for a custom op passes float32 in any order, and its cases catch the usual faults."""

import numpy as np
import pytest
from kernel.samples import Notebook, kernel_of

import wootz as wz
from wootz import kernel as wk

F = np.float32


def in_order(terms, axis=-1):
    """Sums as badly as float32 can."""
    return np.cumsum(terms, axis, F).take(-1, axis) if terms.shape[axis] else terms.sum(axis)


def in_float32(function):
    def kernel(x, *others):
        return np.asarray(function(*(array.astype(F) for array in (x, *others))), F).astype(x.dtype)

    return kernel


def softmax(x, total=lambda e: e.sum(-1)):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / total(e)[..., None]


def layer_norm(x, eps=1e-5, total=in_order):
    centered = x - total(x)[..., None] / F(x.shape[-1])
    return centered / np.sqrt(total(centered * centered)[..., None] / F(x.shape[-1]) + F(eps))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def gelu_by_exp(x, cubic=0.044715):
    return x / (1 + np.exp(F(-2 * 0.7978845608028654) * x * (1 + F(cubic) * x * x)))


def product(a, b):
    return in_order(a[..., None] * b, -2)


def decayed(x):
    state, out = np.zeros_like(x[0]), np.empty_like(x)
    for t in range(len(x)):
        state *= 0.9
        state += x[t]
        out[t] = state
    return out


def quantized(x):
    scale = np.abs(x).max(-1, keepdims=True) / 127 + 1e-20
    return np.rint(x / scale) * scale


ROWS, PRODUCT = wk.op(x="..., N", out="..., N"), wk.op(a="M, K", b="K, N", out="M, N")
SOFTMAX, GELU, MATMUL = ROWS(lambda x: softmax(x)), ROWS(gelu), PRODUCT(lambda a, b: a @ b)
NORM = ROWS(lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5))
RIGHT = {
    "softmax": (SOFTMAX, lambda x: softmax(x, in_order), {}),
    "layer_norm": (NORM, layer_norm, {}),
    "gelu": (GELU, gelu, {}),
    "gelu by exp": (GELU, gelu_by_exp, {}),
    "matmul": (MATMUL, product, {}),
    "einsum": (PRODUCT(lambda a, b: np.einsum("mk,kn->mn", a, b)), product, {"M": 3}),
    "cumsum": (ROWS(lambda x: np.cumsum(x * x, -1)), lambda x: np.cumsum(x * x, -1), {}),
    "a loop": (wk.op(x="T, N", out="T, N")(decayed), decayed, {"T": 9}),
    "rounding": (ROWS(quantized), quantized, {}),
}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(1, 6))])
@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name, seed):
    op, kernel, sizes = RIGHT[name]
    report = wz.testing.check(op, in_float32(kernel), sizes=sizes, seed=seed, dtypes=["float32"], small=not seed)
    assert report.passed, report
    assert report.counts["passed"] > 20


def truncating(x):
    y = softmax(x.astype(F))
    return (y.view(np.uint32) & 0xFFFF0000).view(F).astype(x.dtype) if x.dtype.name == "bfloat16" else y.astype(x.dtype)


def writing_past_the_row(x, *, out):
    out[...] = gelu(x.astype(float))
    np.lib.stride_tricks.as_strided(out, (*out.shape[:-1], out.shape[-1] + 1))[..., -1] = 0


def ignoring_strides(x):
    return gelu(np.lib.stride_tricks.as_strided(x, strides=(*x.strides[:-1], x.itemsize)).astype(float)).astype(x.dtype)


def without_the_last_of_many(terms):
    return in_order(terms[..., :1024])


WRONG = {
    "a term in a thousand": (NORM, in_float32(lambda x: layer_norm(x, total=without_the_last_of_many)), "widths-N"),
    "a term of a long product": (MATMUL, in_float32(lambda a, b: a[:, :4098] @ b[:4098]), "long"),
    "eps": (NORM, in_float32(lambda x: layer_norm(x, 1e-6)), "magnitudes"),
    "a constant's fourth digit": (GELU, in_float32(lambda x: gelu_by_exp(x, 0.0447)), "ranks"),
    "no maximum": (SOFTMAX, in_float32(lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)), "outliers"),
    "half precision": (MATMUL, in_float32(lambda a, b: a.astype("f2").astype(F) @ b), "cubes"),
    "truncation": (SOFTMAX, truncating, "ranks"),
    "a lost NaN": (GELU, in_float32(lambda x: np.nan_to_num(gelu(x))), "nan"),
    "a stray write": (GELU, writing_past_the_row, "out"),
    "strides": (GELU, ignoring_strides, "strides"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_caught(name):
    op, kernel, kind = WRONG[name]
    [failure] = wz.testing.check(op, kernel, case=kind, fail_fast=True).failures
    assert not failure.reason.startswith("raised"), failure


def test_a_kernel_without_its_tail_is_shrunk():
    cell = kernel_of("out[r].store(i, x[r].load(i))").replace("x.width,", "max(x.width - 1, 1),")
    [failure] = wz.testing.check(Notebook(cell)["mine"], dtypes=["float32"], case="widths-N", fail_fast=True).failures
    assert "never written" in failure.reason
    assert failure.shrunk.startswith(f"x=float32[1, 1, {wk.STEP + 1}]")
    assert f"case={failure.case!r}, seed=0" in failure.command


def test_a_stated_bound_replaces_the_estimate():
    def passes(share):
        kernel = in_float32(lambda x: gelu_by_exp(x, 0.0447))
        return wz.testing.check(GELU, kernel, case="ranks", bound=lambda x: share * np.abs(x)).passed

    assert (passes(1e-4), passes(1e-7)) == (True, False)


def test_a_stated_bound_of_nan_is_refused_unless_an_input_has_one():
    with pytest.raises(ValueError, match="bound needs to give a number wherever out is finite"):
        wz.testing.check(GELU, in_float32(np.abs), case="ranks", bound=lambda x: np.where(x < 0, np.nan, 1e-4 * x))
    assert wz.testing.check(GELU, in_float32(gelu_by_exp), case="nan", bound=lambda x: 1e-4 * np.abs(x)).passed


def test_options_sizes_and_values_shape_the_cases():
    seen = set()

    def kernel(x, *, base):
        seen.add((x.shape[-1], base, bool((x < 0).any())))
        return (np.log(x.astype(F)) / np.log(F(base))).astype(x.dtype)

    op = ROWS(lambda x, *, base: np.log(x) / np.log(base))
    assert wz.testing.check(op, kernel, options={"base": 3}, sizes={"N": 6}, values={"x": np.abs}, small=True).passed
    assert seen == {(6, 3, False)}


def test_one_call():
    x = np.linspace(-4, 4, 50, dtype=F)
    wz.testing.assert_matches(GELU, gelu_by_exp(x), x)
    with pytest.raises(AssertionError, match=r"gelu: out\[\d+\] is"):
        wz.testing.assert_matches(GELU, gelu_by_exp(x, 0.0447), x)


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ROWS(lambda x, *, k: x), {}, "options needs a value for k"),
        (GELU, {"options": {"k": 1}}, "options needs keys among none, got 'k'"),
        (GELU, {"sizes": {"K": 1}}, "sizes needs keys among N, got 'K'"),
        (GELU, {"bound": 1e-3}, "bound needs to be a function"),
        (GELU, {"bound": lambda x: None}, "bound needs to return an error for each of"),
        (ROWS(lambda x: x.sum()), {}, "the definition needs to return shape"),
        ("relu", {"sizes": {}}, "are for a custom op"),
    ],
)
def test_a_wrong_request(op, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wz.testing.check(op, lambda x: x, **arguments)


def test_an_op_without_a_kernel_is_not_checked():
    report = wz.testing.check(GELU, case="ranks")
    assert not report.passed
    assert "has no kernel" in str(report)
