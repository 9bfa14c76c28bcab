"""Rotary position embedding."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float64, int64
from wootz.core.op import Checked, Op, Result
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


def _check(x: Spec, cos: Spec, sin: Spec, positions: Spec, interleaved: Any) -> Checked:
    require.floats(x=x, cos=cos, sin=sin)
    require.indices(positions=positions)
    require.axes("x", x, "..., H, D")
    require.axes("cos", cos, "max_positions, rotary_dim / 2")
    require.shape("sin", sin, cos.shape, "cos")
    if 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(f"cos needs at most {x.shape[-1] // 2} columns, half of x's D, got {cos.shape[1]}")
    require.broadcasts("positions", positions, x.shape[:-2], "the shape of x without H and D")
    return Checked((Result(x.shape, x.dtype),), {"interleaved": require.flag("interleaved", interleaved)})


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
    ("x", "cos", "sin", "positions"),
    ("interleaved",),
    _check,
    _rope,
    literals={"positions": int64},
    in_place=("x",),
    check_values=_check_positions,
)
