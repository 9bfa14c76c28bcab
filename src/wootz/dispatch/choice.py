"""The only place that chooses a backend."""

import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from wootz.backends.cpu import CpuBackend
from wootz.backends.cuda import CudaBackend
from wootz.backends.reference import ReferenceBackend
from wootz.backends.registered import RegisteredBackend
from wootz.backends.webgpu import WebGpuBackend
from wootz.core.device import HOST, OPENERS, kind_of
from wootz.core.errors import FallbackWarning, UnsupportedError
from wootz.core.op import Backend, Call
from wootz.dispatch.state import CHAIN, Block, Chain, plans

CPU, _GPUS = CpuBackend(), (CudaBackend(), WebGpuBackend())
OPENERS.update({backend.device: backend.open for backend in _GPUS})
_BUILT_IN: dict[str, Backend] = {backend.name: backend for backend in (CPU, *_GPUS, ReferenceBackend())}
BACKENDS = OrderedDict(_BUILT_IN)  # in the order of the default chain
_warned: set[tuple[str, str, str]] = set()


@dataclass(frozen=True)
class BackendInfo:
    name: str
    available: bool
    reason: str | None  # why it is not available
    ops: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    backend: str
    declined: dict[str, str]  # the backends tried before it, each with its reason


def list_backends() -> list[BackendInfo]:
    """List every backend, in the order that a call tries them by default."""
    return [
        BackendInfo(name, (reason := backend.unavailable()) is None, reason, tuple(sorted(backend.ops)))
        for name, backend in list(BACKENDS.items())
    ]


def register_backend(
    name: str, kernels: Mapping[str, Callable[..., Any]], *, device: str = "cpu", arrays: str = "numpy"
) -> None:
    """Put your own kernels, `{op name: function like the op}`, first in the default chain.

    A function gets the op's leading arguments by position, as NumPy arrays (DeviceArrays on another
    `device`) or with `arrays="torch"` as tensors, and each keyword that it names. It declines a call that sets
    a keyword it lacks. Registering a name again replaces that backend.
    """
    if not isinstance(name, str):
        raise TypeError(f"register_backend: name needs to be a string, got {name!r}")
    if not name or name in _BUILT_IN:
        raise ValueError(f"register_backend: name needs to be new, got {name!r}")
    backend = RegisteredBackend(name, kernels, device, arrays)
    # Other threads may be choosing meanwhile, so no backend is ever missing.
    try:
        BACKENDS[name] = backend
        _put_first(name)
    except BaseException:  # Ctrl-C
        if BACKENDS.get(name) is backend:
            _put_first(name)
        raise


def _put_first(name: str) -> None:
    BACKENDS.move_to_end(name, last=False)
    plans.clear()


class _DefaultChain(Block[Chain]):
    def __enter__(self) -> None:
        if isinstance(self.value, str) and self.value not in BACKENDS:
            raise UnsupportedError(f"use_backend: {self.value} {_unknown()}")
        super().__enter__()


def use_backend(name_or_names: str | Sequence[str] | None) -> Block[Chain]:
    """Within the block, calls default to one strict name, or to a list tried in order.

    That holds for this thread or asyncio task, and for the tasks that it starts in the block.
    """
    return _DefaultChain(CHAIN, as_chain(name_or_names))


def as_chain(backend: object) -> Chain:
    if backend is None or isinstance(backend, str):
        return backend
    if not isinstance(backend, list | tuple) or not all(isinstance(name, str) for name in backend):
        raise TypeError(f"backend needs to be a name or a list of names, got {backend!r}")
    if not backend:
        raise ValueError("backend needs at least one name, got an empty list")
    return tuple(backend)


def choose(call: Call, chain: Chain) -> Choice:
    """Return the first backend of the chain that accepts the call."""
    declined: dict[str, str] = {}
    if chain is None:
        chain = tuple(name for name, backend in list(BACKENDS.items()) if backend.device == kind_of(call.device))
    for name in (chain,) if isinstance(chain, str) else chain:
        reason = _refusal(name, call)
        if reason is None:
            return Choice(name, declined)
        declined[name] = reason
    raise UnsupportedError("; ".join(f"{name} {reason}" for name, reason in declined.items()))


def warn_of_fallback(call: Call, choice: Choice) -> None:
    """Warn, once per op and reason, of each backend that passed this call on and has the op or declares the gap."""
    op = call.op.name
    for name, reason in choice.declined.items():
        backend = BACKENDS[name]
        knows = backend.runs_custom_ops if call.op.is_custom else op in backend.ops or op in backend.gaps
        if knows and (op, name, reason) not in _warned:
            message = f"{op}: runs on {choice.backend}, because {name} {reason}"
            warnings.warn(message, FallbackWarning, stacklevel=_depth_of_caller())
            _warned.add((op, name, reason))


def _refusal(name: str, call: Call) -> str | None:
    backend = BACKENDS.get(name)
    if backend is None:
        return _unknown()
    if reason := backend.unavailable():
        return f"is not available: {reason}"
    if call.device != HOST and backend.device != kind_of(call.device):
        return f"does not read data on {call.device}: to_device moves it"
    return backend.lacks_op(call.op) or backend.declines(call)


def _unknown() -> str:
    return f"is not a backend here (there are: {', '.join(BACKENDS)})"


def _depth_of_caller() -> int:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("wootz."):
        frame, depth = frame.f_back, depth + 1
    return depth
