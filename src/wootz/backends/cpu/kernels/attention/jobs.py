"""The first launch turns the lengths into lists of jobs. How a sequence is cut up depends on its own lengths alone."""

import dataclasses
import math
from typing import Generic, TypeVar

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import stack
from wootz.backends.cpu.kernels.attention.problem import Problem
from wootz.backends.cpu.program import Program
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import Int
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import fill_row
from wootz.core.dtypes import int64

DECODE_QUERIES = 4  # up to so many queries are decoded one by one
KEYS = 64  # in a block of a decoded query's softmax
MAX_SPLITS = 8  # of one query's keys, for as many threads
STRIP = 2 * LANES  # rows (a query's heads count one each) in a register tile
TILE_ROWS = 8 * STRIP  # rows that share a block of keys widened to float32


class QueryTile(Record):
    """This job is up to TILE_ROWS rows of one sequence, for `prefill`."""

    sequence: Int
    token: Int  # the sequence's first
    queries: Int  # of the whole sequence
    keys: Int
    first_row: Int


class Split(Record):
    """This job is one query with a range of its keys, for `decode`."""

    sequence: Int
    token: Int
    query: Int  # its place in the sequence
    first_key: Int
    end_key: Int


class Merge(Record):
    """This job combines the results of one query's splits."""

    token: Int
    first_split: Int
    end_split: Int


_query_tile, _split, _merge = traced(QueryTile), traced(Split), traced(Merge)
Job = TypeVar("Job", QueryTile, Split, Merge)


class JobList(Record, Generic[Job]):
    """A list holds jobs of one kind in a temp, each as a word per field."""

    kind: type[Job]
    items: Pointer  # the number of jobs times that of the heads that each is done for
    jobs: Pointer

    def __getitem__(self, index: Int) -> Job:
        size = _words_in(self.kind)
        return self.kind(*(self.jobs[index * size + field] for field in range(size)))

    def __setitem__(self, index: Int, job: Job) -> None:
        self.jobs.store(index * _words_in(self.kind), stack(list(vars(job).values())))


def _words_in(kind: type[Job]) -> int:
    return len(dataclasses.fields(kind))


def new_list(program: Program, kind: type[Job], most: int) -> JobList[Job]:
    return JobList(kind, program.temp(1, int64), program.temp(most * _words_in(kind), int64))


class Lists(Record):
    tiles: JobList[QueryTile]
    splits: JobList[Split]
    merges: JobList[Merge]


class Lengths(Record):
    q_lens: Row
    kv_lens: Row
    sequences: Int
    tokens: Int
    queries: Int  # without q_lens
    capacity: Int


@routine
def _fill(problem: Problem, first: int, last: int, value: float) -> None:
    """Fills the output rows of a range of tokens."""
    for token in range(first, last):
        for head in range(problem.heads):
            fill_row(problem.out[token, head], value)


@routine
def _queries_fit(lengths: Lengths) -> bool:
    """Tells whether the sequences' queries together are no more than the tokens."""
    left = lengths.tokens
    for b in range(lengths.sequences):
        queries = lengths.q_lens.integer(b, lengths.queries)
        if not 0 <= queries <= left:
            return False
        left -= queries
    return True


@routine
def list_jobs(first: int, last: int, problem: Problem, lengths: Lengths, head_groups: int, lists: Lists) -> None:
    """Lists the jobs, and writes the rows that no job will.

    Those are NaN where a length is out of range, and zeros after the last sequence.
    """
    tiles = splits = merges = token = 0
    fit = _queries_fit(lengths)
    for b in range(lengths.sequences if fit else 0):
        queries = lengths.q_lens.integer(b, lengths.queries)
        keys = lengths.kv_lens.integer(b, lengths.capacity)
        if not 0 <= keys <= lengths.capacity:
            _fill(problem, token, token + queries, math.nan)
        elif queries > DECODE_QUERIES:
            # Late queries see the most keys. Starting with them leaves small jobs for evening out the threads.
            for tile in range((queries * (problem.heads // problem.kv_heads) - 1) // TILE_ROWS, -1, -1):
                lists.tiles[tiles] = _query_tile(b, token, queries, keys, tile * TILE_ROWS)
                tiles += 1
        else:
            for query in range(queries):
                key, end = problem.visible(query, queries, keys)
                size = ((end - key - 1) // (KEYS * MAX_SPLITS) + 1) * KEYS  # of a split, in whole blocks
                first_split = splits
                while key < end:
                    lists.splits[splits] = _split(b, token + query, query, key, min(key + size, end))
                    key, splits = key + size, splits + 1
                lists.merges[merges] = _merge(token + query, first_split, splits)
                merges += 1
        token += queries
    _fill(problem, token, lengths.tokens, 0.0 if fit else math.nan)
    lists.tiles.items[0] = tiles * problem.kv_heads
    lists.splits.items[0] = splits * head_groups
    lists.merges.items[0] = merges * problem.heads
