"""This is `merge_attention`. An item is a row."""

import math

from wootz.backends.cpu.isa import LANES
from wootz.backends.cpu.jit import routine, traced
from wootz.backends.cpu.jit.tile import Tile
from wootz.backends.cpu.program import Program, are_fast, per_row, rows
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import PAIR, VECTOR, fma, maximum, to_float32, where, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative, log
from wootz.backends.cpu.simd.memory import Pointer, spilled
from wootz.core.spec import Spec

_STEP = PAIR.width


@traced
def _shares(log_a: Tile, log_b: Tile) -> tuple[Pointer, Pointer, Pointer]:
    """Returns each side's share of the sum, and the sum's logarithm."""
    top = maximum(log_a, log_b)
    a, b = (where(side == -math.inf, 0.0, exp_of_negative(side - top)) for side in (log_a, log_b))
    return spilled(a / (a + b)), spilled(b / (a + b)), spilled(top + log(a + b))


@routine
def _merge(first: int, last: int, out_a: Rows, lse_a: Rows, out_b: Rows, lse_b: Rows, out: Rows, lse: Rows) -> None:
    logs_a, logs_b = spilled(zeros(VECTOR)), spilled(zeros(VECTOR))
    for start in range(first, last, LANES):  # a row's shares take longer than its values, so rows share a vector
        count = min(LANES, last - start)
        for i in range(count):
            logs_a[i], logs_b[i] = to_float32(lse_a[start + i].number(0)), to_float32(lse_b[start + i].number(0))
        shares_a, shares_b, logs = _shares(logs_a.load(0, VECTOR), logs_b.load(0, VECTOR))
        for i in range(count):
            a, b, merged = out_a[start + i], out_b[start + i], out[start + i]
            has_a, has_b, share_a, share_b = logs_a[i] != -math.inf, logs_b[i] != -math.inf, shares_a[i], shares_b[i]
            for c in range(0, merged.size, _STEP):
                sums = a.load(c, PAIR) * share_a if has_a else zeros(PAIR)
                merged.store(c, fma(b.load(c, PAIR), share_b, sums) if has_b else sums)
            lse[start + i].set_float32(0, logs[i])


def merge_attention(program: Program, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec, out: Spec, lse: Spec) -> None:
    fast, sides = are_fast(out_a, out_b, out, tile=_STEP), ((out_a, lse_a), (out_b, lse_b), (out, lse))
    pairs = ((rows(values, fast=fast), per_row(logs, lse.shape)) for values, logs in sides)
    program.launch(_merge, lse.size, 12 * out.shape[-1] + 64, *(array for pair in pairs for array in pair))
