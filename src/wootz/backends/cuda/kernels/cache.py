"""This module plans cache.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import Heads, heads, row, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.core.sizes import round_up
from wootz.core.spec import Spec


class Written(NamedTuple):
    source: Heads
    cache: Heads
    scales: Heads
    dim: int
    run: int


def run_of(cache: Spec, scales: Spec | None) -> int:
    """Returns how many channels share a scale, or 0 for a cache of floats."""
    return cache.shape[-1] // scales.shape[-1] if scales else 0


def write_kv(
    program: Program,
    k: Spec,
    v: Spec,
    k_cache: Spec,
    v_cache: Spec,
    slots: Spec,
    k_scales: Spec | None,
    v_scales: Spec | None,
) -> None:
    tokens, count, _ = k.shape
    is_uniform = not k_scales and (k.dtype, k_cache.dtype) == (v.dtype, v_cache.dtype)
    width = vector_width(k, v, k_cache, v_cache) if is_uniform else 1
    kernel = Kernel("cache", "write_kv", (tag(k, width > 1), tag(k_cache, width > 1), width))
    threads = min(256, round_up(count * max(k.shape[-1], v.shape[-1]) // width, WARP))
    both = [
        Written(heads(new), heads(cache), heads(scales), new.shape[-1], run_of(cache, scales))
        for new, cache, scales in ((k, k_cache, k_scales), (v, v_cache, v_scales))
    ]
    program.launch(kernel, tokens, threads, *both, row(slots), tokens, count, *k_cache.shape[:2])
