"""Checks `write_kv`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, STORAGE, DType, float16, float32, int8, int32, int64
from wootz.ops.cache import LARGEST_CODE, WRITE_KV, quotients
from wootz.testing import layouts
from wootz.testing.bounds import Bound, roundings
from wootz.testing.cases.case import (
    MIXES,
    Case,
    Input,
    extreme_scales,
    given,
    indices,
    integers,
    normal,
    outliers,
    sweep,
)
from wootz.testing.checker import Checker
from wootz.testing.checkers.attention import DIMS, WIDTH_PAIRS
from wootz.testing.checkers.paged import RUNS
from wootz.testing.problem import Problem


def _write(tokens: int, cache: tuple[int, int, int, int], dtype: DType, cache_type: DType) -> dict[str, Any]:
    """Tokens for distinct slots of a cache that is already full of other values."""
    slots = Input((tokens,), int64, lambda rng: rng.permutation(cache[0] * cache[1])[:tokens])
    new, old = normal((tokens, *cache[2:]), dtype), normal(cache, cache_type)
    return {"k": new, "v": new, "k_cache": old, "v_cache": old, "slots": slots}


def _write_kv_cases() -> Iterator[Case]:
    rows = np.arange(4 * 46).reshape(4, 1, 46)
    tails = {"k": given(rows, float16), "v": given(-rows, float16), "slots": indices(range(4))}
    expect = {"k_cache": rows.reshape(2, 2, 1, 46), "v_cache": -rows.reshape(2, 2, 1, 46)}
    yield Case("tails", **_write(4, (2, 2, 1, 46), float16, float16) | tails, expect=expect)
    for dim, dtype, small in sweep(DIMS):
        yield Case("widths", small=small, **_write(5, (3, 4, 2, dim), dtype, dtype))
    for page_size, dtype, small in sweep((1, 3, 16)):
        call = _write(5, (7, page_size, 2, 19), dtype, dtype)
        for index_type in INDICES:
            slots = indices([-1, 7 * page_size - 2, 0, -1, page_size], index_type)
            yield Case("skipped", small=small, **call | {"slots": slots})
    for dtype, other in MIXES:
        call = _write(5, (3, 4, 2, 46), dtype, other)
        yield Case("types", **call)
        yield Case("types", **call | {"v_cache": call["v_cache"].typed(dtype)})
        specials = call["k"].having(np.s_[0, 0, :6], [np.nan, np.inf, -0.0, 65520, 1e-7, 1 + 2**-8])
        yield Case("specials", **call | {"k": specials})
    for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.HEADS_FIRST)):
        call = _write(5, (3, 4, 2, 19), dtype, dtype)
        if layout is not layouts.HEADS_FIRST:
            yield Case(
                "strides",
                small=small,
                **call | {name: call[name].laid(layout) for name in ("k", "v", "slots")},
            )
        if layout.writable:
            yield Case(
                "strides",
                small=small,
                **call | {name: call[name].laid(layout) for name in ("k_cache", "v_cache")},
            )
    for dtype in STORAGE:
        call = _write(3, (3, 4, 2, 4), dtype, dtype)
        fused = {name: call[name].laid(layouts.columns(start, 32, "fused")) for name, start in (("k", 16), ("v", 24))}
        yield Case("fused-slice", **call | fused)
        yield Case("empty", **_write(0, (3, 4, 2, 4), dtype, dtype))
        yield Case("model", small=False, **_write(512, (40, 16, 5, 64), dtype, dtype))
        yield Case("model", small=False, **_write(1, (8, 16, 8, 128), dtype, dtype))
    far = {name: value.laid(layouts.FAR) for name, value in _write(3, (3, 1, 2, 16), float32, float32).items()}
    yield Case("offsets", **far | {"slots": indices([2, 0, 1], int32)})
    # Far apart, the two caches alone still fit a GPU.
    near = _write(3, (3, 1, 2, 16), float16, float16)
    caches = {name: near[name].laid(layouts.FAR) for name in ("k_cache", "v_cache")}
    yield Case("offsets", **near | caches | {"slots": indices([2, 0, 1], int32)})
    yield Case("grid", small=False, **_write(65536, (4097, 16, 1, 2), float32, float32))
    for (dim, value_dim), dtype, small in sweep(WIDTH_PAIRS):
        values = {"v": normal((5, 2, value_dim), dtype), "v_cache": normal((3, 4, 2, value_dim), dtype)}
        yield Case("value-width", small=small, **_write(5, (3, 4, 2, dim), dtype, dtype) | values)
    yield from _int8_cases()


def _quantizing(dim: int, runs: int, dtype: DType) -> dict[str, Any]:
    codes, scales = integers((3, 4, 2, dim), int8, -127, 127), normal((3, 4, 2, runs), float32).fixed()
    caches = {"k_cache": codes, "v_cache": codes, "k_scales": scales, "v_scales": scales}
    return _write(5, (3, 4, 2, dim), dtype, dtype) | caches


def _int8_cases() -> Iterator[Case]:
    x, codes, scales = given([[[254, -99.6, 0, 0]]]), given(9, int8, (1, 1, 1, 4)), given(9, float32, (1, 1, 1, 2))
    expect = {"k_cache": [127, -50, 0, 0], "k_scales": [2, 0]}
    caches = {"k_cache": codes, "v_cache": codes, "k_scales": scales, "v_scales": scales}
    yield Case("int8", k=x, v=x, slots=indices([0]), **caches, expect=expect)
    for (dim, runs), dtype, small in sweep(RUNS):
        call = _quantizing(dim, runs, dtype)
        yield Case("int8", small=small, **call | {"k": outliers((5, 2, dim), dtype)})
    for layout, dtype, small in sweep((*layouts.FOR_OUTPUTS, layouts.HEADS_FIRST)):
        call = _quantizing(38, 2, dtype)
        yield Case("int8", small=small, **call | {name: call[name].laid(layout) for name in caches})
    for dtype in STORAGE:
        call = _quantizing(64, 2, dtype) | {"slots": indices([3, -1, 0, 11, 3])}
        tiny, huge = (normal((5, 2, 64), dtype, scale) for scale in extreme_scales(dtype))
        yield Case("int8", **call | {"k": tiny, "v": huge})
        specials = call["k"].having(np.s_[0, 0, :32], 0).having(np.s_[2, :, 40], [np.nan, -np.inf])
        yield Case("int8", **call | {"k": specials.having(np.s_[3, 1, :32], 0), "v": normal((5, 2, 64), dtype, 1e-42)})
        del call["v_scales"]
        yield Case("int8", **call | {"v_cache": normal((3, 4, 2, 64), dtype)})
    yield Case("refusal", **call, raises=TypeError)
    yield Case("refusal", **_quantizing(64, 3, float32), raises=ValueError)


def _bound(problem: Problem) -> list[Bound]:
    exact = problem.exact_outputs()
    bounds = {name: Bound.exactly(values) for name, values in exact.items()}
    for name in "kv":
        if problem[f"{name}_scales"] is not None:
            codes, scales = f"{name}_cache", f"{name}_scales"
            bounds[codes], bounds[scales] = _quantized(problem, problem[name], exact[codes], exact[scales])
    return list(bounds.values())


def _quantized(problem: Problem, new: HostArray, codes: HostArray, scales: HostArray) -> tuple[Bound, Bound]:
    """A kernel may multiply by reciprocals, so a quotient that is all but a tie may round either way."""
    low, high, of_scales = codes.copy(), codes.copy(), np.zeros(scales.shape)
    for t, slot in enumerate(problem["slots"].tolist()):
        if slot >= 0:
            place = divmod(slot, codes.shape[1])
            scale, divided = quotients(new[t], scales.shape[3])
            of_scales[place] = np.where(scale == 0, 0, roundings(3) * scale + problem.tiny)
            relative = np.nan_to_num(of_scales[place] / scale).repeat(codes.shape[3] // scales.shape[3], -1)
            error = np.abs(divided) * (relative + roundings(3))
            low[place], high[place] = np.rint([divided - error, divided + error]).clip(-LARGEST_CODE, LARGEST_CODE)
    return Bound(codes, low, high), Bound.around(scales, of_scales)


WRITE_KV_CHECKER = Checker(WRITE_KV, _write_kv_cases, _bound)
