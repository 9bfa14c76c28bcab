"""Turns the lengths into lists of jobs. How a sequence is cut up depends on its own lengths alone."""

import math

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine
from wootz.backends.cpu.jit.tile import stack
from wootz.backends.cpu.kernels.attention.problem import Problem
from wootz.backends.cpu.program import Program
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import Int
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import fill_row
from wootz.core.dtypes import int64

FEW = 4  # up to so many queries are decoded one by one
KEYS = 64  # in a block of a decoded query's softmax
MAX_PARTS = 8  # that one query's keys are split into, for as many threads
STRIP = 2 * LANES  # rows (a query's heads count one each) in a register tile
TILE_ROWS = 8 * STRIP  # rows that share a block of keys widened to float32
_FIELDS = 5


class List(Record):
    items: Pointer  # the number of jobs times that of the heads that each is done for
    jobs: Pointer

    def __getitem__(self, index: Int) -> tuple[Int, ...]:
        return tuple(self.jobs[index * _FIELDS + field] for field in range(_FIELDS))

    def __setitem__(self, index: Int, job: tuple[Int, ...]) -> None:
        self.jobs.store(index * _FIELDS, stack(job))


def new_list(program: Program, most: int) -> List:
    return List(program.temp(1, int64), program.temp(most * _FIELDS, int64))


class Lists(Record):
    tiles: List  # sequence, its first token, its queries, its keys, first row
    parts: List  # sequence, token, query, first key, end of the keys
    merges: List  # token, first part, end of the parts


class Lengths(Record):
    q_lens: Row
    kv_lens: Row
    sequences: Int
    tokens: Int
    queries: Int  # without q_lens
    capacity: Int


@routine
def _fill(problem: Problem, first: int, last: int, value: float) -> None:
    for token in range(first, last):
        for head in range(problem.heads):
            fill_row(problem.out[token, head], value)


@routine
def _queries_fit(lengths: Lengths) -> bool:
    left = lengths.tokens
    for b in range(lengths.sequences):
        queries = lengths.q_lens.integer(b, lengths.queries)
        if not 0 <= queries <= left:
            return False
        left -= queries
    return True


@routine
def list_jobs(first: int, last: int, problem: Problem, lengths: Lengths, head_groups: int, lists: Lists) -> None:
    """Also writes the rows that no job will: NaN where a length is out of range, and zeros after the last."""
    tiles = parts = merges = token = 0
    fit = _queries_fit(lengths)
    for b in range(lengths.sequences if fit else 0):
        queries, keys = (
            lengths.q_lens.integer(b, lengths.queries),
            lengths.kv_lens.integer(b, lengths.capacity),
        )
        if not 0 <= keys <= lengths.capacity:
            _fill(problem, token, token + queries, math.nan)
        elif queries > FEW:
            # Late queries see the most keys. Starting with them leaves small jobs for evening out the threads.
            for tile in range((queries * (problem.heads // problem.kv_heads) - 1) // TILE_ROWS, -1, -1):
                lists.tiles[tiles] = b, token, queries, keys, tile * TILE_ROWS
                tiles += 1
        else:
            for query in range(queries):
                key, end = problem.visible(query, queries, keys)
                size, first_part = ((end - key - 1) // (KEYS * MAX_PARTS) + 1) * KEYS, parts
                while key < end:
                    lists.parts[parts] = b, token + query, query, key, min(key + size, end)
                    key, parts = key + size, parts + 1
                lists.merges[merges] = token + query, first_part, parts
                merges += 1
        token += queries
    _fill(problem, token, lengths.tokens, 0.0 if fit else math.nan)
    lists.tiles.items[0] = tiles * problem.kv_heads
    lists.parts.items[0] = parts * head_groups
    lists.merges.items[0] = merges * problem.heads
