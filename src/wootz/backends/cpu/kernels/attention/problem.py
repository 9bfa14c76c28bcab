"""A problem is what every attention kernel knows of a call."""

import numpy as np

from wootz.backends.attention import AttentionCall
from wootz.backends.cpu.jit import Record
from wootz.backends.cpu.program import row, rows, variable
from wootz.backends.cpu.simd.arrays import Row, Rows
from wootz.backends.cpu.simd.basics import Float, Int, maximum, where
from wootz.core.spec import Spec

# The running maximum starts here, not at -inf, so that a hidden score less the maximum is never NaN.
LOWEST = float(np.finfo(np.float32).min)
QUAD = 4  # a score is so many sums, and so are a block's weights


class Cache(Record):
    """A cache holds keys or values. Both arrays are `[page, offset, kv head]`."""

    rows: Rows
    scales: Rows  # present if the rows are int8
    has_row_scales: Int  # one for a whole row: it multiplies the key's score or the value's weight, not each code


class Problem(Record):
    q: Rows  # [token, head]
    k: Cache
    v: Cache
    out: Rows
    lse: Rows  # [token]
    sinks: Row
    page_table: Rows  # [sequence]; if absent, a sequence's page is its number
    mask: Rows  # [sequence, head, query]
    heads: Int
    kv_heads: Int
    group: Int  # query heads per KV head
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

    def page(self, sequence: Int, index: Int) -> Int:
        """Returns a sequence's page, or -1 if the table's entry is out of range, as it may be in a replay."""
        page = self.page_table[sequence].integer(index, sequence)
        return where((page >= 0) & (page < self.pages), page, -1)


def has_row_scales(scales: Spec | None) -> bool:
    return scales is not None and scales.shape[-1] == 1


def _cache(cache: Spec, scales: Spec | None) -> Cache:
    return Cache(rows(cache, 3), rows(scales, 3), variable(has_row_scales(scales)))


def describe(call: AttentionCall) -> Problem:
    return Problem(
        q=rows(call.q, 2),
        k=_cache(call.k, call.k_scales),
        v=_cache(call.v, call.v_scales),
        out=rows(call.out, 2),
        lse=rows(call.lse),
        sinks=row(call.sinks),
        page_table=rows(call.page_table),
        mask=rows(call.mask and call.mask.transpose([0, 2, 1, 3]), 3),
        heads=variable(call.heads),
        kv_heads=variable(call.kv_heads),
        group=variable(call.group),
        pages=variable(call.pages),
        page_size=variable(max(1, call.page_size)),
        causal=variable(call.causal),
        window=variable(call.window),
        scale=variable(call.scale),
        softcap=variable(call.softcap),
    )
