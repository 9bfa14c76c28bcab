"""The first launch turns the lengths into lists of jobs. How it shares out the work has no effect on the bits."""

import dataclasses
import math
from typing import Generic, TypeVar

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import Record, routine, traced
from wootz.backends.cpu.jit.tile import stack
from wootz.backends.cpu.kernels.attention.problem import Problem
from wootz.backends.cpu.program import Program, row, variable
from wootz.backends.cpu.simd.arrays import Row
from wootz.backends.cpu.simd.basics import Int, minimum
from wootz.backends.cpu.simd.memory import Pointer
from wootz.backends.cpu.simd.rowwise import fill_row
from wootz.core.dtypes import int64
from wootz.core.sizes import ceil_div

KEYS = 64  # in a block of the online softmax. One that straddles two usual pages streams more slowly.
STRIP = 2 * LANES  # rows in a register tile of `prefill`
TILE_ROWS = 8 * STRIP  # rows that share a block of keys widened to float32
DECODE_ROWS = 3 * STRIP // 4  # more would fill enough of a strip
_LEAST_SPLIT = 3 * KEYS
_FEW_QUERIES = 16  # a sequence with no more shares out its splits among the threads
_PARTIAL_WORDS = 8 << 20  # the most that those splits' results may take, beyond what one query needs


class Job(Record):
    """A job is up to TILE_ROWS rows of one sequence, and a range of its keys. It is done for each KV head."""

    sequence: Int
    token: Int  # the sequence's first
    queries: Int  # of the whole sequence
    keys: Int
    first_row: Int
    first_key: Int
    end_key: Int
    partial: Int  # where its states `[query, head]` go among the partials; -1 if the range is all of the keys


class Merge(Record):
    """A merge folds the partial states of one query's splits. It is done for each head."""

    token: Int
    first: Int  # among the partials
    step: Int  # from one split to the next
    splits: Int


class Item(Record):
    """An item is a job for one KV head."""

    job: Job
    kv_head: Int
    group: Int

    @property
    def rows(self) -> Int:
        return minimum(self.job.queries * self.group - self.job.first_row, TILE_ROWS)

    def locate(self, r: Int) -> tuple[Int, Int]:
        """Returns the query and head of a row. Rows past the last repeat it."""
        row = self.job.first_row + minimum(r, self.rows - 1)
        return row // self.group, self.kv_head * self.group + row % self.group

    def visible(self, problem: Problem, r: Int) -> tuple[Int, Int]:
        """Returns the range of keys that a row's position lets it see."""
        return problem.visible(self.locate(r)[0], self.job.queries, self.job.keys)


_job, _merge = traced(Job), traced(Merge)
Entry = TypeVar("Entry", Job, Merge)


class JobList(Record, Generic[Entry]):
    """A list holds entries of one kind in a temp, each as a word per field."""

    kind: type[Entry]
    items: Pointer  # the number of entries times that of the heads that each is done for
    entries: Pointer
    bundle: Int  # so many adjacent KV heads do a job one after the other

    def __getitem__(self, index: Int) -> Entry:
        size = _words_in(self.kind)
        return self.kind(*(self.entries[index * size + field] for field in range(size)))

    def append(self, entry: Entry) -> None:
        self.entries.store(self.items[0] * _words_in(self.kind), stack(list(vars(entry).values())))
        self.items[0] += 1


@traced
def item_of(problem: Problem, jobs: JobList[Job], index: Int) -> Item:
    """Numbers the items bundle by bundle. Jobs differ in size, so small bundles make equal runs more equal in work."""
    count, turn = jobs.items[0] // problem.kv_heads, index // jobs.bundle
    return Item(jobs[turn % count], turn // count * jobs.bundle + index % jobs.bundle, problem.group)


def _words_in(kind: type[Entry]) -> int:
    return len(dataclasses.fields(kind))


def _new_list(program: Program, kind: type[Entry], most: int, bundle: int = 1) -> JobList[Entry]:
    return JobList(kind, program.temp(1, int64), program.temp(most * _words_in(kind), int64), variable(bundle))


class Lists(Record):
    prefill: JobList[Job]
    decode: JobList[Job]
    merges: JobList[Merge]


class _Lengths(Record):
    q_lens: Row
    kv_lens: Row
    sequences: Int
    tokens: Int
    queries: Int  # without q_lens
    capacity: Int


@routine
def split_end(key: int, window: int) -> int:
    """Returns the end of the split that holds a key.

    Splits double in size whenever the position does, so that a long context has few, until they outgrow the window.
    """
    size = _LEAST_SPLIT
    while 8 * size <= min(key, window):
        size *= 2
    return key - key % size + size


def _most_splits(keys: int) -> int:
    """Bounds the number of splits among so many keys: eight of the least size, and four of each larger one."""
    return min(ceil_div(keys, _LEAST_SPLIT), 8 + 4 * (keys // (8 * _LEAST_SPLIT)).bit_length()) + 1


@routine
def _fill(problem: Problem, first: int, last: int, value: float, lse: float) -> None:
    """Fills the results of a range of tokens."""
    for token in range(first, last):
        fill_row(problem.lse[token], lse)
        for head in range(problem.heads):
            fill_row(problem.out[token, head], value)


@routine
def _queries_fit(lengths: _Lengths) -> bool:
    """Tells whether the sequences' queries together are no more than the tokens."""
    left = lengths.tokens
    for b in range(lengths.sequences):
        queries = lengths.q_lens.integer(b, lengths.queries)
        if not 0 <= queries <= left:
            return False
        left -= queries
    return True


@routine
def _list_jobs(first: int, last: int, problem: Problem, lengths: _Lengths, lists: Lists, room: int) -> None:
    """Lists the jobs, and writes the rows that no job will.

    Those are NaN where a length is out of range, and empty after the last sequence.
    """
    lists.prefill.items[0] = lists.decode.items[0] = lists.merges.items[0] = 0
    token = partial = 0
    fit = _queries_fit(lengths)
    for b in range(lengths.sequences if fit else 0):
        queries = lengths.q_lens.integer(b, lengths.queries)
        keys = lengths.kv_lens.integer(b, lengths.capacity)
        if not 0 <= keys <= lengths.capacity:
            _fill(problem, token, token + queries, math.nan, math.nan)
        elif queries:
            whole = _job(b, token, queries, keys, 0, problem.visible(0, queries, keys)[0], keys, -1)
            partial = _list_sequence(problem, whole, lists, partial, room)
        token += queries
    _fill(problem, token, lengths.tokens, 0.0 if fit else math.nan, -math.inf if fit else math.nan)
    lists.prefill.items[0] *= problem.kv_heads
    lists.decode.items[0] *= problem.kv_heads
    lists.merges.items[0] *= problem.heads


@routine
def _list_sequence(problem: Problem, whole: Job, lists: Lists, partial: int, room: int) -> int:
    """Lists the jobs of one sequence. Its partial states, if any, start at `partial`, and it returns their end."""
    rows, states = whole.queries * problem.group, whole.queries * problem.heads
    key, splits = whole.first_key, 0
    while key < whole.keys:
        key, splits = split_end(key, problem.window), splits + 1
    is_shared = splits > 1 and whole.queries <= _FEW_QUERIES and partial + splits * states <= room
    for query in range(whole.queries if is_shared else 0):
        lists.merges.append(_merge(whole.token + query, partial + query * problem.heads, states, splits))
    jobs, key = lists.decode if rows <= DECODE_ROWS else lists.prefill, whole.first_key
    for _ in range(splits if is_shared else 1):
        end = min(split_end(key, problem.window), whole.keys) if is_shared else whole.keys
        # Late queries see the most keys. Starting with them leaves small jobs for evening out the threads.
        for first_row in range((rows - 1) // TILE_ROWS * TILE_ROWS, -1, -TILE_ROWS):
            place = partial if is_shared else -1
            jobs.append(_job(whole.sequence, whole.token, whole.queries, whole.keys, first_row, key, end, place))
        key, partial = end, partial + states if is_shared else partial
    return partial


def plan(program: Program, call: AttentionCall, problem: Problem) -> tuple[Lists, int]:
    """Launches the listing. It returns the lists, and the number of partial states that they may refer to."""
    tokens = call.batch * call.queries
    lengths = _Lengths(
        row(call.q_lens),
        row(call.kv_lens),
        sequences=variable(call.sequences),
        tokens=variable(tokens),
        queries=variable(call.queries),
        capacity=variable(call.capacity),
    )
    shared = 0  # the pairs of a query and a split that there is room for
    if call.capacity > _LEAST_SPLIT and (call.q_lens or call.queries <= _FEW_QUERIES):
        splits = _most_splits(min(call.capacity, call.window + _FEW_QUERIES))
        affordable = max(splits, _PARTIAL_WORDS // (call.heads * (call.value_dim + STRIP)))
        shared = min(splits * min(tokens, _FEW_QUERIES * call.sequences), affordable)
    most_jobs = call.sequences + shared + (tokens + shared) * call.group // TILE_ROWS
    # A page's heads are neighbours, and reading them in turn streams faster. Prefill reads one head's keys again.
    decode = _new_list(program, Job, most_jobs, bundle=call.kv_heads)
    lists = Lists(_new_list(program, Job, most_jobs), decode, _new_list(program, Merge, shared))
    program.launch(_list_jobs, 1, 0, problem, lengths, lists, shared * call.heads)
    return lists, shared * call.heads
