"""Checks `attention`, and holds what the checker of `paged_attention` shares with it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, bfloat16, boolean, float16, float32, int32
from wootz.core.spec import Shape, dense_strides
from wootz.ops.attention import ATTENTION
from wootz.ops.formulas import wide
from wootz.testing import layouts
from wootz.testing.attention_bound import Attended, bound_over
from wootz.testing.bounds import Bound
from wootz.testing.cases.case import MIXES, Case, Input, blank, extreme_scales, given, indices, normal, sweep
from wootz.testing.checker import Alternatives, Checker
from wootz.testing.problem import Problem

Heads = tuple[int, int, int]  # query heads, KV heads, D
DIMS = (1, 3, 4, 7, 8, 15, 16, 17, 31, 32, 33, 46, 64, 80, 96, 128, 256)
GROUPS = ((1, 1), (3, 3), (6, 2), (5, 1), (8, 2), (7, 1), (34, 2))
OPTIONS: tuple[dict[str, Any], ...] = (
    {"scale": 0.37},
    {"scale": -0.1},
    {"softcap": 1.5},
    {"softcap": 50.0, "scale": 2.0},
    *({"window": size} for size in (1, 2, 63, 64, 65, 1000)),
)
WIDTH_PAIRS = ((16, 7), (7, 16), (64, 128), (192, 128), (80, 64))  # of the keys and the values
_WITH_LENGTHS: tuple[dict[str, Any], ...] = (
    {},
    {"causal": True},
    {"causal": True, "window": 20, "softcap": 3.0},
)
# (Tq, Tk), around blocks of keys and the switch from decoding to prefill.
_LENGTHS = [
    *((1, keys) for keys in (1, 2, 15, 63, 64, 65, 129, 700, 192, 193)),
    *(
        (2, 128),
        (3, 66),
        (4, 4),
        (4, 130),
        (5, 5),
        (5, 127),
        (7, 3),
        (13, 200),
        (33, 33),
        (65, 65),
        (130, 131),
    ),
]


def _call(batch: int, queries: int, keys: int, heads: Heads, dtype: DType) -> dict[str, Any]:
    kv = normal((batch, keys, *heads[1:]), dtype)
    return {"q": normal((batch, queries, heads[0], heads[2]), dtype, 1.5), "k": kv, "v": kv}


def _uniform(queries: int, values: Any) -> dict[str, Any]:
    """One head of one channel with q = k = 0, so that a result is the mean of the visible values."""
    v = given(np.reshape(values, (1, -1, 1, 1)))
    return {"q": given(0, float32, (1, queries, 1, 1)), "k": given(0, float32, v.shape), "v": v}


def _means(*values: float) -> dict[str, Any]:
    return {"out": np.reshape(values, (1, -1, 1, 1))}


def _cases() -> Iterator[Case]:
    mask = given([[True, True], [False, False]], boolean)
    yield Case("no-visible-key", **_uniform(2, [1, 3]), mask=mask, expect=_means(2, 0))
    yield Case("causal-cache", **_uniform(2, range(5)), causal=True, expect=_means(1.5, 2))
    yield Case("window", **_uniform(6, range(6)), causal=True, window=3, expect=_means(0, 0.5, 1, 2, 3, 4))
    unwritten = _uniform(1, [0, 1, 2] + [np.nan] * 5)
    unwritten["k"] = unwritten["k"].having(np.s_[:, 3:], np.nan)
    yield Case("unwritten-cache", **unwritten, kv_lens=indices([3]), expect=_means(1))
    yield Case("refusal", **_call(1, 2, 2, (3, 2, 4), float32), raises=ValueError)
    yield from _shapes()
    yield from _options()
    yield from _memory()
    yield from _values()
    yield from _model_sizes()
    yield from _many_rows()
    yield from _sinks_and_lse()
    yield from _value_widths()


def _shapes() -> Iterator[Case]:
    for (queries, keys), dtype, small in sweep(_LENGTHS):
        call = _call(2 if queries < 20 else 1, queries, keys, (2, 1, 16), dtype)
        yield Case("lengths", small=small, **call)
        yield Case("lengths", small=small, **call, causal=True)
    for queries in (1, 6):
        for dim, dtype, small in sweep(DIMS):
            yield Case("widths", small=small, **_call(1, queries, 21, (2, 2, dim), dtype))
        for heads, dtype, small in sweep(GROUPS):
            yield Case("head-groups", small=small, **_call(1, queries, 21, (*heads, 16), dtype))
    for dtype in STORAGE:
        yield Case("empty", **_call(0, 2, 3, (2, 1, 8), dtype))
        yield Case("empty", **_call(2, 0, 3, (2, 1, 8), dtype))
        yield Case("no-visible-key", **_call(2, 2, 0, (2, 1, 8), dtype), expect={"out": 0})
    yield Case("split-context", **_call(1, 1, 4200, (2, 1, 16), float32))
    yield Case("split-context", **_call(2, 3, 2100, (2, 1, 16), bfloat16), causal=True, window=1500)


def _options() -> Iterator[Case]:
    for queries in (2, 9):
        for options, dtype, small in sweep(OPTIONS):
            causal = {"causal": True} if "window" in options else {}
            yield Case("options", small=small, **_call(1, queries, 140, (2, 1, 16), dtype), **causal, **options)
        for options, dtype, small in sweep(_WITH_LENGTHS):
            call, lengths = _call(4, queries, 140, (2, 1, 16), dtype), np.array([140, 0, 65, 1])
            unwritten = np.arange(140) >= lengths[:, None]
            call |= {name: call[name].having(unwritten, np.nan) for name in ("k", "v")}
            yield Case("kv-lens", small=small, **call, kv_lens=indices(lengths, int32), **options)
        for shape, dtype, small in sweep([(70,), (queries, 70), (2, 1, 1, 70), (2, 4, queries, 70), (4, queries, 1)]):
            call = _call(2, queries, 70, (4, 2, 16), dtype)
            yield Case("mask", small=small, **call, mask=_mask(shape))
            both = {"causal": True, "kv_lens": indices([70, 33])}
            yield Case("mask", small=small, **call, mask=_mask(shape).laid(layouts.TRANSPOSED), **both)
        left_padded = given(np.arange(200) >= 130, boolean)  # whole blocks without a visible key come first
        yield Case("mask", **_call(1, queries, 200, (2, 1, 16), float32), mask=left_padded)
    for dtype in STORAGE:
        yield Case("options", **_call(1, 80, 80, (1, 1, 16), dtype), causal=True, window=17)


def _mask(shape: Shape) -> Input:
    return Input(shape, boolean, lambda rng: rng.random(shape) < 0.6)


def _memory() -> Iterator[Case]:
    for queries in (1, 6):
        for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.HEADS_FIRST)):
            call = _call(2, queries, 21, (4, 2, 19), dtype)
            yield Case("strides", small=small, **{name: value.laid(layout) for name, value in call.items()})
            if layout.writable:
                yield Case("out", small=small, **call, out=blank(call["q"].shape, dtype, layout))
        for dtype, other in MIXES:
            call = _call(1, queries, 70, (4, 2, 19), other)
            yield Case("types", **call | {"q": call["q"].typed(dtype)})
            yield Case(
                "types",
                small=False,
                **call | {"v": call["v"].typed(dtype)},
                out=blank(call["q"].shape, dtype),
            )
        call = _call(3, queries, 5, (2, 1, 16), float32)
        yield Case("offsets", **{name: value.laid(layouts.FAR) for name, value in call.items()})


def _values() -> Iterator[Case]:
    for queries, dtype, small in sweep((1, 6, 3)):
        call = _call(2, queries, 140, (2, 2, 16), dtype)
        q, k, v = call["q"], call["k"], call["v"]
        for scale in extreme_scales(dtype):
            yield Case("magnitudes", small=small, **call | {"v": normal(v.shape, dtype, scale)})
        yield Case("large-scores", small=small, **call | {"q": normal(q.shape, dtype, 60)})
        for mean in (-8, 8):  # every score near -256 or 256
            shifted = {"q": normal(q.shape, dtype, 0.1, 8), "k": normal(k.shape, dtype, 0.3, mean)}
            yield Case("large-scores", small=small, **call | shifted)
        rising = given(np.linspace(-3, 3, 140)[:, None, None], dtype, k.shape)
        yield Case("rising-scores", small=small, **call | {"q": given(1, dtype, q.shape), "k": rising})
        yield Case("non-finite", small=small, **call | {"q": q.having(np.s_[0, 0, 1, 3], np.nan)})
        for name in ("k", "v"):
            yield Case("non-finite", small=small, **call | {name: call[name].having(np.s_[1, 70, 0], np.nan)})


def _many_rows() -> Iterator[Case]:
    """Kernels put queries in the lanes only when they fill them, so these repeat the options with many."""
    for options, dtype, small in sweep(OPTIONS):
        causal = {"causal": True} if "window" in options else {}
        yield Case("many-rows", small=small, **_call(1, 7, 210, (5, 1, 16), dtype), **causal, **options)
    for dim, dtype, small in sweep(DIMS):
        yield Case("many-rows", small=small, **_call(1, 7, 21, (4, 1, dim), dtype))
    for shape, dtype, small in sweep([(210,), (2, 4, 7, 210), (4, 7, 1)]):
        call = _call(2, 7, 210, (4, 1, 16), dtype)
        yield Case("many-rows", small=small, **call, mask=_mask(shape), causal=True, kv_lens=indices([210, 3]))
    for layout, dtype, small in sweep(layouts.FOR_OUTPUTS):
        call = _call(2, 7, 21, (4, 1, 19), dtype)
        call["out"] = blank(call["q"].shape, dtype)
        yield Case("many-rows", small=small, **{name: value.laid(layout) for name, value in call.items()})
    yield Case("many-rows", **_call(1, 17, 450, (2, 1, 16), float32), causal=True, window=300)


def _sinks_and_lse() -> Iterator[Case]:
    yield Case("sinks", **_uniform(2, [3, 6]), causal=True, sinks=given([0]), expect=_means(1.5, 3))
    literal = {"lse": np.reshape([0, np.log(2)], (1, 2, 1))}
    yield Case("lse", **_uniform(2, [3, 6]), causal=True, return_lse=True, expect=literal)
    yield Case("refusal", **_call(1, 2, 2, (4, 2, 4), float32), sinks=normal((2,), float32), raises=ValueError)
    for queries in (1, 15):
        for options, dtype, small in sweep((*_WITH_LENGTHS, {"scale": 3.0})):
            call = _call(3, queries, 210, (4, 2, 16), dtype) | options | {"kv_lens": indices([210, 0, 5])}
            sinks = normal((4,), dtype, 3, 4)
            yield Case("lse", small=small, **call, return_lse=True)
            yield Case("sinks", small=small, **call, sinks=sinks.laid(layouts.REVERSED))
            yield Case("sinks", small=small, **call, sinks=given([-np.inf, np.nan, 200, -200]), return_lse=True)
        call = _call(2, queries, 21, (4, 2, 16), bfloat16) | {"return_lse": True}
        yield Case("lse", **call, lse=blank((2, queries, 4), float32, layouts.TRANSPOSED).fixed())
        yield Case("lse", **call, mask=_mask((4, queries, 1)))
        yield Case("lse", **call | {"q": normal((2, queries, 4, 16), bfloat16, 600)})


def _value_widths() -> Iterator[Case]:
    for queries in (1, 15):
        for (dim, value_dim), dtype, small in sweep(WIDTH_PAIRS):
            call = _call(1, queries, 110, (2, 1, dim), dtype)
            yield Case("value-width", small=small, **call | {"v": normal((1, 110, 1, value_dim), dtype)}, causal=True)
    for heads, dtype, small in sweep((16, 40)):
        k, v = latent(normal((1, 210, 1, 576), dtype), 512)
        yield Case("latent", small=small, q=normal((1, 1, heads, 576), dtype), k=k, v=v)


def latent(keys: Input, width: int) -> tuple[Input, Input]:
    """Returns keys, and values that are a view of their first channels. Both draw the same numbers."""
    layout = layouts.Layout("latent", lambda shape: dense_strides((*shape[:-1], keys.shape[-1]), 1), buffer="latent")
    k = Input(keys.shape, keys.dtype, lambda _: keys.values(np.random.default_rng(0)), layout)
    return k, Input((*k.shape[:-1], width), k.dtype, lambda rng: k.values(rng)[..., :width], layout)


def needles(keys: int, heads: int, dim: int, dtype: DType) -> Input:
    """Values with a single 1 in each channel, so that each output is the weight of one key."""

    def values(rng: Generator) -> HostArray:
        ends = [keys - 1, 0, keys - 2, *(2**power + step for power in range(4, 15) for step in (-1, 0))]
        chosen = rng.integers(0, keys, heads * dim)
        chosen[: len(ends)] = np.minimum(ends, keys - 1)[: len(chosen)]
        return np.arange(keys)[:, None, None] == chosen.reshape(heads, dim)

    return Input((keys, heads, dim), dtype, values)


def _model_sizes() -> Iterator[Case]:
    for queries, keys, heads, dtype in (
        (512, 512, (3, 1, 64), float32),
        (128, 128, (15, 5, 64), bfloat16),
        (32, 160, (32, 8, 128), float16),
        (24, 2048, (4, 1, 128), float32),
        (1, 2048, (15, 5, 64), float32),
        (1, 2048, (32, 8, 128), bfloat16),
        (1, 16384, (4, 1, 128), float16),
    ):
        yield Case("model", small=False, **_call(1, queries, keys, heads, dtype), causal=True)
    for (queries, keys), dtype, _ in sweep([(1, 16387), (6, 4099)]):
        call = _call(1, queries, keys, (2, 1, 32), dtype)
        call["q"] = given(0, dtype, call["q"].shape)
        one_hot = Input(call["v"].shape, dtype, needles(keys, 1, 32, dtype).values)
        yield Case("one-hot", small=False, **call | {"v": one_hot})
        # Each channel counts every 32nd key, so that one key more or less shows.
        counting = given((np.arange(keys)[:, None] % 32 == np.arange(32))[:, None], dtype, call["v"].shape)
        yield Case("integers", small=False, **call | {"v": counting})


def _sequences(problem: Problem) -> Iterator[Attended]:
    k, v, mask, lengths = (problem[name] for name in ("k", "v", "mask", "kv_lens"))
    batch, queries, heads, _ = problem["q"].shape
    for b in range(batch):
        n = k.shape[1] if lengths is None else lengths[b]
        seen = None if mask is None else np.broadcast_to(mask, (batch, heads, queries, k.shape[1]))[b]
        yield Attended(b, k[b, :n], v[b, :n], seen)


def _conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    if problem["causal"]:
        age = np.arange(problem["q"].shape[1])[:, None] - np.arange(problem["k"].shape[1])
        mask = (age >= 0) & (age < (problem["window"] or len(age)))
        mask = mask if problem["mask"] is None else mask & problem["mask"]
        yield "a causal mask aligned to the top left", problem.but(causal=False, window=None, mask=mask)
    if problem["mask"] is not None:
        yield "a mask in which True hides a key", problem.but(mask=~problem["mask"])
    yield from shared_conventions(problem, "k", "v")


def shared_conventions(problem: Problem, keys: str, values: str) -> Alternatives:
    """Yields the conventions that apply to dense and paged attention, given the names of their keys and values."""
    if problem["window"] is not None:
        yield "a window that does not count the query's own position", problem.but(window=problem["window"] + 1)
    heads = np.arange(problem["q"].shape[-2]) % problem[keys].shape[2]
    per_head = [name for name in (keys, values, "k_scales", "v_scales") if problem.arguments.get(name) is not None]
    regrouped = {name: problem[name][:, :, heads] for name in per_head}
    yield "query head h reading KV head h % Hkv", problem.but(**regrouped)
    if problem["sinks"] is not None:
        scale = problem["q"].shape[-1] ** -0.5 if problem["scale"] is None else problem["scale"]
        yield "sinks that are scaled as the scores are", problem.but(sinks=wide(problem["sinks"]) * scale)
    yield "no scaling of the scores", problem.but(scale=1.0)


ATTENTION_CHECKER = Checker(
    ATTENTION, _cases, lambda problem: bound_over(problem, _sequences(problem)), conventions=_conventions
)
