"""This is `write_kv`. An item is a head, so that of two tokens with one slot, the same thread writes both, in order."""

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.program import Program, per_row, rows
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.rowwise import copy_row
from wootz.core.spec import Spec


@routine
def _write_kv(
    first: int,
    last: int,
    k: Rows,
    v: Rows,
    k_cache: Rows,
    v_cache: Rows,
    slots: Rows,
    tokens: int,
    pages: int,
    page_size: int,
) -> None:
    for token in range(tokens):
        slot = slots[token].integer(0)
        if 0 <= slot < pages * page_size:
            page, offset = slot // page_size, slot % page_size
            for head in range(first, last):
                copy_row(k[token, head], k_cache[page, offset, head])
                copy_row(v[token, head], v_cache[page, offset, head])


def write_kv(program: Program, k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec) -> None:
    tokens, heads, dim = k.shape
    arrays = rows(k, 2), rows(v, 2), rows(k_cache, 3), rows(v_cache, 3), per_row(slots, slots.shape)
    program.launch(_write_kv, heads, 8 * tokens * dim, *arrays, tokens, *k_cache.shape[:2])
