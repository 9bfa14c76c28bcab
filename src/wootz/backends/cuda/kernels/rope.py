"""This module plans rope.cu."""

from wootz.backends.cuda.arguments import rows, tag, vector_width
from wootz.backends.cuda.program import Kernel, Program
from wootz.backends.sizes import count_rows, has_vectors
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec


def rope(program: Program, x: Spec, cos: Spec, sin: Spec, positions: Spec, out: Spec, interleaved: bool) -> None:
    (max_positions, pairs), heads, dim = cos.shape, count_rows(x), x.shape[-1]
    width = vector_width(x, out)
    width = width if cos.dtype == sin.dtype and has_vectors(width, cos, sin) else 1
    kernel = Kernel("rope", "rope", (*(tag(spec, width > 1) for spec in (x, cos, out)), width, interleaved))
    of_heads = positions.expand_last().broadcast_to(x.shape[:-1]).expand_last()
    arrays = map(rows, (x, cos, sin, of_heads, out))
    program.launch_threads(kernel, heads * ceil_div(dim, 2 * width), *arrays, heads, dim, pairs, max_positions)
