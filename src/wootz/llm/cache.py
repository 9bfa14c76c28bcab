"""The paged KV cache of a few sequences, and the index arrays that place a pass's tokens in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import DType, int32
from wootz.llm.checkpoint import Config

PAGE = 64  # tokens


class Span(NamedTuple):
    """New tokens of one sequence."""

    row: int  # of the page table
    start: int  # the position of the first
    ids: list[int]


class Batch(NamedTuple):
    """The T tokens of one pass: the spans of B sequences, end to end."""

    ids: Array  # [T]
    positions: Array  # [T]
    slots: Array  # [T]
    page_table: Array  # [B, max_pages]
    kv_lens: Array  # [B]
    q_lens: Array | None  # [B]; None is one each

    def on(self, device: str) -> "Batch":
        """Copied once, or else every layer's eager calls would send their indices again."""
        if device == "cpu":
            return self
        return Batch(*(x if x is None else wz.copy(x, out=wz.zeros(x.shape, x.dtype, device)) for x in self))


class KVCache:
    """Room for sequences of the given lengths. Pages go out in order, and take memory once written."""

    def __init__(self, config: Config, capacities: Sequence[int], dtype: DType, device: str) -> None:
        pages = [-(-capacity // PAGE) for capacity in capacities]

        def pool() -> Array:
            # Attention streams one head at a time, so each head's share of a page is contiguous.
            shape = (sum(pages), config.kv_heads, PAGE, config.head_dim)
            return wz.zeros(shape, dtype, device).transpose(0, 2, 1, 3)

        self.layers = [(pool(), pool()) for _ in range(config.layers)]
        self.page_table = np.full((len(pages), max(pages)), -1, int32)
        self._free = list(reversed(range(sum(pages))))

    def slot(self, row: int, position: int) -> int:
        """Where a sequence keeps this position. It takes a page if it has none there."""
        index, offset = divmod(position, PAGE)
        page = self.page_table.item(row, index)
        if page < 0:
            page = self.page_table[row, index] = self._free.pop()
        return page * PAGE + offset

    def batch(self, spans: Sequence[Span]) -> Batch:
        """For spans of consecutive rows."""
        places = [(row, start + offset) for row, start, ids in spans for offset in range(len(ids))]
        return Batch(
            ids=np.array([token for span in spans for token in span.ids], int32),
            positions=np.array([position for _, position in places], int32),
            slots=np.array([self.slot(*place) for place in places], int32),
            page_table=self.page_table[spans[0].row : spans[-1].row + 1],
            kv_lens=np.array([span.start + len(span.ids) for span in spans], int32),
            q_lens=np.array([len(span.ids) for span in spans], int32),
        )

    def keep(self, rows: list[int]) -> None:
        """These sequences become rows 0, 1 and so on. The pages of the others are used next."""
        released = np.delete(self.page_table, rows, axis=0)
        self._free += released[released >= 0].tolist()
        self.page_table = self.page_table[rows]
