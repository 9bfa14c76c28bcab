"""Softmax and its logarithm."""

from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.spec import Spec
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.formulas import wide


def softmax(x: Array, *, axis: int = -1, out: Array | None = None, backend: Any = None) -> Array:
    """`exp(x) / sum(exp(x), axis)`. A row with NaN or +inf, or with nothing but -inf, gives NaN."""
    return run(SOFTMAX, (x, out), (axis,), backend)


def log_softmax(x: Array, *, axis: int = -1, out: Array | None = None, backend: Any = None) -> Array:
    """`x - log(sum(exp(x), axis))`. A row with NaN or +inf, or with nothing but -inf, gives NaN."""
    return run(LOG_SOFTMAX, (x, out), (axis,), backend)


def _check(x: Spec, axis: Any) -> dict[str, Any]:
    return {"axis": require.axis_of(x, axis)}


def _softmax(x: HostArray, axis: int) -> HostArray:
    return formulas.softmax(wide(x), axis)


def _log_softmax(x: HostArray, axis: int) -> HostArray:
    shifted = wide(x) - wide(x).max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


SOFTMAX = Op(softmax, {"x": Input(in_place=True), "out": Output()}, _softmax, check=_check)
LOG_SOFTMAX = Op(log_softmax, {"x": Input(in_place=True), "out": Output()}, _log_softmax, check=_check)
