"""The scheduler, the cache and the pools as state machines, without a model.

In place of arrays, each entry of a page and each slot holds the tokens that led to it. A pass checks all that it reads.
"""

import collections

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from wootz.llm.engine.cache import MOST_SNAPSHOTS, Cache, Layout
from wootz.llm.engine.pool import Label, Pool, Size
from wootz.llm.engine.request import Request
from wootz.llm.engine.scheduler import Scheduler

PAGE, CHUNK, BATCH = 4, 6, 3
SETTINGS = settings(max_examples=120, stateful_step_count=40, deadline=None, derandomize=True, database=None)
KINDS = st.tuples(st.sampled_from([(None,), (5,), (None, 1), (None, 9), ()]), st.booleans()).filter(any)
TOKENS = st.lists(st.integers(0, 1), min_size=1, max_size=30)
PICK = st.integers(0, 99)


def new_cache(windows, is_recurrent, pages, slots=2 * BATCH, retained=2):
    sizes = dict.fromkeys(windows, Size(pages, min(pages, retained)))
    return Cache(Layout(PAGE, CHUNK, sizes, Size(slots, 2) if is_recurrent else None))


def next_token(ids):
    return hash(tuple(ids)) // 7 % 2


class Memory:
    def __init__(self, cache):
        self.cache, self.held = cache, collections.defaultdict(dict)

    def run(self, pieces):
        """Each piece is a table, the ids that it should hold, and new ones. All write before any reads."""
        cache, held = self.cache, self.held
        for pool, source, target in cache.copies:
            held[pool, target] = {"state": ()} if source is None else dict(held[pool, source])
        cache.copies.clear()
        for table, old, new in pieces:
            assert table.length == len(old)
            assert 0 < len(new) <= CHUNK
            for window, pages in table.pages.items():
                for position in range(len(old), len(old) + len(new)):
                    held[cache.pools[window], pages[position // PAGE]][position % PAGE] = (*old, *new)[: position + 1]
            if cache.slots:
                assert held[cache.slots, table.slot]["state"] == tuple(old)
                held[cache.slots, table.slot]["state"] = (*old, *new)
        for table, old, new in pieces:
            for window, pages in table.pages.items():
                for position in range(max(0, len(old) - window + 1) if window else 0, len(old) + len(new)):
                    entry = held[cache.pools[window], pages[position // PAGE]][position % PAGE]
                    assert entry == (*old, *new)[: position + 1]

    def assert_counted(self, tables):
        """Each page is in exactly one state, and has as many users as tables hold it."""
        uses = collections.Counter(use for table in tables for use in self.cache.held(table))
        for pool in filter(None, (*self.cache.pools.values(), self.cache.slots)):
            assert pool._users == {page: count for (own, page), count in uses.items() if own is pool}
            assert sorted([*pool._users, *pool._cached, *pool._free]) == list(range(pool.extent))
            assert pool.extent <= pool.capacity


class Requests(RuleBasedStateMachine):
    @initialize(kinds=KINDS, pages=st.integers(2, 14), slots=st.integers(2, 6), retained=st.integers(0, 14))
    def start(self, kinds, pages, slots, retained):
        self.cache = new_cache(*kinds, pages, slots, retained)
        self.memory, self.scheduler = Memory(self.cache), Scheduler(self.cache, BATCH, beside_decoding=3)
        self.longest, self.requests = self.cache.layout.longest(60), []

    @property
    def live(self):
        return [request for request in self.requests if not request.is_over]

    @rule(earlier=PICK, shared=st.integers(0, 50), own=TOKENS, new=st.integers(1, 12))
    def arrive(self, earlier, shared, own, new):
        start = self.requests[earlier % len(self.requests)].ids[:shared] if self.requests else []
        prompt = (start + own)[: self.longest - 1]
        self.requests.append(Request(prompt, min(len(prompt) + new, self.longest)))

    @precondition(lambda self: self.live)
    @rule(pick=PICK, what=st.sampled_from(["cancel", "pause", "resume"]))
    def read(self, pick, what):
        request = self.live[pick % len(self.live)]
        request.is_cancelled, request.horizon = what == "cancel", 0 if what == "pause" else 99

    @rule(steps=st.integers(1, 6), right=st.integers(0, 3), wrong=st.integers(0, 2), is_cut_short=st.booleans())
    def run(self, steps, right, wrong, is_cut_short):
        for step in range(steps):
            self.step(right, wrong, is_cut_short and step == 0)

    def step(self, right=0, wrong=0, is_cut_short=False):
        queue, guesses = [request for request in self.live if not request.is_idle], {}
        for request in queue:
            ids = list(request.ids)
            for count in range(min(right + wrong, request.limit - len(ids) - 1)):
                ids.append(next_token(ids) ^ (count >= right))
            guesses[request] = ids[len(request.ids) :]
        self.scheduler.keep(self.live)
        pieces = self.scheduler.plan(queue, guesses)
        assert [piece.request for piece in pieces[:1]] == queue[:1], "the earliest always gets on"
        assert len(pieces) <= BATCH
        self.memory.run([(piece.table, piece.request.ids[: piece.start], piece.ids) for piece in pieces])
        for piece in [] if is_cut_short else pieces:
            ids = piece.request.ids
            while len(ids) <= piece.end and ids[piece.start :] == piece.ids[: len(ids) - piece.start]:
                ids.append(next_token(ids))
            self.scheduler.settle(piece)

    @invariant()
    def no_page_is_lost(self):
        self.memory.assert_counted([seat.table for seat in self.scheduler._seats.values()])

    def teardown(self):
        for request in getattr(self, "requests", []):
            request.horizon = 99
            for _ in range(60):
                if not request.is_over:
                    self.step()
            assert request.is_over
        if hasattr(self, "requests"):
            self.scheduler.keep([])
            self.memory.assert_counted([])


class Forks(RuleBasedStateMachine):
    """Tables as a Sequence uses them."""

    @initialize(kinds=KINDS)
    def start(self, kinds):
        self.cache = new_cache(*kinds, pages=10**6, slots=10**6)
        self.memory, self.ids = Memory(self.cache), {self.cache.new_table(): []}

    def picked(self, pick):
        return list(self.ids)[pick % len(self.ids)]

    @rule(pick=PICK, tokens=TOKENS, snapshots=st.booleans(), is_cut_short=st.booleans())
    def feed(self, pick, tokens, snapshots, is_cut_short):
        table = self.picked(pick)
        self.cache.rewind(table, len(self.ids[table]))
        ids = self.ids[table] + tokens
        while new := ids[table.length : table.length + CHUNK]:
            if snapshots:
                self.cache.snapshot(table)
            assert self.cache.reserve(table, len(new))
            self.memory.run([(table, ids[: table.length], new)])
            if is_cut_short and table.length + len(new) == len(ids):
                return
            self.cache.advance(table, len(new))
        self.ids[table] = ids

    @rule(pick=PICK, back=st.integers(0, 20))
    def truncate(self, pick, back):
        del self.ids[self.picked(pick)][-back or 10**6 :]

    @rule(pick=PICK)
    def fork(self, pick):
        table = self.picked(pick)
        self.ids[self.cache.fork(table)] = list(self.ids[table])

    @precondition(lambda self: len(self.ids) > 1)
    @rule(pick=PICK)
    def drop(self, pick):
        self.cache.clear(table := self.picked(pick))
        del self.ids[table]

    @invariant()
    def no_page_is_lost(self):
        self.memory.assert_counted(self.ids)


TestRequests, TestForks = Requests.TestCase, Forks.TestCase
TestRequests.settings, TestForks.settings = SETTINGS, settings(SETTINGS, max_examples=40)


def test_the_least_recently_used_page_goes_first():
    pool = Pool(Size(3, 3))
    pages = [pool.take() for _ in range(3)]
    for page in pages:
        pool.label(page, Label(b"", (page,)))
        pool.release(page)
    pool.release(pool.share(pages[0]))
    assert [pool.take() for _ in range(2)] == pages[1:]
    assert pool.after(b"") == {(pages[0],): pages[0]}


def test_a_pool_does_not_grow_for_more_cached_pages_than_it_retains():
    pool = Pool(Size(100, 5))
    for number in range(50):
        pool.label(page := pool.take(), Label(b"", (number,)))
        pool.release(page)
    assert (pool.extent, pool.cached) == (5, 5)


def test_snapshots_are_few_and_thin_out_with_age():
    cache = new_cache((), True, 0)
    table = cache.new_table()
    for _ in range(150):
        cache.snapshot(table)
        assert cache.reserve(table, CHUNK)
        cache.advance(table, CHUNK)
        assert cache.slots.extent <= 1 + MOST_SNAPSHOTS
    oldest, *_, newest = sorted(table.snapshots)
    assert (table.length - newest, table.length - oldest > 8 * CHUNK) == (CHUNK, True)


def test_a_long_prompt_runs_in_pieces_beside_those_that_decode():
    scheduler = Scheduler(new_cache((None,), False, 20), BATCH, beside_decoding=3)
    decoding, long = Request([0], 99), Request([1] * 8, 99)

    def step(*queue):
        pieces = scheduler.plan(queue, {})
        for piece in pieces:
            piece.request.ids += [0] * (piece.end == len(piece.request.ids))
            scheduler.settle(piece)
        return [len(piece.ids) for piece in pieces]

    step(decoding)
    assert [step(decoding, long) for _ in range(4)] == [[1, 3], [1, 3], [1, 2], [1, 1]]
