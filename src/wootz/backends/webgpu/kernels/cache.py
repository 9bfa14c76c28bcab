"""This module plans cache.wgsl."""

import contextlib
from typing import Any

from wootz.backends.webgpu.program import Program
from wootz.core.spec import Spec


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
    (tokens, heads, _), (pages, page_size, *_) = k.shape, k_cache.shape
    arguments: dict[str, Any] = {
        "tokens": tokens,
        "heads": heads,
        "page_size": page_size,
        "capacity": pages * page_size,
    }
    k_run, v_run = run_of(k_cache, k_scales), run_of(v_cache, v_scales)
    with contextlib.ExitStack() as outputs:
        for name, new, cache, scales in (("k", k, k_cache, k_scales), ("v", v, v_cache, v_scales)):
            arguments |= {
                name: program.vectors(new, merges_axes=False),
                f"{name}_width": new.shape[-1],
                f"{name}_cache": outputs.enter_context(program.writing(cache, merges_axes=False, keeps=True)),
                f"{name}_scales": outputs.enter_context(program.writing_numbers(scales, merges_axes=False, keeps=True)),
            }
        turns = (tokens + 4 * heads * (k.shape[-1] + v.shape[-1])) // 64 + k_run + v_run + 64
        program.dispatch(
            "cache", tokens, 64, arguments | {"slots": program.numbers(slots)}, turns, k_run=k_run, v_run=v_run
        )
