"""A paged KV cache, of floats or of int8 codes with scales, and the write into it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import FLOATS, INDICES, float32, int8
from wootz.core.op import Op
from wootz.core.operand import Input
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.formulas import wide

LARGEST_CODE = 127


def write_kv(
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    slots: Array,
    *,
    k_scales: Array | None = None,
    v_scales: Array | None = None,
    backend: Any = None,
) -> None:
    """Stores `k[T, Hkv, D]` and `v[T, Hkv, Dv]` at `slots[t] = page * page_size + offset`, in the caches' types.

    Slot -1 is skipped. Of tokens with the same slot, the last stays. An int8 cache needs float32 scales
    `[pages, page_size, Hkv, G]`: each run of `D / G` channels is stored as `max|x| / 127` and the rounded quotients.
    """
    run(WRITE_KV, (k, v, k_cache, v_cache, slots, k_scales, v_scales), (), backend)


def cache_inputs(updated: bool) -> dict[str, Input]:
    widths = {"k_cache": "D", "v_cache": "Dv"}
    return {
        name: Input(f"pages, page_size, Hkv, {width}", (*FLOATS, int8), updated=updated)
        for name, width in widths.items()
    }


def scale_inputs(updated: bool) -> dict[str, Input]:
    runs = {"k_scales": "G", "v_scales": "Gv"}
    return {name: Input(f"pages, page_size, Hkv, {count}", (float32,), updated=updated) for name, count in runs.items()}


def check_caches(k_cache: Spec, v_cache: Spec, k_scales: Spec | None, v_scales: Spec | None) -> dict[str, Any]:
    if k_cache.shape[1] == 0:
        raise ValueError(f"k_cache needs a page_size of at least 1, got shape {k_cache.shape}")
    for name, cache, scales in (("k", k_cache, k_scales), ("v", v_cache, v_scales)):
        if scales is None:
            if cache.dtype == int8:
                raise TypeError(f"{name}_cache needs {name}_scales to go with its type int8, got None")
        elif cache.dtype != int8:
            raise TypeError(f"{name}_cache needs type int8 to go with {name}_scales, got {cache.dtype}")
        elif not 0 < scales.shape[3] <= cache.shape[3] or cache.shape[3] % scales.shape[3]:
            wanted = f"a last axis that divides the {cache.shape[3]} channels of {name}_cache"
            raise ValueError(f"{name}_scales needs {wanted}, got shape {scales.shape}")
    return {}


def _check_slots(final: Collection[str], k_cache: HostArray, slots: HostArray) -> None:
    if "slots" in final:
        require.within("slots", slots, -1, k_cache.shape[0] * k_cache.shape[1] - 1, "the slots of k_cache")


def read_tokens(cache: HostArray, scales: HostArray | None, page_row: HostArray, length: int) -> HostArray:
    """Returns the float64 `[length, Hkv, D]` of the sequence on these pages, with NaN for a page out of range."""
    pages = page_row[: ceil_div(length, cache.shape[1])]
    values = formulas.rows(cache, pages)
    if scales is not None:
        values *= formulas.rows(scales, pages).repeat(cache.shape[3] // scales.shape[3], -1)
    return values.reshape(len(pages) * cache.shape[1], *cache.shape[2:])[:length]


def quotients(x: HostArray, runs: int) -> tuple[HostArray, HostArray]:
    """Returns the scales `[..., runs]` of `x[..., D]`, and x divided by them, before its rounding to codes.

    A quotient is 0 where it would not be finite, so a scale of 0, infinity or NaN speaks for its whole run.
    """
    grouped = formulas.rounded(wide(x), float32).reshape(*x.shape[:-1], runs, x.shape[-1] // runs)
    scales = formulas.rounded(np.abs(grouped).max(-1) / LARGEST_CODE, float32)
    divided = np.nan_to_num(formulas.rounded(grouped / scales[..., None], float32), posinf=0, neginf=0)
    return scales, divided.clip(-LARGEST_CODE, LARGEST_CODE).reshape(x.shape)  # a subnormal scale is inexact


def _write_kv(
    k: HostArray,
    v: HostArray,
    k_cache: HostArray,
    v_cache: HostArray,
    slots: HostArray,
    k_scales: HostArray | None,
    v_scales: HostArray | None,
) -> tuple[()]:
    pages, page_size = k_cache.shape[:2]
    for t, slot in enumerate(slots.tolist()):
        if 0 <= slot < pages * page_size:
            place = divmod(slot, page_size)
            for new, cache, scales in ((k, k_cache, k_scales), (v, v_cache, v_scales)):
                if scales is None:
                    cache[place] = formulas.rounded(wide(new[t]), cache.dtype)
                else:
                    scales[place], divided = quotients(new[t], scales.shape[3])
                    cache[place] = np.rint(divided)
    return ()


WRITE_KV = Op(
    write_kv,
    {
        "k": Input("T, Hkv, D"),
        "v": Input("T, Hkv, Dv"),
        **cache_inputs(updated=True),
        "slots": Input("T", INDICES),
        **scale_inputs(updated=True),
    },
    _write_kv,
    check=check_caches,
    check_values=_check_slots,
)
