"""This module plans merge.cu."""

from wootz.backends.cuda.arguments import rows, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.sizes import power_of_two
from wootz.core.spec import Spec


def merge_attention(program: Program, out_a: Spec, lse_a: Spec, out_b: Spec, lse_b: Spec, out: Spec, lse: Spec) -> None:
    width = vector_width(out_a, out_b, out) if out_a.dtype == out_b.dtype == out.dtype else 1
    arrays = out_a, lse_a.expand_last(), out_b, lse_b.expand_last(), out, lse.expand_last()
    kernel, dim = Kernel("merge", "merge_attention", (tag(out, width > 1), width)), out.shape[-1]
    program.launch_teams(kernel, lse.size, min(WARP, power_of_two(dim // width)), *map(rows, arrays), lse.size, dim)
