"""Rotary position embedding."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, float64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require


def rope(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array,
    *,
    interleaved: bool = False,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Rotate pairs of channels of `x[..., H, D]`: `(a, b)` becomes `(a cos - b sin, b cos + a sin)`.

    `cos` and `sin` are `[max_positions, R]`, and `positions` broadcasts to `x.shape[:-2]`. Pair `i` is
    channels `(i, R + i)`, or `(2i, 2i + 1)` if `interleaved`. Channels from `2R` on pass through.
    """
    return run(ROPE, (x, cos, sin, positions, out), (interleaved,), backend)


def _check(x: Spec, cos: Spec, interleaved: Any) -> dict[str, Any]:
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos needs at most {x.shape[-1] // 2} columns, half of x's D, got {cos.shape[1]}")
    return {"interleaved": require.flag("interleaved", interleaved)}


def _check_positions(final: Collection[str], cos: HostArray, positions: HostArray) -> None:
    if "positions" in final:
        require.within("positions", positions, 0, len(cos) - 1, "the rows of cos")


def _rope(x: HostArray, cos: HostArray, sin: HostArray, positions: HostArray, interleaved: bool) -> HostArray:
    pairs = cos.shape[1]
    first = np.s_[..., 0 : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    second = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]
    c, s = (formulas.rows(table, positions)[..., None, :] for table in (cos, sin))
    y = np.array(x, float64)
    a, b = y[first], y[second]
    y[first], y[second] = a * c - b * s, b * c + a * s
    y[np.broadcast_to((positions < 0) | (positions >= len(cos)), x.shape[:-2])] = np.nan
    return y


ROPE = Op(
    rope,
    {
        "x": Input("..., H, D", in_place=True),
        "cos": Input("max_positions, rotary_dim / 2"),
        "sin": Input("max_positions, rotary_dim / 2"),
        "positions": Input("...", INDICES, broadcasts=True, indexes="max_positions"),
        "out": Output("..., H, D"),
    },
    _rope,
    check=_check,
    check_values=_check_positions,
)
