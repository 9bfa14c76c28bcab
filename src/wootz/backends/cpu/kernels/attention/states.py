"""The state of one row's softmax over some keys is a run of float32 words:

    weighted sum of the values (a word per channel) | max score | sum of exp(score - max) | 1 if a key was visible

This module folds such states together, and turns them into results.
"""

import math
from collections.abc import Callable

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.isa import LANES, LINE
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.kernels.attention.jobs import Item, JobList, Merge
from wootz.backends.cpu.kernels.attention.problem import LOWEST, Problem
from wootz.backends.cpu.program import Program, variable
from wootz.backends.cpu.simd.basics import PAIR, VECTOR, Float, Int, fma, maximum, to_float32, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import PADDING
from wootz.core.sizes import round_up

MAX, SUM, SEEN = range(3)


class State(Record):
    values: Pointer
    channels: Int  # padded

    @property
    def words(self) -> Pointer:
        """MAX, SUM and SEEN index these."""
        return self.values + self.channels


class States(Record):
    first: State
    pitch: Int

    def __getitem__(self, index: Int) -> State:
        return self.first.replace(values=self.first.values + index * self.pitch)


def new_states(allocate: Callable[[int], Pointer], count: int, call: AttentionCall) -> States:
    channels = round_up(call.value_dim, 4 * LANES)  # the widest tile's
    pitch = channels + LINE // 4
    return States(State(allocate(count * pitch), variable(channels)), variable(pitch))


class Fold(Record):
    """A fold joins a part of a softmax to the total so far: each is rescaled to their common max."""

    max: Float
    of_total: Float
    of_part: Float

    def add(self, total: Tile, part: Tile) -> Tile:
        return fma(part, self.of_part, total * self.of_total)


@traced
def fold_of(total_max: Tile, part_max: Tile) -> Fold:
    new_max = maximum(part_max, total_max)
    return Fold(new_max, exp_of_negative(total_max - new_max), exp_of_negative(part_max - new_max))


@routine
def clear(state: State) -> None:
    for c in range(0, state.channels, PADDING):
        state.values.store(c, zeros(PAIR))
    state.words[MAX], state.words[SUM], state.words[SEEN] = LOWEST, 0.0, 0.0


@routine
def fold_in(total: State, part: State) -> None:
    fold = fold_of(total.words[MAX], part.words[MAX])
    for c in range(0, total.channels, PADDING):
        total.values.store(c, fold.add(total.values.load(c, PAIR), part.values.load(c, PAIR)))
    total.words[MAX], total.words[SUM] = fold.max, fold.add(total.words[SUM], part.words[SUM])
    total.words[SEEN] = maximum(total.words[SEEN], part.words[SEEN])


@routine
def deliver(problem: Problem, item: Item, r: int, state: State, partials: States) -> None:
    """Stores the result of an item's row, or its state if that is only of one split."""
    query, head = item.locate(r)
    if item.job.partial < 0:
        _finish(problem, item.job.token + query, head, state)
    else:
        partial = partials[item.job.partial + query * problem.heads + head]
        for c in range(0, state.channels + SEEN + 1, LANES):
            partial.values.store(c, state.values.load(c, VECTOR))


@routine
def _finish(problem: Problem, token: int, head: int, state: State) -> None:
    """Adds the sink to the state of all of a row's keys, and stores the row's results."""
    top, exp_sum, rescale, seen = state.words[MAX], state.words[SUM], to_float32(1.0), state.words[SEEN] > 0
    sink = to_float32(problem.sinks.number(head, -math.inf))
    if sink != -math.inf:
        fold = fold_of(top, sink)
        top, exp_sum, rescale, seen = fold.max, fold.add(exp_sum, to_float32(1.0)), fold.of_total, True
    out, factor = problem.out[token, head], rescale / exp_sum if seen else to_float32(0.0)
    for c in range(0, out.size, PADDING):
        out.store(c, fma(state.values.load(c, PAIR), factor, 0.0))  # hidden keys may have changed the sign of a zero
    if problem.lse.present:
        problem.lse[token].part(head, 1).store(0, zeros(VECTOR) + (top + math.log(exp_sum) if seen else -math.inf))


@routine
def _merge(first: int, last: int, problem: Problem, merges: JobList[Merge], partials: States, total: State) -> None:
    """Folds the splits in order. An item is a head of a query."""
    for item in range(first, last):
        merge, head = merges[item // problem.heads], item % problem.heads
        clear(total)
        for split in range(merge.splits):
            fold_in(total, partials[merge.first + split * merge.step + head])
        _finish(problem, merge.token, head, total)


def plan_merge(
    program: Program, call: AttentionCall, problem: Problem, merges: JobList[Merge], partials: States
) -> None:
    total = new_states(program.scratch, 1, call).first
    program.launch(_merge, merges.items, 4 * call.value_dim, problem, merges, partials, total)
