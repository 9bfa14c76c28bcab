"""Checks `argmax` and `sample`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from wootz.core.dtypes import STORAGE, DType, float32, int32, int64
from wootz.ops.formulas import wide
from wootz.ops.sampling import ARGMAX, SAMPLE
from wootz.testing import draws, layouts
from wootz.testing.bounds import Bound
from wootz.testing.cases.case import (
    VOCABULARIES,
    WIDTHS,
    Case,
    Input,
    blank,
    extreme_scales,
    given,
    indices,
    integers,
    normal,
    sweep,
)
from wootz.testing.checker import Alternatives, Checker, exactly
from wootz.testing.problem import Problem

_FILTERS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 0.5},
    {"temperature": 2.5},
    {"top_k": 4},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 2.0, "top_p": 0.6},
    {"temperature": 0.5, "min_p": 0.1},
    {"top_k": 5, "top_p": 0.7},
    {"top_p": 0.8, "min_p": 0.25},
)
_LADDER = [0.4, 2, -1, 1.2, 0, 1.6, -0.4, 0.8, -2, -0.7, 0.2, -1.5]  # each filter above cuts it elsewhere


def _argmax_cases() -> Iterator[Case]:
    yield Case("basic", logits=given([0.1, 0.5, 0.3, 0.9, 0.2]), expect={"out": 3})
    yield from _logits(dict)
    yield Case("grid", small=False, logits=normal((65536, 4), float32))


def _logits(options: Callable[[], dict[str, Any]]) -> Iterator[Case]:
    """Cases that hold for `argmax`, and for `sample` when it is greedy."""
    for dtype in STORAGE:
        tied = given(0, dtype, (300,)).having([5, 256], 1)
        yield Case("ties", logits=tied, **options(), expect={"out": 5})
        yield Case("ties", logits=integers((9, 150), dtype, -3, 0), **options())
        yield Case("ties", logits=given([[-0.0, 0.0, -1], [0.0, -0.0, -1]], dtype), **options(), expect={"out": 0})
        yield Case("non-finite", logits=_non_finite(dtype), **options())
        yield Case("empty", logits=normal((0, 9), dtype), **options())
        for scale in extreme_scales(dtype):
            yield Case("magnitudes", logits=normal((3, 70), dtype, scale, -5 * scale), **options())
    for width, dtype, small in sweep((*WIDTHS, 4099, *VOCABULARIES)):
        ends = normal((3, width), dtype, 1, -20).having(np.s_[[0, 1], [-1, 0]], -5)
        yield Case("widths", small=small and width < 5000, logits=ends, **options())
    for layout, dtype, small in sweep((*layouts.FOR_INPUTS, layouts.FAR)):
        yield Case("strides", small=small, logits=normal((3, 2, 37), dtype).laid(layout), **options())
    for layout in layouts.FOR_OUTPUTS:
        for dtype in (int32, int64):
            yield Case("out", logits=normal((3, 2, 37), float32), **options(), out=blank((3, 2), dtype, layout))


def _non_finite(dtype: DType) -> Input:
    logits = normal((6, 70), dtype).having(np.s_[0, [0, 33, 69]], np.nan).having(1, np.nan).having(2, -np.inf)
    return logits.having(np.s_[3, [20, 50]], np.inf).having(np.s_[4, :69], np.nan).having(np.s_[5, 1:], -np.inf)


def _repeated(row: Input, rows: int) -> Input:
    return Input((rows, *row.shape), row.dtype, row.values)


def _sample_cases() -> Iterator[Case]:
    yield Case("ties", logits=_repeated(given([1, 2, 2, 2, 3]), 256), top_k=3, seed=1, support={1, 2, 4})
    equal = given(0, float32, (256, 4))
    yield Case("ties", logits=equal, top_p=0.5, seed=2, support={0, 1})
    yield Case("ties", logits=equal, min_p=1.0, seed=3, support={0, 1, 2, 3})
    yield Case("ties", logits=equal, top_p=0.0, seed=4, support={0})
    yield from _logits(lambda: {"temperature": 0.0})
    for dtype in STORAGE:
        # Penalized, the best of each row gives way; the padding must not count as the last id.
        logits = given([[4, 3, 0, 1], [-1, -1.5, -4, -3], [1, 3, 0, 4], [4, 1.5, 0, 1]], dtype)
        history = indices([[0, -1], [0, -1], [2, -1], [0, 0]], int32)
        greedy = {"temperature": 0.0, "repetition_penalty": 2.0}
        yield Case("penalty", logits=logits, history=history, **greedy, expect={"out": [1, 1, 3, 0]})
    yield from _distributions()
    yield from _draws()


def _distributions() -> Iterator[Case]:
    for rows in (256, 4096):
        small, ladder = rows < 1000, _repeated(given(_LADDER), rows)
        for seed, filters in enumerate(_FILTERS):
            yield Case("distribution", small=small, logits=ladder, **filters, seed=seed)
        history = indices([1, 5, 1, 1, 6, -1, -1])
        for filters in ({}, {"top_k": 3}):
            yield Case(
                "penalty",
                small=small,
                logits=ladder,
                repetition_penalty=3.0,
                history=history,
                **filters,
                seed=5,
            )
        yield Case("steps", small=small, logits=ladder, seed=given(7, int64, (rows,)), step=indices(range(rows)))
        yield Case("seeds", small=small, logits=ladder, seed=indices(range(rows)))
    for dtype in STORAGE:
        # The likeliest ids are the last, where a dropped tail loses them.
        logits = normal((1003,), dtype).having(np.s_[-3:], 6)
        yield Case("distribution", small=False, logits=_repeated(logits, 512), seed=6)
    yield Case("seeds", logits=_repeated(given(_LADDER), 32), seed=given(7, int64, (32,)), step=3)


def _draws() -> Iterator[Case]:
    chat = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0.02}
    for width, dtype, small in sweep(WIDTHS):
        yield Case("draws", small=small, logits=normal((4, width), dtype, 2), seed=width)
        yield Case("draws", small=small, logits=normal((4, width), dtype, 2), **chat, seed=width, step=9)
    for top_k, dtype, small in sweep((0, 1, 299, 5000)):
        logits = normal((8, 300), dtype)
        yield Case("draws", small=small, logits=logits, top_k=top_k, seed=2**63 + 5, step=2**40)
        yield Case("draws", small=small, logits=logits, top_k=top_k, top_p=0.99, seed=top_k)
    for dtype in STORAGE:
        yield Case("ties", logits=integers((32, 300), dtype, 0, 2), top_k=150, top_p=0.83, seed=2**64 - 1)
        yield Case("non-finite", logits=_non_finite(dtype), seed=8)
        yield Case("non-finite", logits=_non_finite(dtype), **chat, seed=8)
        yield Case("magnitudes", logits=normal((8, 70), dtype, 2, 500), seed=9)
        for temperature in (1e-4, 1e4):
            yield Case("magnitudes", logits=normal((8, 70), dtype), temperature=temperature, seed=9)
        per_row = {
            "temperature": given([0, 1, 0.5, 2, 1, 1]).fixed(),
            "top_k": indices([0, 3, 0, 50, 0, 1], int32),
            "top_p": given([1, 1, 0.5, 0.9, 1, 1]).fixed(),
            "min_p": given([0, 0, 0, 0.1, 0.5, 0]).fixed(),
            "repetition_penalty": given([2, 1, 1.3, 0.5, 1, 9]).fixed(),
            "history": integers((2, 6, 40), int64, -1, 69),
            "seed": integers((2, 6), int64, 0, 2**62),
            "step": integers((2, 1), int32, 0, 999),
        }
        yield Case("per-row", logits=normal((2, 6, 70), dtype, 2), **per_row)
    for filters, dtype in zip(({}, {"top_p": 0.9}, chat), STORAGE, strict=True):
        for width in VOCABULARIES:
            yield Case("model", small=False, logits=normal((2, width), dtype, 3), **filters, seed=width)


def _argmax_conventions(problem: Problem, ours: list[Bound]) -> Alternatives:
    logits = wide(problem["logits"])
    last = logits.shape[-1] - 1 - problem.but(logits=logits[..., ::-1]).exact()
    yield "ties going to the highest id", [Bound.exactly(last)]
    yield "NaN ranking above every number", [Bound.exactly(logits.argmax(-1))]


ARGMAX_CHECKER = Checker(ARGMAX, _argmax_cases, exactly, conventions=_argmax_conventions)
SAMPLE_CHECKER = Checker(
    SAMPLE,
    _sample_cases,
    find_fault=draws.find_fault,
    # A scalar seed mixes in the row's index.
    has_independent_rows=lambda problem: np.ndim(problem["seed"]) > 0,
)
