"""Feeds tokens to the decoder: many of them eagerly, and a few of each sequence as a graph."""

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32, int32
from wootz.core.sizes import ceil_div
from wootz.llm.blocks.block import Batch, Buffers, Placement, Wanted
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.cache import ABSENT, Cache, Layout, Table
from wootz.llm.engine.sampler import Draw, Sampler, options_of
from wootz.llm.engine.state import CHUNK, PAGE, Storage

MOST_REPLAYED = 16  # tokens of one sequence; the calls of a longer pass cost little beside its work
_MOST_GRAPHS = 96
_NARROWEST = 16  # entries of a page table. Its width doubles from there, so a graph lasts long.


class Span(NamedTuple):
    """New tokens of one sequence, whose table has the pages for them."""

    table: Table
    start: int  # the position of the first
    ids: list[int]
    wanted: int  # so many of the last ones give logits

    @property
    def end(self) -> int:
        return self.start + len(self.ids)


class Output(NamedTuple):
    logits: Array  # [wanted, vocab], on the device. The next pass may overwrite them.
    tokens: list[int]  # one for each draw
    seconds: float | None  # of a graph that had run before


class _Shape(NamedTuple):
    sequences: int
    tokens: int
    width: int  # of the page tables
    options: tuple[str, ...] | None  # of the sampler, if there is one


class _Step(NamedTuple):
    graph: wz.Graph
    batch: Batch
    sampler: Sampler | None
    logits: Array
    tokens: Array | None


class Runner:
    """A cache with its arrays, and the passes over it, of up to `capacity` tokens.

    Whoever changes the cache clears `is_sound` until that is done, and starts a new runner on finding it cleared: an
    interrupt may have fallen between any two lines. It is set while a pass runs, where nearly all of them fall.
    """

    def __init__(self, decoder: Decoder, layout: Layout, capacity: int = CHUNK) -> None:
        self.decoder, self.cache = decoder, Cache(layout)
        self.storage = Storage(decoder, self.cache)
        self.is_sound = True
        self._buffers = Buffers(capacity, decoder.dtype, decoder.device)
        self._widest = ceil_div(decoder.architecture.max_context, PAGE)
        self._steps: dict[_Shape, _Step] = {}  # the least recently used first
        self._logits: dict[int, Array] = {}  # which the graphs share, by their number of rows

    def run(self, spans: Sequence[Span], draws: Sequence[Draw] | None = None, *, may_record: bool = True) -> Output:
        """Run a pass. With a draw for each row of logits, it gives their tokens too."""
        self.prepare_storage()
        was_sound, self.is_sound = self.is_sound, True
        shape, seconds = self._shape(spans, draws), None
        if may_record and _is_short(spans):
            # A graph that is in use is out of reach, in case another thread forks.
            is_new, step = shape not in self._steps, self._steps.pop(shape, None) or self._record(shape)
            start = time.perf_counter()
            self._fill(step.batch, spans)
            if step.sampler and draws:
                step.sampler.fill(draws)
            step.graph.replay()
            logits, tokens = step.logits, _as_list(step.tokens)
            seconds = None if is_new else time.perf_counter() - start
            self._keep(shape, step)
        else:
            logits, drawn = self._eagerly(spans, draws)
            tokens = _as_list(drawn)
        self.is_sound = was_sound
        return Output(logits, tokens, seconds)

    def feed(self, table: Table, ids: list[int], wanted: int, *, may_record: bool = True) -> Array:
        """Add up to a chunk of tokens to a table, in a cache without a bound."""
        self.cache.reserve(table, len(ids))
        logits = self.run([Span(table, table.length, ids, wanted)], may_record=may_record).logits
        self.cache.advance(table, len(ids))
        return logits

    def rehearse(self, lengths: Sequence[int], wanted: int, draws: Sequence[Draw]) -> None:
        """Load or compile the kernels of a pass over so many tokens of each sequence, without running it."""
        tables = [Table({window: [0] * (1 + length // PAGE) for window in self.cache.pools}) for length in lengths]
        spans = [Span(table, 0, [0] * length, wanted) for table, length in zip(tables, lengths, strict=True)]
        if not _is_short(spans):
            with wz.capture():
                self._eagerly(spans, draws)
        elif (shape := self._shape(spans, draws)) not in self._steps:
            self._keep(shape, self._record(shape))

    def prepare_storage(self) -> None:
        """Bring the arrays up to what the cache says of them."""
        if self.storage.is_outgrown:
            self._steps.clear()  # they hold the old arrays
            self.storage.grow()
        self.storage.make_copies()

    def new_logits(self, rows: int) -> Array:
        return wz.zeros((rows, self.decoder.architecture.vocab_size), float32, self.decoder.device)

    def forward(self, batch: Batch, logits: Array, wanted: Wanted | None = None) -> None:
        self.decoder.forward(batch, self.storage.layers, self._buffers, logits, wanted)

    def batch(self, spans: Sequence[Span]) -> Batch:
        """Make the index arrays of a pass, on the device: else each layer's eager calls would send them again."""
        batch = self._empty_batch(self._shape(spans, None))
        self._fill(batch, spans)
        if self.decoder.device == "cpu":
            return batch

        def sent(array: HostArray) -> Array:
            # `to_device` would wait for the copy, which a capture does not allow.
            return wz.copy(array, out=wz.zeros(array.shape, int32, self.decoder.device))

        placements = {window: Placement(*map(sent, arrays)) for window, arrays in batch.placements.items()}
        q_lens = None if batch.q_lens is None else sent(batch.q_lens)
        ids, positions, kv_lens, sequences = map(sent, (batch.ids, batch.positions, batch.kv_lens, batch.sequences))
        return Batch(ids, positions, placements, kv_lens, q_lens, sequences)

    def _eagerly(self, spans: Sequence[Span], draws: Sequence[Draw] | None) -> tuple[Array, Array | None]:
        ends = itertools.accumulate(len(span.ids) for span in spans)
        rows = [row for end, span in zip(ends, spans, strict=True) for row in range(end - span.wanted, end)]
        batch, logits, wanted = self.batch(spans), self.new_logits(len(rows)), None
        if len(rows) < len(batch.ids):
            lasts = [Span(s.table, s.end - s.wanted, s.ids[-s.wanted :], s.wanted) for s in spans if s.wanted]
            wanted = Wanted(rows, self.batch(lasts))
        self.forward(batch, logits, wanted)
        if not draws:
            return logits, None
        sampler = Sampler(options_of(draws), len(rows), self._shape(spans, None).width * PAGE)
        sampler.fill(draws)
        return logits, sampler(logits)

    def _record(self, shape: _Shape) -> _Step:
        if (rows := _power_of_two(shape.tokens)) not in self._logits:
            self._logits[rows] = self.new_logits(rows)
        batch, logits = self._empty_batch(shape), self._logits[rows][: shape.tokens]
        sampler = None if shape.options is None else Sampler(shape.options, shape.tokens, shape.width * PAGE)
        with wz.capture() as graph:
            self.forward(batch, logits)
            tokens = sampler(logits) if sampler else None
        return _Step(graph, batch, sampler, logits, tokens)

    def _keep(self, shape: _Shape, step: _Step) -> None:
        if len(self._steps) >= _MOST_GRAPHS:
            del self._steps[next(iter(self._steps))]
        self._steps[shape] = step

    def _shape(self, spans: Sequence[Span], draws: Sequence[Draw] | None) -> _Shape:
        tokens = longest = 0
        for _, start, ids, _ in spans:
            tokens, longest = tokens + len(ids), max(longest, start + len(ids))
        width = min(_power_of_two(max(_NARROWEST, pages := ceil_div(longest, PAGE))), max(pages, self._widest))
        return _Shape(len(spans), tokens, width, options_of(draws) if draws else None)

    def _empty_batch(self, shape: _Shape) -> Batch:
        sequences, tokens, width, _ = shape
        return Batch(
            ids=np.zeros(tokens, int32),
            positions=np.zeros(tokens, int32),
            placements={
                window: Placement(np.zeros(tokens, int32), np.full((sequences, width), ABSENT, int32))
                for window in self.cache.pools
            },
            kv_lens=np.zeros(sequences, int32),
            q_lens=None if tokens == sequences else np.zeros(sequences, int32),
            sequences=np.zeros(sequences, int32),
        )

    def _fill(self, batch: Batch, spans: Sequence[Span]) -> None:
        first = 0
        for row, (table, start, ids, _) in enumerate(spans):
            batch.kv_lens[row], batch.sequences[row] = start + len(ids), table.slot or 0
            # For a token or a few, this is several times faster than assigning slices.
            for index, token in enumerate(ids, first):
                batch.ids[index], batch.positions[index] = token, start + index - first
            if batch.q_lens is not None:
                batch.q_lens[row] = len(ids)
            for window, (slots, page_table) in batch.placements.items():
                pages = table.pages[window][: page_table.shape[1]]
                page_table[row, : len(pages)] = pages
                for index, position in enumerate(range(start, start + len(ids)), first):
                    slots[index] = pages[position // PAGE] * PAGE + position % PAGE
            first += len(ids)


def _is_short(spans: Sequence[Span]) -> bool:
    return all(span.wanted == len(span.ids) <= MOST_REPLAYED for span in spans)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _as_list(tokens: Array | None) -> list[int]:
    """Even on the host it asks `to_numpy`, which refuses the zeros that a caller's capture would give."""
    return [] if tokens is None else wz.to_numpy(tokens).tolist()
