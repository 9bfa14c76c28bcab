"""Runs the decoder for a few sequences: many tokens eagerly, in chunks, and one token each as a graph."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32, int32
from wootz.core.memory import require_memory
from wootz.llm.cache import Batch, KVCache, Span
from wootz.llm.decoder import Decoder

CHUNK = 512  # the most tokens in a pass


def require_fit(decoder: Decoder, tokens: int, logits: int) -> None:
    """For a KV cache of so many tokens, and so many rows of logits. A GPU reports for itself what does not fit."""
    c, is_here = decoder.config, decoder.device == "cpu"
    cache = 2 * c.layers * tokens * c.kv_heads * c.head_dim * decoder.kv_dtype.itemsize
    needed = 4 * logits * c.vocab_size + (decoder.weights.least_bytes + cache) * is_here
    require_memory(f"the model with {tokens:,} tokens in its cache", needed)


class Engine:
    """The cache and buffers of one request, for sequences that grow to at most `capacities` tokens."""

    def __init__(self, decoder: Decoder, capacities: Sequence[int]) -> None:
        self.decoder = decoder
        self.cache = KVCache(decoder.config, capacities, decoder.kv_dtype, decoder.device)
        self.buffers = decoder.buffers(max(len(capacities), min(CHUNK, sum(capacities))))

    def new_logits(self, rows: int) -> Array:
        return wz.zeros((rows, self.decoder.config.vocab_size), float32, self.decoder.device)

    def prefill(self, prompts: Sequence[list[int]], start: int = 0, *, all_logits: bool = False) -> Array:
        """Feed each sequence its ids from position `start`. Gives the logits of each one's last, or all."""
        logits = self.new_logits(sum(map(len, prompts)) if all_logits else len(prompts))
        done = 0
        for spans in _passes(prompts, start):
            batch = self.cache.batch(spans).on(self.decoder.device)
            ends = zip(spans, itertools.accumulate(len(span.ids) for span in spans), strict=True)
            lasts = [end - 1 for (row, at, ids), end in ends if at + len(ids) == start + len(prompts[row])]
            wanted, count = (None, len(batch.ids)) if all_logits else (lasts, len(lasts))
            self.decoder.forward(batch, self.cache, self.buffers, logits[done : done + count], wanted)
            done += count
        return logits


def _passes(prompts: Sequence[list[int]], start: int) -> Iterator[list[Span]]:
    """Share passes among prompts. A prompt is cut where it would be alone, since the cuts affect its bits."""
    spans: list[Span] = []
    for row, prompt in enumerate(prompts):
        for offset in range(0, len(prompt), CHUNK):
            span = Span(row, start + offset, prompt[offset : offset + CHUNK])
            if sum(len(other.ids) for other in spans) + len(span.ids) > CHUNK:
                yield spans
                spans = []
            spans.append(span)
    yield spans


class Step:
    """A recorded pass over one token of each sequence in the cache. `then(logits)` is recorded after it."""

    def __init__(self, engine: Engine, then: Callable[[Array], Array] = lambda logits: logits) -> None:
        self._cache = cache = engine.cache
        rows = len(cache.page_table)
        ids, positions, slots, kv_lens = np.zeros((4, rows), int32)
        self._batch = Batch(ids, positions, slots, cache.page_table, kv_lens, None)
        logits = engine.new_logits(rows)
        with wz.capture() as self._graph:
            engine.decoder.forward(self._batch, cache, engine.buffers, logits)
            self._result = then(logits)

    def __call__(self, tokens: Sequence[int], at: Sequence[int]) -> Array:
        """Feed each sequence a token at a position. The next call overwrites the result."""
        ids, positions, slots, _, kv_lens, _ = self._batch
        for row, position in enumerate(at):
            ids[row], positions[row], kv_lens[row] = tokens[row], position, position + 1
            slots[row] = self._cache.slot(row, position)
        self._graph.replay()
        return self._result
