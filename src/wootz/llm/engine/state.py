"""The arrays behind a cache's pages, and how many pages a model gets."""

import bisect
import math
import sys

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import DType, float32, int8
from wootz.core.host import usable_memory
from wootz.core.memory import require_memory
from wootz.core.sizes import ceil_div
from wootz.llm.blocks.block import Paged, StateKind, scales_of
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.cache import MOST_SNAPSHOTS, Cache, Layout
from wootz.llm.engine.pool import Pool, Size

PAGE = 64  # tokens
CHUNK = 512  # the most tokens of prompts in a pass
MAX_BATCH = 64  # more requests wait their turn: they would take memory, and gain no speed
_RETAINED_BYTES = 2**30  # by default, of pages that only may be used again; snapshots get half as much
_GPU_BYTES = 2**32  # of a pool, unless one context takes more. wootz does not ask a GPU for its memory.
_FIRST_ON_GPU = 16  # pages. A GPU gives memory at once, where the host gives it when it is written.
_UNSIZED = Layout(PAGE, CHUNK, {}, None)


def _kinds(decoder: Decoder) -> list[StateKind]:
    return [kind for layer in decoder.state_kinds for kind in layer.values()]


def _bytes(decoder: Decoder, kind: StateKind) -> int:
    """Count the bytes of a page or a slot."""
    if not isinstance(kind, Paged):
        return math.prod(kind.shape) * float32.itemsize
    row = kind.dim * decoder.kv_dtype.itemsize + (float32.itemsize if decoder.kv_dtype == int8 else 0)
    return PAGE * kind.heads * row


def state_bytes(decoder: Decoder, tokens: int, slots: int = 1) -> int:
    """Count the state of one sequence."""
    return sum(
        _bytes(decoder, kind) * (_UNSIZED.pages_for(kind.window, tokens) if isinstance(kind, Paged) else slots)
        for kind in _kinds(decoder)
    )


def require_fit(decoder: Decoder, tokens: int, logits: int, slots: int = 1) -> None:
    """Refuse a sequence whose state and rows of logits cannot fit. A GPU reports for itself what does not."""
    needed = logits * decoder.architecture.vocab_size * float32.itemsize
    if decoder.device == "cpu":
        needed += decoder.weights.least_bytes + state_bytes(decoder, tokens, slots)
    require_memory(f"the model with {tokens:,} tokens in its cache", needed)


def _unit_bytes(decoder: Decoder) -> tuple[int, int]:
    """Count the bytes of a page and of a slot, in all layers together."""
    page = sum(_bytes(decoder, kind) for kind in _kinds(decoder) if isinstance(kind, Paged))
    return max(page, 1), sum(_bytes(decoder, kind) for kind in _kinds(decoder) if not isinstance(kind, Paged))


def _layout(decoder: Decoder, pages: Size, slots: Size) -> Layout:
    windows = dict.fromkeys([kind.window for kind in _kinds(decoder) if isinstance(kind, Paged)], pages)
    return Layout(PAGE, CHUNK, windows, slots if _unit_bytes(decoder)[1] else None)


def shared_layout(decoder: Decoder, cache_tokens: int | None, batch: int = MAX_BATCH) -> Layout:
    """Size an engine's pools. By default they hold a whole context if memory does, and more while that is ample."""
    (page_bytes, slot_bytes), context = _unit_bytes(decoder), decoder.architecture.max_context
    room = int(usable_memory()) - decoder.weights.least_bytes
    ample = room // 2 if decoder.device == "cpu" else _GPU_BYTES
    if cache_tokens is not None:
        pages = retained = ceil_div(cache_tokens, PAGE)
    else:
        longest = context
        if decoder.device == "cpu":
            longest = bisect.bisect_right(range(1, context + 1), room, key=lambda n: state_bytes(decoder, n))
        pages = max(1, ceil_div(longest, PAGE), min(batch * ceil_div(context, PAGE), ample // page_bytes))
        retained = min(pages, 2 * ceil_div(context, PAGE), _RETAINED_BYTES // page_bytes)
    snapshots = min(max(_RETAINED_BYTES // 2 // max(slot_bytes, 1), MOST_SNAPSHOTS), MAX_BATCH)
    slots = max(2, min(2 * batch, 2 * pages, ample // 2 // max(slot_bytes, 1)))  # a request that guesses has two
    return _layout(decoder, Size(pages, retained), Size(slots, min(slots, snapshots)))


def require_pool_fit(decoders: list[Decoder], cache_tokens: int) -> None:
    """Refuse pools of this size for a model and any draft, if the host's memory cannot hold them."""
    pages, on_host = ceil_div(cache_tokens, PAGE), [decoder for decoder in decoders if decoder.device == "cpu"]
    needed = sum(decoder.weights.least_bytes + pages * _unit_bytes(decoder)[0] for decoder in on_host)
    require_memory(f"the model with {cache_tokens:,} tokens in its cache", needed)


def own_layout(decoder: Decoder, tokens: int) -> Layout:
    """Give pools without a bound, for sequences that nobody may set back. They begin with room for so many tokens."""
    pages = min(ceil_div(tokens, PAGE), _RETAINED_BYTES // _unit_bytes(decoder)[0])
    return _layout(decoder, Size(sys.maxsize, pages), Size(sys.maxsize, 1 + MOST_SNAPSHOTS))


class Storage:
    """Holds each layer's state. The arrays of a pool grow with it."""

    def __init__(self, decoder: Decoder, cache: Cache) -> None:
        self._decoder, self._cache = decoder, cache
        if decoder.kv_dtype == int8:  # it may come from a pickle, and not from the loader
            decoder.architecture.prepare_int8_cache(decoder.device)
        self.layers: list[dict[str, Array]] = [{} for _ in decoder.state_kinds]
        self.arrays: dict[Pool, dict[tuple[int, str], Array]] = {}  # by layer and name, as they lie in memory
        self._sizes: dict[Pool, int] = {}
        for pool in filter(None, (*cache.pools.values(), cache.slots)):
            first = 2 * pool.retained if decoder.device == "cpu" else min(pool.retained, _FIRST_ON_GPU)
            self._allocate(pool, min(max(first, 1), pool.capacity))

    @property
    def is_outgrown(self) -> bool:
        return any(pool.extent > size for pool, size in self._sizes.items())

    def grow(self) -> None:
        for pool, size in self._sizes.items():
            if pool.extent > size:
                self._allocate(pool, min(pool.capacity, max(2 * size, pool.extent)))

    def make_copies(self) -> None:
        for pool, source, target in self._cache.copies:
            for array in self.arrays[pool].values():
                _copy(None if source is None else array[source], array[target])
        self._cache.copies.clear()

    def _allocate(self, pool: Pool, size: int) -> None:
        arrays = self.arrays.setdefault(pool, {})

        def replace(layer: int, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
            array = wz.zeros((size, *shape), dtype, self._decoder.device)
            if (old := arrays.get((layer, name))) is not None:
                _copy(old, array[: len(old)])
            arrays[layer, name] = array
            return array

        for number, (layer, kinds) in enumerate(zip(self.layers, self._decoder.state_kinds, strict=True)):
            for name, kind in kinds.items():
                if not isinstance(kind, Paged):
                    if pool is self._cache.slots:
                        layer[name] = replace(number, name, kind.shape, float32)
                elif pool is self._cache.pools[kind.window]:
                    parts = {name: (kind.dim, self._decoder.kv_dtype)}
                    if self._decoder.kv_dtype == int8:
                        parts[scales_of(name)] = 1, float32
                    for part, (width, dtype) in parts.items():
                        # Attention streams one head at a time, so each head's share of a page is contiguous.
                        layer[part] = replace(number, part, (kind.heads, PAGE, width), dtype).transpose(0, 2, 1, 3)
        self._sizes[pool] = size


def _copy(source: Array | None, target: Array) -> None:
    """Copy, or without a source write zeros. The op `copy` would take no int8."""
    if isinstance(target, np.ndarray):
        target[...] = 0 if source is None else source
    else:
        target._device.copy(wz.zeros(target.shape, target.dtype, target.device) if source is None else source, target)
