"""RMSNorm, alone and fused with the residual add, and LayerNorm."""

from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import DType, as_dtype
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import require
from wootz.ops.formulas import rounded, wide


def rms_norm(
    x: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    axis: int = -1,
    weight_offset: float = 0.0,
    round_normed: Any = None,
    out_dtype: Any = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """`x / sqrt(mean(x², axis) + eps) * (weight + weight_offset)`, with `weight[x.shape[axis]]`.

    Computes in float32 and rounds once. With `round_normed=dtype` the quotient is also rounded to that
    type before it meets the weight, as Llama in transformers does. Gemma has `weight_offset=1`.
    """
    return run(RMS_NORM, (x, weight, out), (eps, axis, weight_offset, round_normed), backend, out_dtype)


def add_rms_norm(
    x: Array,
    residual: Array,
    weight: Array | None = None,
    *,
    eps: float = 1e-6,
    axis: int = -1,
    weight_offset: float = 0.0,
    round_normed: Any = None,
    out_dtype: Any = None,
    sum_out: Array | None = None,
    out: Array | None = None,
    backend: Any = None,
) -> tuple[Array, Array]:
    """`(rms_norm(summed, weight), summed)`, where `summed = x + residual` is rounded to residual's type.

    The rounded sum is what is normalized. `sum_out=residual` updates the residual stream in place.
    """
    options = (eps, axis, weight_offset, round_normed)
    return run(ADD_RMS_NORM, (x, residual, weight, out, sum_out), options, backend, out_dtype)


def layer_norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    eps: float = 1e-5,
    out_dtype: Any = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Returns `(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` along the last axis, rounded once."""
    return run(LAYER_NORM, (x, weight, bias, out), (eps,), backend, out_dtype)


def _check(x: Spec, weight: Spec | None, eps: Any, axis: Any, weight_offset: Any, round_normed: Any) -> dict[str, Any]:
    options = {
        "eps": require.number("eps", eps, minimum=0),
        "axis": require.axis_of(x, axis),
        "weight_offset": require.number("weight_offset", weight_offset),
        "round_normed": None if round_normed is None else as_dtype("round_normed", round_normed),
    }
    require.shape("weight", weight, (x.shape[axis],), f"axis {axis} of x")
    if weight is None and round_normed is not None:
        raise ValueError("round_normed needs a weight, got none")
    if weight is None and weight_offset != 0:
        raise ValueError("weight_offset needs a weight, got none")
    return options


def _rms_norm(
    x: HostArray,
    weight: HostArray | None,
    eps: float,
    axis: int,
    weight_offset: float,
    round_normed: DType | None,
) -> HostArray:
    x = wide(x)
    y = x / np.sqrt(np.mean(x * x, axis, keepdims=True) + eps)
    if round_normed is not None:
        y = rounded(y, round_normed)
    if weight is not None:
        y = y * (wide(weight) + weight_offset).reshape((-1,) + (1,) * (-1 - axis))
    return y


def _add_rms_norm(x: HostArray, residual: HostArray, **rest: Any) -> tuple[HostArray, HostArray]:
    summed = rounded(wide(x) + wide(residual), residual.dtype)
    return _rms_norm(summed, **rest), summed


def _layer_norm(x: HostArray, weight: HostArray | None, bias: HostArray | None, eps: float) -> HostArray:
    y = _rms_norm(wide(x) - wide(x).mean(-1, keepdims=True), weight, eps, -1, 0.0, None)
    return y if bias is None else y + wide(bias)


LAYER_NORM = Op(
    layer_norm,
    {"x": Input("..., N", in_place=True), "weight": Input("N"), "bias": Input("N"), "out": Output("..., N")},
    _layer_norm,
    check=lambda eps: {"eps": require.number("eps", eps, minimum=0)},
)
RMS_NORM = Op(rms_norm, {"x": Input(in_place=True), "weight": Input("axis"), "out": Output()}, _rms_norm, check=_check)
ADD_RMS_NORM = Op(
    add_rms_norm,
    {
        "x": Input(in_place=True),
        "residual": Input(in_place=True),
        "weight": Input("axis"),
        "out": Output(),
        "sum_out": Output(like="residual", converts=False),
    },
    _add_rms_norm,
    check=_check,
)
