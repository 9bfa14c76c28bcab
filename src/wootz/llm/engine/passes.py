"""Feeds tokens to the decoder: many of them eagerly, in chunks, and a few of each sequence as a graph."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32, int32
from wootz.core.memory import require_memory
from wootz.llm.blocks.block import Batch, Buffers, Placement, Wanted
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.snapshots import Snapshots
from wootz.llm.engine.state import CHUNK, Cache, Span, state_bytes


def require_fit(decoder: Decoder, tokens: int, logits: int, sequences: int = 1) -> None:
    """Refuse a request whose cache and rows of logits cannot fit. A GPU reports for itself what does not."""
    needed = logits * decoder.architecture.vocab_size * float32.itemsize
    if decoder.device == "cpu":
        needed += decoder.weights.least_bytes + state_bytes(decoder, sequences, tokens)
    require_memory(f"the model with {tokens:,} tokens in its cache", needed)


class Engine:
    """The cache and buffers of one request, for sequences that grow to at most `capacities` tokens."""

    def __init__(self, decoder: Decoder, capacities: Sequence[int]) -> None:
        self.decoder = decoder
        self.cache = Cache(decoder, capacities)
        self.snapshots: Snapshots | None = None  # for an engine of one sequence that may be cut back
        self.buffers = Buffers(max(len(capacities), min(CHUNK, sum(capacities))), decoder.dtype, decoder.device)

    def new_logits(self, rows: int) -> Array:
        return wz.zeros((rows, self.decoder.architecture.vocab_size), float32, self.decoder.device)

    def forward(self, batch: Batch, logits: Array, wanted: Wanted | None = None) -> None:
        self.decoder.forward(batch, self.cache.layers, self.buffers, logits, wanted)

    def prefill(self, prompts: Sequence[list[int]], start: int = 0, *, all_logits: bool = False) -> Array:
        """Feed each sequence its ids from position `start`. Gives the logits of each one's last, or all."""
        logits = self.new_logits(sum(map(len, prompts)) if all_logits else len(prompts))
        lengths, done = [start + len(prompt) for prompt in prompts], 0
        for spans in _passes(prompts, start):
            if self.snapshots:
                self.snapshots.before_pass(spans[0].start, len(spans[0].ids))
            batch = self.cache.batch(spans)
            wanted = None if all_logits else self._last_tokens(spans, lengths)
            count = len(wanted.rows) if wanted else len(batch.ids)
            self.forward(batch, logits[done : done + count], wanted)
            done += count
        return logits

    def _last_tokens(self, spans: list[Span], lengths: list[int]) -> Wanted:
        """Find the tokens of a pass that bring their sequence to its length."""
        ends = itertools.accumulate(len(span.ids) for span in spans)
        final = {end - 1: span for end, span in zip(ends, spans, strict=True) if span.end == lengths[span.row]}
        lasts = [Span(span.row, span.end - 1, span.ids[-1:]) for span in final.values()]
        return Wanted(list(final), self.cache.batch(lasts))


def _passes(prompts: Sequence[list[int]], start: int) -> Iterator[list[Span]]:
    """Fill passes with the prompts, end to end."""
    spans: list[Span] = []
    room = CHUNK
    for row, prompt in enumerate(prompts):
        offset = 0
        while offset < len(prompt):
            if not room:
                yield spans
                spans, room = [], CHUNK
            ids = prompt[offset : offset + room]
            spans.append(Span(row, start + offset, ids))
            offset, room = offset + len(ids), room - len(ids)
    yield spans


class Step:
    """A recorded pass over `count` tokens of each sequence in the cache. `then(logits)` is recorded after it."""

    def __init__(self, engine: Engine, then: Callable[[Array], Array] = lambda logits: logits, count: int = 1) -> None:
        self._cache, self._count = engine.cache, count
        rows = len(self._cache.sequences)
        tokens = rows * count
        self._batch = Batch(
            ids=np.zeros(tokens, int32),
            positions=np.zeros(tokens, int32),
            placements={
                window: Placement(np.zeros(tokens, int32), table) for window, table in self._cache.page_tables.items()
            },
            kv_lens=np.zeros(rows, int32),
            q_lens=None if count == 1 else np.full(rows, count, int32),
            sequences=self._cache.sequences,
        )
        logits = engine.new_logits(tokens)
        with wz.capture() as self._graph:
            engine.forward(self._batch, logits)
            self._result = then(logits)

    def __call__(self, tokens: Sequence[int], at: Sequence[int]) -> Array:
        """Feed the sequences their tokens, which lie end to end, from these positions on.

        The next call overwrites the result.
        """
        batch = self._batch
        for index, token in enumerate(tokens):
            row, offset = divmod(index, self._count)
            position = at[row] + offset
            batch.ids[index], batch.positions[index], batch.kv_lens[row] = token, position, position + 1
            for window, placement in batch.placements.items():
                placement.slots[index] = self._cache.slot(window, row, position)
        self._graph.replay()
        return self._result
