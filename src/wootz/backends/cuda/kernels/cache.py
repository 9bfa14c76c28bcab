"""This module plans cache.cu."""

from wootz.backends.cuda.arguments import heads, row, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.core.sizes import round_up
from wootz.core.spec import Spec


def write_kv(
    program: Program, k: Spec, v: Spec, k_cache: Spec, v_cache: Spec, slots: Spec, **absent_scales: None
) -> None:
    arrays, (tokens, count, dim) = (k, v, k_cache, v_cache), k.shape
    width = vector_width(*arrays) if (k.dtype, k_cache.dtype) == (v.dtype, v_cache.dtype) else 1
    kernel = Kernel("cache", "write_kv", (tag(k, width > 1), tag(k_cache, width > 1), width))
    threads = min(256, round_up(count * dim // width, WARP))
    program.launch(kernel, tokens, threads, *map(heads, arrays), row(slots), *k.shape, *k_cache.shape[:2])
