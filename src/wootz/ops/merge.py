"""Joins the results of attention over two sets of keys."""

from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.dispatch.calls import run
from wootz.ops.formulas import wide


def merge_attention(
    out_a: Array,
    lse_a: Array,
    out_b: Array,
    lse_b: Array,
    *,
    out: Array | None = None,
    lse: Array | None = None,
    backend: Any = None,
) -> tuple[Array, Array]:
    """Returns `(out, lse)` over the keys of two results `[..., Dv]` and `[...]`, which share no key and no sink.

    A result whose lse is -inf has no effect, whatever its `out` holds.
    """
    return run(MERGE_ATTENTION, (out_a, lse_a, out_b, lse_b, out, lse), (), backend)


def _merge_attention(
    out_a: HostArray, lse_a: HostArray, out_b: HostArray, lse_b: HostArray
) -> tuple[HostArray, HostArray]:
    logs, outs = np.stack([wide(lse_a), wide(lse_b)])[..., None], np.stack([wide(out_a), wide(out_b)])
    is_empty, top = logs == -np.inf, logs.max(0)
    weights = np.where(is_empty, 0, np.exp(logs - top))
    total = weights.sum(0)
    return np.where(is_empty, 0, outs * (weights / total)).sum(0), (top + np.log(total))[..., 0]


MERGE_ATTENTION = Op(
    merge_attention,
    {
        "out_a": Input("..., Dv", in_place=True),
        "lse_a": Input("...", in_place=True),
        "out_b": Input("..., Dv", in_place=True),
        "lse_b": Input("...", in_place=True),
        "out": Output("..., Dv"),
        "lse": Output("...", dtype=float32, converts=False),
    },
    _merge_attention,
)
