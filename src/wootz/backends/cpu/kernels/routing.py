"""`route` chooses each token's experts, and `weighted_sum` mixes their results. An item is a token."""

import math

from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.program import Program, row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import STEP, WIDE, Int, fill_from, fma, full, maximum, where, zeros
from wootz.backends.cpu.simd.functions import exp, exp_of_negative
from wootz.backends.cpu.simd.lanes import any_of, first_of, row_max, row_sum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.core.spec import Spec


class _Ranking(Record):
    """The keys are padded to whole tiles. One that cannot be chosen is NaN, which no comparison picks."""

    keys: Pointer
    size: Int


@routine
def _take_best(ranking: _Ranking) -> int:
    """Returns the index of the first largest key, and bars it."""
    maxes = full(WIDE, -math.inf)
    for i in range(0, ranking.size, STEP):
        maxes = maximum(ranking.keys.load(i, WIDE), maxes)
    best, index = row_max(maxes), 0
    while not any_of(ranking.keys.load(index, WIDE) == best):
        index += STEP
    index += first_of(ranking.keys.load(index, WIDE) == best)
    ranking.keys[index] = math.nan
    return index


@routine
def _bar_all_but(top_groups: int, experts: _Ranking, groups: _Ranking) -> None:
    """Bars the experts outside the best groups."""
    size = experts.size // groups.size
    for i in range(0, groups.size, STEP):
        groups.keys.store(i, full(WIDE, math.nan))
    for group in range(groups.size):
        best, second = -math.inf, -math.inf
        for e in range(group * size, (group + 1) * size):
            best, second = max(best, experts.keys[e]), max(second, min(best, experts.keys[e]))
        groups.keys[group] = maximum(best + second if size > 1 else best, -math.inf)
    for _ in range(top_groups):
        _take_best(groups)
    for group in range(groups.size):
        if not math.isnan(groups.keys[group]):
            for e in range(group * size, (group + 1) * size):
                experts.keys[e] = math.nan


@routine
def _survey(logits: Row) -> tuple[float, float]:
    """Returns the largest logit, and the sum of `exp(logit - largest)`. Both are NaN if a logit is."""
    maxes, sums, has_nan = full(WIDE, -math.inf), zeros(WIDE), False
    for i in range(0, logits.size, STEP):
        values = logits.load_or(i, -math.inf)
        maxes = maximum(values, maxes)
        has_nan |= any_of(values != values)
    largest = math.nan if has_nan else row_max(maxes)
    for i in range(0, logits.size, STEP):
        sums += exp_of_negative(logits.load_or(i, -math.inf) - largest)
    return largest, row_sum(sums)


@routine
def _score(logit: float, largest: float, exp_sum: float, is_softmax: bool) -> float:
    """Returns one score in float64, where scores that underflow in float32 can still be normalized."""
    if is_softmax:
        return math.exp(logit - largest) / exp_sum
    return largest if math.isnan(largest) else 1 / (1 + math.exp(-logit))


class _Choice(Record):
    experts: _Ranking
    groups: _Ranking
    top_groups: Int
    bias: Row


@routine
def _rank(logits: Row, largest: float, exp_sum: float, is_softmax: bool, choice: _Choice) -> None:
    """Fills in the experts' keys. Without a bias, logits rank as their scores do, and never round to a tie."""
    keys, has_groups = choice.experts.keys, choice.top_groups < choice.groups.size
    for i in range(0, logits.size, STEP):
        key = logits.load(i)
        if choice.bias.present or has_groups:
            key = exp_of_negative(key - largest) / exp_sum if is_softmax else 1 / (1 + exp(-key))
        if choice.bias.present:
            key += choice.bias.load(i)
        keys.store(i, fill_from(maximum(key, -math.inf), logits.size - i, math.nan))
    if has_groups:
        _bar_all_but(choice.top_groups, choice.experts, choice.groups)
    if has_groups and not choice.bias.present:
        for i in range(0, logits.size, STEP):
            key = keys.load(i, WIDE)
            keys.store(i, where(key != key, key, maximum(logits.load(i), -math.inf)))


@routine
def _route(
    first: int,
    last: int,
    logits: Rows,
    choice: _Choice,
    is_softmax: bool,
    normalize: bool,
    scale: float,
    ids: Rows,
    weights: Rows,
) -> None:
    for t in range(first, last):
        own, chosen, total = logits[t], ids[t], 0.0
        largest, exp_sum = _survey(own)
        _rank(own, largest, exp_sum, is_softmax, choice)
        for j in range(chosen.size):
            expert = _take_best(choice.experts)
            chosen.set_integer(j, expert)
            total += _score(own.number(expert), largest, exp_sum, is_softmax)
        for j in range(chosen.size):
            score = _score(own.number(chosen.integer(j)), largest, exp_sum, is_softmax)
            weights[t].set_float32(j, (score / total if normalize else score) * scale)


def route(
    program: Program,
    logits: Spec,
    bias: Spec | None,
    ids: Spec,
    weights: Spec,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int | None,
    scale: float,
) -> None:
    experts = logits.shape[-1]
    rankings = [_Ranking(program.scratch(size + STEP), variable(size)) for size in (experts, groups)]
    choice = _Choice(rankings[0], rankings[1], variable(top_groups or groups), row(bias))
    arguments = rows(logits), choice, score == "softmax", normalize, scale, rows(ids), rows(weights)
    program.launch(_route, logits.size // experts, top_k * (256 + experts), *arguments)


@routine
def _weighted_sum(first: int, last: int, x: Rows, weights: Rows, out: Rows) -> None:
    for t in range(first, last):
        own, top, to = weights[t], x[t, 0], out[t]
        for i in range(0, to.size, STEP):
            sums, source = zeros(WIDE), top
            for j in range(own.size):
                sums = fma(source.load(i), own.number(j), sums)
                source = x.next(source)
            to.store(i, sums)


def weighted_sum(program: Program, x: Spec, weights: Spec, out: Spec) -> None:
    tokens, count, width = x.shape
    program.launch(_weighted_sum, tokens, 4 * count * width, rows(x, indices=2), rows(weights), rows(out))
