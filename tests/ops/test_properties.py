"""The cpu backend on drawn shapes, axes, strides and types, within the checker's bounds."""

import ml_dtypes
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import wootz as wz
from wootz.testing import assert_matches

FLOATS = st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16])


def sizes(low, high):
    return st.integers(low, high)


def generator(draw):
    return np.random.default_rng(draw(sizes(0, 2**16)))


@st.composite
def arrays(draw, shape, dtype=FLOATS):
    """Random values, with axes permuted, stepped and reversed in memory, at any address."""
    dtype = np.dtype(draw(dtype))
    order, steps = list(range(len(shape))), [1] * len(shape)
    if draw(st.booleans()):
        order, steps = draw(st.permutations(order)), [draw(st.sampled_from([1, 1, 2, -1])) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) for axis in order]
    offset = draw(st.sampled_from([0, 1, dtype.itemsize]))
    memory = np.ndarray(stored, dtype, np.zeros(int(np.prod(stored)) * dtype.itemsize + offset, np.uint8), offset)
    view = memory.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = 2 * generator(draw).standard_normal(shape)
    return view


@st.composite
def shapes_and_axes(draw):
    shape = list(draw(array_shapes(min_dims=1, max_dims=5, min_side=0, max_side=3)))
    axis = draw(sizes(-len(shape), len(shape) - 1))
    shape[axis] = draw(sizes(1, 1024))
    return tuple(shape), axis


def check(op, *arguments, out=None, **options):
    result = getattr(wz, op)(*arguments, **options, out=out, backend="cpu")
    assert out is None or out is (result[0] if op == "add_rms_norm" else result)
    takes_dtype = op in ("rms_norm", "add_rms_norm", "linear", "copy")
    typed = {"out_dtype": out.dtype} if out is not None and takes_dtype else {}
    assert_matches(op, result, *arguments, **options, **typed)


def output_like(draw, x):
    return draw(st.none() | arrays(x.shape, st.just(x.dtype)))


@given(st.data(), shapes_and_axes(), st.booleans())
def test_norms(data, shape_and_axis, adds):
    shape, axis = shape_and_axis
    inputs = [data.draw(arrays(shape)) for _ in range(1 + adds)]
    weight, options = data.draw(st.none() | arrays((shape[axis],))), {}
    if weight is not None:
        options = {"round_normed": data.draw(st.none() | FLOATS), "weight_offset": data.draw(st.sampled_from([0, 1]))}
    out = data.draw(st.none() | arrays(shape))
    check("add_rms_norm" if adds else "rms_norm", *inputs, weight, axis=axis, out=out, **options)


@given(st.data(), shapes_and_axes(), st.sampled_from(["softmax", "log_softmax"]))
def test_softmax(data, shape_and_axis, op):
    x = data.draw(arrays(shape_and_axis[0]))
    check(op, x, axis=shape_and_axis[1], out=output_like(data.draw, x))


@given(st.data(), shapes_and_axes(), st.sampled_from(["silu", "gelu", "copy", "silu_mul", "gelu_mul", "add", "mul"]))
def test_elementwise(data, shape_and_axis, op):
    shape = other = shape_and_axis[0]
    if op in ("add", "mul"):
        other = tuple(data.draw(st.sampled_from([1, size])) for size in shape[data.draw(sizes(0, len(shape))) :])
    x, second = data.draw(arrays(shape)), [] if op in ("silu", "gelu", "copy") else [data.draw(arrays(other))]
    check(op, x, *second, out=output_like(data.draw, x))


@given(st.data(), array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=15), sizes(1, 150), sizes(1, 600))
def test_linear(data, batch, n, k):
    x, weight, bias = (data.draw(s) for s in (arrays((*batch, k)), arrays((n, k)), st.none() | arrays((n,))))
    form = data.draw(st.sampled_from(["array", "packed", "q8_0", "q4_0", "int4"]))
    if form != "array":
        weight = wz.pack(weight) if form == "packed" else wz.quantize(weight, form)
    mode, out = data.draw(st.sampled_from(["exact", "int8"])), data.draw(st.none() | arrays((*batch, n)))
    check("linear", x, weight, bias, activations=mode, out=out)
    check("embedding", weight, generator(data.draw).integers(0, n, batch))


@given(st.data(), array_shapes(min_dims=1, max_dims=3, max_side=4), sizes(0, 70), sizes(0, 5), st.booleans())
def test_rope(data, leading, pairs, passed, interleaved):
    x = data.draw(arrays((*leading, 2 * pairs + passed)))
    cos, sin = (data.draw(arrays((9, pairs))) for _ in range(2))
    positions = generator(data.draw).integers(0, 9, leading[:-1], data.draw(st.sampled_from([np.int32, np.int64])))
    check("rope", x, cos, sin, positions, interleaved=interleaved, out=output_like(data.draw, x))


@given(st.data(), sizes(1, 2), sizes(1, 6) | sizes(1, 40), sizes(0, 200), sizes(1, 2), sizes(1, 7))
def test_attention(data, batch, queries, keys, kv_heads, group):
    dim, rng = data.draw(sizes(1, 70) | st.just(64)), generator(data.draw)
    q = data.draw(arrays((batch, queries, kv_heads * group, dim)))
    k, v = (data.draw(arrays((batch, keys, kv_heads, dim))) for _ in range(2))
    mask_shape = [data.draw(st.sampled_from([1, size])) for size in (batch, kv_heads * group, queries, keys)]
    optional = {
        "kv_lens": st.just(rng.integers(0, keys + 1, batch)),
        "mask": st.just(rng.random(mask_shape) < 0.7),
        "softcap": st.just(5.0),
        "window": sizes(1, 100),
    }
    options = data.draw(st.fixed_dictionaries({}, optional=optional))
    causal = "window" in options or data.draw(st.booleans())
    check("attention", q, k, v, causal=causal, out=output_like(data.draw, q), **options)


@given(st.data(), st.lists(st.tuples(sizes(0, 12), sizes(0, 150)), min_size=1, max_size=4), sizes(1, 70), sizes(1, 4))
def test_paged_attention(data, sequences, page_size, group):
    q_lens, kv_lens = [new for new, _ in sequences], [new + old for new, old in sequences]
    pages, dim = max(kv_lens) // page_size + 1, data.draw(st.sampled_from([5, 64]))
    table = generator(data.draw).permutation(len(sequences) * pages).reshape(-1, pages)
    caches = [data.draw(arrays((table.size, page_size, 2, dim))) for _ in range(2)]
    q = data.draw(arrays((sum(q_lens) + 1, 2 * group, dim)))
    check("paged_attention", q, *caches, table, kv_lens, q_lens, window=data.draw(st.none() | sizes(1, 100)))


@given(st.data(), array_shapes(min_dims=0, max_dims=2, max_side=3), sizes(1, 3000))
def test_sampling(data, rows, vocabulary):
    logits, rng = data.draw(arrays((*rows, vocabulary))), generator(data.draw)
    optional = {
        "temperature": st.floats(0, 2),
        "top_k": sizes(0, 100),
        "top_p": st.floats(0, 1),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.floats(0.5, 2),
        "history": st.just(rng.integers(-1, vocabulary, (*rows, 20))),
    }
    check("argmax", logits)
    check(
        "sample", logits, seed=rng.integers(0, 2**62, rows), **data.draw(st.fixed_dictionaries({}, optional=optional))
    )
