"""torch's rules for code that reads and writes a tensor's memory itself. torch is never imported here."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from wootz.core.dtypes import DType, bfloat16

Tensor = Any
Sizes = tuple[int, ...]


class _Storage(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """A buffer at the address of a torch storage, which it keeps alive. One type of any length serves them all."""

    __slots__ = ("owner",)


_storage_at = _Storage.from_address


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Return whether its class computes its values, as those of fake and distributed tensors do."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_followed() -> bool:
    """Return whether a tracer, a dispatch mode or forward-mode differentiation is at work in torch."""
    torch = sys.modules["torch"]
    native = torch._C
    return native._is_tracing() or native._len_torch_dispatch_stack() or torch.autograd.forward_ad._current_level >= 0


def require_unfollowed(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that torch is following. It would trace the result as a constant, or lose the derivative."""
    if not is_followed():
        return
    torch = sys.modules["torch"]
    if torch._C._is_tracing():
        raise ValueError(f"{name} is being traced by torch.jit, which sees only torch.ops.wootz")
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None:
        raise ValueError(f"{name} is being traced by torch.fx, which sees only torch.ops.wootz")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(f"{name} has a tangent, and wootz computes no derivatives")


def locate(name: str, tensor: Tensor) -> tuple[Any, int, Sizes, Sizes, DType]:
    """Return the storage, address, shape, strides in bytes and type of argument `name`, if its values lie there."""
    if tensor.requires_grad:
        _require_no_grad_mode(name)
    try:
        shape, strides, dtype, itemsize, span = _layout(tensor.shape, tensor.stride(), tensor.dtype)
        # Sparse, batched and functional tensors raise in one of these calls: they have no memory of their own.
        storage = tensor.untyped_storage()
        start, offset = storage.data_ptr(), tensor.storage_offset() * itemsize
        if tensor.is_neg() or (dtype.kind == "c" and tensor.is_conj()):
            raise TypeError("its sign is not in its memory: call resolve_neg() or resolve_conj()")
    except (TypeError, RuntimeError) as error:
        raise _not_plain(name, error) from None
    if span and offset + span > storage.nbytes():
        raise ValueError(f"{name} needs a storage of {offset + span} bytes, got one of {storage.nbytes()}")
    if span and not start:
        raise _not_plain(name, "it has no memory")
    return storage, start + offset, shape, strides, dtype


def borrow(name: str, tensor: Tensor) -> np.ndarray[Any, DType]:
    """Return a NumPy view of a host tensor that is no wrapper. It is valid until torch next moves the storage.

    `Tensor.numpy` would mark the storage as not resizable, for ever.
    """
    storage, address, shape, strides, dtype = locate(name, tensor)
    if not address:  # it is empty
        return np.empty(shape, dtype)
    buffer = _storage_at(address)
    buffer.owner = storage
    return ndarray(shape, dtype, buffer, 0, strides)


def lasting_view(name: str, tensor: Tensor) -> np.ndarray[Any, DType]:
    """Return the NumPy view that torch gives of a host tensor. A wrapper refuses, unless its class provides one."""
    torch = sys.modules["torch"]
    if tensor.requires_grad:
        _require_no_grad_mode(name)
        tensor = tensor.detach()
    try:
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(bfloat16)
        return tensor.numpy()
    except (TypeError, RuntimeError) as error:
        raise _not_plain(name, error) from None


def note_writes(tensors: Sequence[Tensor]) -> None:
    """Raise their versions, so that autograd refuses a backward pass that needs their old values."""
    # This is all that `torch.autograd.graph.increment_version` does, in half its time. It skips inference tensors.
    sys.modules["torch"]._C._increment_version(tensors)


def _require_no_grad_mode(name: str) -> None:
    if sys.modules["torch"].is_grad_enabled():
        raise ValueError(f"{name} requires grad, and wootz computes none: call under torch.no_grad()")


@functools.lru_cache(maxsize=4096)
def _layout(shape: Sizes, strides: Sizes, torch_dtype: Any) -> tuple[Sizes, Sizes, DType, int, int]:
    """Return the shape, strides, type and item size in NumPy's terms, and the bytes that the elements span."""
    dtype = np.dtype(str(torch_dtype).removeprefix("torch."))
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    span = 0 if 0 in shape else (last + 1) * dtype.itemsize
    return tuple(shape), tuple(stride * dtype.itemsize for stride in strides), dtype, dtype.itemsize, span


def _not_plain(name: str, reason: object) -> TypeError:
    return TypeError(f"{name} needs to be a plain strided tensor: {reason}")
