"""Ops in which each output element depends on one element of each input."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import FLOATS, INDICES, float32, float64, int32, int64
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.formulas import wide


def silu(x: Array, *, out: Array | None = None, backend: Any = None) -> Array:
    """`x / (1 + exp(-x))`."""
    return run(SILU, (x, out), (), backend)


def gelu(x: Array, *, approximate: str = "tanh", out: Array | None = None, backend: Any = None) -> Array:
    """`x/2 * (1 + tanh(sqrt(2/π) * (x + 0.044715 x³)))`; with `approximate="none"`, `x/2 * (1 + erf(x/√2))`."""
    return run(GELU, (x, out), (approximate,), backend)


def silu_mul(
    gate: Array,
    up: Array,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    up_offset: float = 0.0,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """`silu(gate) * up`, for arrays of one shape, rounded once.

    The options make it gpt-oss's: `g * sigmoid(alpha * g) * (clip(up, ±limit) + up_offset)`, with `g = min(gate,
    limit)`. They are taken as float32.
    """
    return run(SILU_MUL, (gate, up, out), (alpha, limit, up_offset), backend)


def gelu_mul(
    gate: Array, up: Array, *, approximate: str = "tanh", out: Array | None = None, backend: Any = None
) -> Array:
    """`gelu(gate) * up`, for arrays of one shape, rounded once."""
    return run(GELU_MUL, (gate, up, out), (approximate,), backend)


def sigmoid(x: Array, *, out: Array | None = None, backend: Any = None) -> Array:
    """Returns `1 / (1 + exp(-x))`."""
    return run(SIGMOID, (x, out), (), backend)


def sigmoid_mul(gate: Array, up: Array, *, out: Array | None = None, backend: Any = None) -> Array:
    """Returns `sigmoid(gate) * up` in up's type, rounded once. `gate` broadcasts to `up`."""
    return run(SIGMOID_MUL, (gate, up, out), (), backend)


def softplus(x: Array, *, out: Array | None = None, backend: Any = None) -> Array:
    """Returns `log(1 + exp(x))`, which does not overflow."""
    return run(SOFTPLUS, (x, out), (), backend)


def relu(x: Array, *, squared: bool = False, out: Array | None = None, backend: Any = None) -> Array:
    """Returns `max(x, 0)`, or with `squared` its square. NaN stays NaN."""
    return run(RELU, (x, out), (squared,), backend)


def add(a: Array, b: Array | float, *, out: Array | None = None, backend: Any = None) -> Array:
    """`a + b` in a's type. `b` is a number, taken as float32, or an array that broadcasts to `a`."""
    return run(ADD, (a, b, out), (), backend)


def mul(a: Array, b: Array | float, *, out: Array | None = None, backend: Any = None) -> Array:
    """`a * b` in a's type. `b` is a number, taken as float32, or an array that broadcasts to `a`."""
    return run(MUL, (a, b, out), (), backend)


def softcap(x: Array, cap: float, *, out: Array | None = None, backend: Any = None) -> Array:
    """`cap * tanh(x / cap)`."""
    return run(SOFTCAP, (x, out), (cap,), backend)


def copy(x: Array, *, out_dtype: Any = None, out: Array | None = None, backend: Any = None) -> Array:
    """The values of `x`, rounded to the output's type. Also copies between int32 and int64.

    With `out`, it also copies between the host and a device, and then waits for that.
    """
    return run(COPY, (x, out), (), backend, out_dtype)


def _check_gelu(approximate: Any) -> dict[str, Any]:
    return {"approximate": require.choice("approximate", approximate, ("tanh", "none"))}


def _check_silu_mul(alpha: Any, limit: Any, up_offset: Any) -> dict[str, Any]:
    return {
        "alpha": float(np.float32(require.positive("alpha", alpha))),
        "limit": None if limit is None else float(np.float32(require.positive("limit", limit))),
        "up_offset": float(np.float32(require.number("up_offset", up_offset))),
    }


def _check_softcap(cap: Any) -> dict[str, Any]:
    return {"cap": require.positive("cap", cap)}


def _check_relu(squared: Any) -> dict[str, Any]:
    return {"squared": require.flag("squared", squared)}


def _check_narrowing(final: Collection[str], x: HostArray, out: HostArray | None) -> None:
    if x.dtype == int64 and "x" in final and out is not None and out.dtype == int32:
        require.within("x", x, -(2**31), 2**31 - 1, "which int32 holds")


def _silu(x: HostArray) -> HostArray:
    x = wide(x)
    return x / (1 + np.exp(-x))


def _silu_mul(gate: HostArray, up: HostArray, alpha: float, limit: float | None, up_offset: float) -> HostArray:
    gate, up = wide(gate), wide(up)
    if limit is not None:
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (up + up_offset if up_offset else up)


def _gelu(x: HostArray, approximate: str) -> HostArray:
    # In forms that do not cancel for negative x: (1 + tanh(u)) / 2 = 1 / (1 + exp(-2u)), 1 + erf(u) = erfc(-u).
    x = wide(x)
    if approximate == "tanh":
        return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return x / 2 * np.vectorize(math.erfc, otypes=[float64])(-x / math.sqrt(2))


def _sigmoid(x: HostArray) -> HostArray:
    return 1 / (1 + np.exp(-wide(x)))


def _second(a: HostArray, b: HostArray) -> HostArray:
    return wide(b.astype(float32) if b.ndim == 0 and a.dtype != float64 else b)


_Arrays = dict[str, Input | Output]
_UNARY: _Arrays = {"x": Input(in_place=True), "out": Output()}
_GATED: _Arrays = {"gate": Input(in_place=True), "up": Input(in_place=True), "out": Output()}
_BINARY: _Arrays = {
    "a": Input(in_place=True),
    "b": Input(in_place=True, broadcasts=True, may_be_number=True),
    "out": Output(),
}
SILU = Op(silu, _UNARY, _silu)
GELU = Op(gelu, _UNARY, _gelu, check=_check_gelu)
SILU_MUL = Op(silu_mul, _GATED, _silu_mul, check=_check_silu_mul)
GELU_MUL = Op(gelu_mul, _GATED, lambda gate, up, approximate: _gelu(gate, approximate) * wide(up), check=_check_gelu)
SIGMOID = Op(sigmoid, _UNARY, _sigmoid)
SIGMOID_MUL = Op(
    sigmoid_mul,
    {"gate": Input(in_place=True, broadcasts=True), "up": Input(in_place=True), "out": Output(like="up")},
    lambda gate, up: _sigmoid(gate) * wide(up),
)
SOFTPLUS = Op(softplus, _UNARY, lambda x: np.logaddexp(wide(x), 0))
RELU = Op(relu, _UNARY, lambda x, squared: np.maximum(wide(x), 0) ** (2 if squared else 1), check=_check_relu)
ADD = Op(add, _BINARY, lambda a, b: wide(a) + _second(a, b))
MUL = Op(mul, _BINARY, lambda a, b: wide(a) * _second(a, b))
SOFTCAP = Op(softcap, _UNARY, lambda x, cap: formulas.softcap(wide(x), cap), check=_check_softcap)
COPY = Op(
    copy,
    {"x": Input(dtypes=FLOATS + INDICES, in_place=True), "out": Output()},
    lambda x: x.copy() if x.dtype in INDICES else np.array(x, float64),
    check_values=_check_narrowing,
    crosses=True,
)
