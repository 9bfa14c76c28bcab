"""A problem is what every attention kernel knows of a call."""

import numpy as np

from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import Float, Int, maximum, where

# The running maximum starts here, not at -inf, so that a hidden score less the maximum is never NaN.
LOWEST = float(np.finfo(np.float32).min)


class Problem(Record):
    q: Rows  # [token, head]
    k: Rows  # [page, offset, kv head]
    v: Rows
    out: Rows
    page_table: Rows  # [sequence]; if absent, a sequence's page is its number
    mask: Rows  # [sequence, head, query]
    heads: Int
    kv_heads: Int
    pages: Int
    page_size: Int
    causal: Int
    window: Int
    scale: Float
    softcap: Float  # 0 for none

    def visible(self, query: Int, queries: Int, keys: Int) -> tuple[Int, Int]:
        """Returns the range of keys that a query's position lets it see."""
        end = where(self.causal != 0, maximum(keys - queries + query + 1, 0), keys)
        return maximum(end - self.window, 0), end

    def page(self, sequence: Int, key: Int) -> Int:
        """Returns the page that holds a key, or -1 if the table's entry is out of range, as it may be in a replay."""
        page = self.page_table[sequence].integer(key // self.page_size, sequence)
        return where((page >= 0) & (page < self.pages), page, -1)
