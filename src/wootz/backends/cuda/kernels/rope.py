"""This module plans rope.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import Rows, rows, tag, vector_width
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import count_rows, has_vectors
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec


class Rotation(NamedTuple):
    xs: Rows
    cosines: Rows
    sines: Rows
    positions: Rows
    outs: Rows
    heads: int
    dim: int
    pairs: int
    max_positions: int


def rope(program: Program, x: Spec, cos: Spec, sin: Spec, positions: Spec, out: Spec, interleaved: bool) -> None:
    (max_positions, pairs), heads, dim = cos.shape, count_rows(x), x.shape[-1]
    width = vector_width(x, out)
    width = width if cos.dtype == sin.dtype and has_vectors(width, cos, sin) else 1
    kernel = Kernel("rope", "rope", (*(tag(spec, width > 1) for spec in (x, cos, out)), width, interleaved))
    of_heads = positions.expand_last().broadcast_to(x.shape[:-1]).expand_last()
    rotation = Rotation(rows(x), rows(cos), rows(sin), rows(of_heads), rows(out), heads, dim, pairs, max_positions)
    program.launch_threads(kernel, heads * ceil_div(dim, 2 * width), rotation)
