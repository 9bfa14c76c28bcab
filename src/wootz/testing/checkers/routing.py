"""Checks `route`. Rounding may swap experts whose keys nearly tie, so any order within the keys' errors is right."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, float32, int32
from wootz.ops.experts import ROUTE, scores_of, weights_of
from wootz.ops.formulas import wide
from wootz.testing import layouts
from wootz.testing.bounds import EXP_FLOOR, U, exp_error, roundings
from wootz.testing.cases.case import Case, blank, given, integers, normal, sweep
from wootz.testing.checker import Checker
from wootz.testing.problem import Outputs, Problem

_DEEPSEEK: dict[str, Any] = {"score": "sigmoid", "groups": 8, "top_groups": 4, "scale": 2.5}


def _cases() -> Iterator[Case]:
    logits = given(np.log([[1, 4, 2, 1]]))
    yield Case("basic", logits=logits, top_k=2, expect={"ids": [[1, 2]], "weights": [[2 / 3, 1 / 3]]})
    unbiased = {"ids": [[3, 1]], "weights": [[0.125, 0.5]]}
    yield Case("bias", logits=logits, top_k=2, normalize=False, bias=given([0, 0, 0, 1]), expect=unbiased)
    # The best expert lies in the worse group.
    in_groups = {"score": "sigmoid", "groups": 2, "top_groups": 1}
    yield Case("groups", logits=given([[9, -9, 1, 2]]), top_k=2, **in_groups, expect={"ids": [[3, 2]]})
    for options in ({"top_k": 5}, {"top_k": 1, "groups": 3}, {"top_k": 3, **in_groups}):
        yield Case("invalid", logits=logits, **options, raises=ValueError)
    for experts, dtype, small in sweep((1, 2, 15, 16, 17, 32, 63, 64, 65, 128, 257)):
        logits, top_k = normal((5, experts), dtype, 2), min(experts, 8)
        yield Case("widths", small=small, logits=logits, top_k=top_k, normalize=experts % 2 == 0)
        yield Case("bias", small=small, logits=logits, top_k=top_k, score="sigmoid", bias=normal((experts,), dtype))
    for dtype in STORAGE:
        for score in ("softmax", "sigmoid"):
            logits, bias = normal((2, 9, 96), dtype), normal((96,), dtype, 0.1)
            for more in ({}, {"bias": bias}):
                yield Case("groups", logits=logits, top_k=6, **_DEEPSEEK | {"score": score} | more)
            yield Case("ties", logits=integers((9, 70), dtype, 0, 2), top_k=40, score=score)
            yield Case("magnitudes", logits=normal((9, 70), dtype, 30), top_k=4, score=score)
            spoiled = normal((6, 24), dtype).having(np.s_[[1, 2, 3], [0, 23, 5]], [np.nan, np.inf, -np.inf])
            for more in ({}, _DEEPSEEK | {"bias": normal((24,), dtype)}):
                yield Case("non-finite", logits=spoiled.having(4, np.nan), top_k=3, **more | {"score": score})
        yield Case("ties", logits=given(0, dtype, (2, 16)), top_k=8, **_DEEPSEEK, expect={"ids": range(8)})
        yield Case("masked", logits=normal((3, 20), dtype).having(np.s_[:, 2:], -np.inf), top_k=5)
        yield Case("model", small=False, logits=normal((512, 256), dtype), top_k=8, **_DEEPSEEK)
    logits = normal((2, 3, 37), float32)
    for layout in layouts.FOR_INPUTS:
        yield Case("strides", logits=logits.laid(layout), top_k=4, bias=normal((37,), float32).laid(layout))
    for layout in layouts.FOR_OUTPUTS:
        outputs = {"ids": blank((2, 3, 4), int32, layout), "weights": blank((2, 3, 4), float32, layout)}
        yield Case("out", logits=logits, top_k=4, **outputs)
    yield Case("empty", logits=normal((0, 8), float32), top_k=2)


class _Keys(NamedTuple):
    """What the experts or the groups of each row are ranked by."""

    low: HostArray
    high: HostArray
    inputs: HostArray  # `[row, entry, ...]`. Entries with equal inputs tie in any arithmetic.

    def beats(self, row: int) -> HostArray:
        """Tells for each `[a, b]` whether a has to come before b."""
        inputs, index = self.inputs[row].reshape(self.low.shape[1], -1), np.arange(self.low.shape[1])
        ties = (inputs[:, None] == inputs).all(-1) & (index[:, None] < index)
        return (self.low[row, :, None] > self.high[row]) | ties


def _score_errors(logits: HostArray, scores: HostArray, score: str) -> HostArray:
    if score == "sigmoid":
        return scores * (exp_error(logits) * (1 - scores) + roundings(3)) + EXP_FLOOR
    own = exp_error(logits - logits.max(-1, keepdims=True))
    return scores * (own + (scores * own).sum(-1, keepdims=True) + roundings(logits.shape[-1] + 2)) + EXP_FLOOR


def _order_fault(problem: Problem, logits: HostArray, scores: HostArray, errors: HostArray, ids: HostArray) -> str:
    bias = np.zeros(logits.shape[-1]) if problem["bias"] is None else wide(problem["bias"])
    keys, inputs = scores + bias, np.stack(np.broadcast_arrays(logits, bias), -1)
    errors = errors + U * np.abs(keys)
    experts, count = _Keys(keys - errors, keys + errors, inputs), problem["groups"]
    size, kept = logits.shape[-1] // count, problem["top_groups"] or count
    low, high = (np.sort(end.reshape(len(ids), count, size))[..., -2:].sum(-1) for end in experts[:2])
    groups = _Keys(low - U * np.abs(low), high + U * np.abs(high), inputs)

    for row in np.flatnonzero(~np.isnan(keys).any(-1)).tolist():
        beats, used = groups.beats(row), np.isin(range(count), ids[row] // size)
        is_open = used | (count - 1 - beats.sum(1) < kept)  # a group that is sure to be among the best is open too
        if is_open.sum() > kept or (beats.sum(0)[used] >= kept).any():
            return f"row {row} has the ids {ids[row].tolist()}, which lie outside the best {kept} groups"
        beats, is_left = experts.beats(row), is_open.repeat(size)
        for place, chosen in enumerate(ids[row]):
            is_left[chosen] = False
            if (better := is_left & beats[:, chosen]).any():
                return f"row {row} has expert {chosen} in place {place}, expected {better.argmax()} before it"
    return ""


def _weight_fault(problem: Problem, scores: HostArray, errors: HostArray, ids: HostArray, got: HostArray) -> str:
    exact, error = weights_of(scores, ids, problem["normalize"], problem["scale"]), np.take_along_axis(errors, ids, -1)
    if problem["normalize"]:
        total = np.take_along_axis(scores, ids, -1).sum(-1, keepdims=True)
        spread = error.sum(-1, keepdims=True)
        error = (error + weights_of(scores, ids, True, 1) * spread) / np.maximum(total - spread, 0)
    error = error * abs(problem["scale"]) + np.abs(exact) * roundings(ids.shape[-1] + 3) + problem.tiny
    wrong = np.where(np.isnan(exact), ~np.isnan(got), np.isfinite(error) & ~(np.abs(got - exact) <= error))
    if not wrong.any():
        return ""
    row, place = np.argwhere(wrong)[0]
    return f"weight {place} of row {row} is {got[row, place]:.9g}, expected {exact[row, place]:.9g}"


def _find_fault(problem: Problem, outputs: Outputs, *, shared_generator: bool) -> str | None:
    logits = wide(problem["logits"]).reshape(-1, problem["logits"].shape[-1])
    ids, weights = (outputs[name].reshape(len(logits), -1) for name in ("ids", "weights"))
    is_invalid = ((ids < 0) | (ids >= logits.shape[-1])).any(-1) | (np.diff(np.sort(ids)) == 0).any(-1)
    if is_invalid.any():
        return f"row {is_invalid.argmax()} needs distinct ids in range, got {ids[is_invalid.argmax()].tolist()}"
    scores = scores_of(logits, problem["score"])
    errors = _score_errors(logits, scores, problem["score"])
    fault = _order_fault(problem, logits, scores, errors, ids)
    return fault or _weight_fault(problem, scores, errors, ids, wide(weights)) or None


ROUTE_CHECKER = Checker(ROUTE, _cases, find_fault=_find_fault)
