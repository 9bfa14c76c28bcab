"""This is `merge_attention`. An item is a row."""

import math

from wootz.backends.cpu.jit import routine
from wootz.backends.cpu.program import Program, per_row, rows
from wootz.backends.cpu.simd.arrays import Rows
from wootz.backends.cpu.simd.basics import PAIR, VECTOR, fma, full, maximum, to_float32, zeros
from wootz.backends.cpu.simd.functions import exp_of_negative
from wootz.core.spec import Spec

_STEP = PAIR.width


@routine
def _merge(first: int, last: int, out_a: Rows, lse_a: Rows, out_b: Rows, lse_b: Rows, out: Rows, lse: Rows) -> None:
    for r in range(first, last):
        log_a, log_b = to_float32(lse_a[r].number(0)), to_float32(lse_b[r].number(0))
        has_a, has_b, top = log_a != -math.inf, log_b != -math.inf, maximum(log_a, log_b)
        weight_a = exp_of_negative(log_a - top) if has_a else 0.0
        weight_b = exp_of_negative(log_b - top) if has_b else 0.0
        total = weight_a + weight_b
        a, b, merged = out_a[r], out_b[r], out[r]
        for c in range(0, merged.size, _STEP):
            sums = a.load(c, PAIR) * (weight_a / total) if has_a else zeros(PAIR)
            merged.store(c, fma(b.load(c, PAIR), weight_b / total, sums) if has_b else sums)
        lse[r].store(0, full(VECTOR, top + math.log(total)))


def merge_attention(program: Program, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec, out: Spec, lse: Spec) -> None:
    pairs = ((rows(values), per_row(log, lse.shape)) for values, log in ((out_a, lse_a), (out_b, lse_b), (out, lse)))
    program.launch(_merge, lse.size, 12 * out.shape[-1] + 256, *(array for pair in pairs for array in pair))
