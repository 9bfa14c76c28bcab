"""Those of torch's ops that one of ours equals. Each function writes `out`, or returns NotImplemented."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import wootz as wz
from wootz.torch.proofs import Tensor

_aten = torch.ops.aten


def _ordered(out: Tensor, a: Any, b: Any) -> tuple[Any, Any]:
    """Puts first the operand that is not broadcast."""
    return (a, b) if isinstance(a, torch.Tensor) and a.shape == out.shape else (b, a)


def _add(out: Tensor, a: Tensor, b: Any, alpha: float = 1) -> Any:
    a, b = _ordered(out, a, b)
    if not isinstance(b, torch.Tensor):
        b = torch.tensor(
            b, dtype=out.dtype
        ).item()  # torch rounds a number before it adds, but not before it multiplies
    elif b.ndim == 0 and b.dtype != out.dtype:
        return NotImplemented
    return wz.add(a, b, out=out) if alpha == 1 else NotImplemented


def _mul(out: Tensor, a: Tensor, b: Any) -> Any:
    return wz.mul(*_ordered(out, a, b), out=out)


def _copy(out: Tensor, x: Tensor, **_: Any) -> Any:
    return wz.copy(x, out=out)


def _cat(out: Tensor, parts: Sequence[Tensor], dim: int = 0) -> Any:
    if any(part.ndim != out.ndim for part in parts):
        return NotImplemented
    targets = out.split([part.shape[dim] for part in parts], dim)
    return [wz.copy(part, out=target) for part, target in zip(parts, targets, strict=True)]


def _mm(out: Tensor, x: Tensor, matrix: Tensor) -> Any:
    return wz.linear(x, matrix.T, out=out) if matrix.stride(0) == 1 else NotImplemented


def _softplus(out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    return wz.softplus(x, out=out) if (beta, threshold) == (1, 20) else NotImplemented


LOWERINGS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: _add,
    _aten.mul.Tensor: _mul,
    _aten.neg.default: lambda out, x: wz.mul(x, -1.0, out=out),
    _aten._to_copy.default: _copy,
    _aten.clone.default: _copy,
    _aten.copy_.default: lambda out, _, x, non_blocking=False: wz.copy(x, out=out),
    _aten.cat.default: _cat,
    _aten.mm.default: _mm,
    _aten.silu.default: lambda out, x: wz.silu(x, out=out),
    _aten.gelu.default: lambda out, x, approximate="none": wz.gelu(x, approximate=approximate, out=out),
    _aten.sigmoid.default: lambda out, x: wz.sigmoid(x, out=out),
    _aten.softplus.default: _softplus,
    _aten.relu.default: lambda out, x: wz.relu(x, out=out),
    _aten._softmax.default: lambda out, x, dim, half_to_float: wz.softmax(x, axis=dim, out=out),
}
