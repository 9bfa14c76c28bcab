"""What describes one op at one shape and type, and the pieces that the families build it from."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from wootz.bench import peers
from wootz.bench.timing import Contender
from wootz.core import arrays
from wootz.core.arrays import HostArray
from wootz.core.dtypes import DType, float32

ROWS = (1, 16, 512)
Call = Callable[[], Any]
Function = Callable[..., Any]
_TOLERANCE = 0.05  # of the root mean square: wide enough for a peer that rounds every step to bfloat16
_POOL = 1_000_003  # a prime, so that no two rows are alike


def is_close(ours: HostArray, theirs: HostArray, tolerance: float = _TOLERANCE) -> bool:
    ours, theirs = (array.astype(float32).ravel() for array in (ours, theirs))
    return ours.size == theirs.size and bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))


@dataclass(frozen=True)
class Setup:
    """A case with its data. Every call allocates its result, unless the case's name says otherwise."""

    ours: Call
    check: Callable[[Any], None]  # raises AssertionError unless our result is within the op's bound
    # By a peer's name, and after a space any variant. They are built on demand, since that may compile.
    peers: dict[str, Callable[[], Call]]
    agrees: Callable[[HostArray, HostArray], bool] = is_close  # takes our result and a peer's
    limits: dict[str, Contender] = field(default_factory=dict)
    baselines: dict[str, Call] = field(default_factory=dict)  # other calls of ours, whose names start with "wootz"


@dataclass(frozen=True)
class Case:
    family: str
    name: str  # the op, and after a space any variant
    shape: str
    rows: int
    type: str
    build: Callable[[], Setup]
    # For a case on which a slow peer could take minutes: a small part of it, and how many such make the whole.
    preview: tuple[Callable[[], Setup], float] | None = None

    @property
    def op(self) -> str:
        return self.name.split()[0]


def normal(shape: tuple[int, ...], dtype: DType, seed: int, scale: float = 1.0) -> HostArray:
    """Aligned normal values. Large arrays repeat them, which is far quicker than drawing more."""
    size = math.prod(shape)
    pool = (scale * np.random.default_rng(seed).standard_normal(min(size, _POOL), np.float32)).astype(dtype)
    flat = arrays.empty((size,), dtype)
    for start in range(0, size, _POOL):
        flat[start : start + _POOL] = pool[: size - start]
    return flat.reshape(shape)


def duplicate(array: HostArray) -> HostArray:
    other = arrays.empty(array.shape, array.dtype)
    other[...] = array
    return other


def some(count: int, most: int = 8) -> HostArray:
    """Indices from the first to the last: the float64 reference would be too slow for all."""
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def rotating(calls: Sequence[Call]) -> Call:
    """Makes the next of these calls each time."""
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


def bound(function: Function, operands: Sequence[Sequence[Any]]) -> Call:
    """Calls `function` on each of these argument lists in turn."""
    return rotating([functools.partial(function, *arguments) for arguments in operands])


def wide(array: HostArray) -> HostArray:
    """NumPy has no fast arithmetic in 16 bits, so its users widen first."""
    return array.astype(float32, copy=False)


def written_in(
    torch_form: Function, numpy_form: Function, *operands: Sequence[HostArray]
) -> dict[str, Callable[[], Call]]:
    """The peers that run a formula, on the same memory as wootz."""
    return torch_peers(torch_form, *operands) | {peers.NUMPY: lambda: bound(numpy_form, operands)}


def torch_peers(torch_form: Function, *operands: Sequence[Any]) -> dict[str, Callable[[], Call]]:
    """`torch_form` first takes the torch module."""

    def with_torch(compiled: bool) -> Call:
        import torch

        def as_tensor(array: Any) -> Any:
            if isinstance(array, np.ndarray):
                return arrays.to_torch(array)
            if array.device == "webgpu":
                raise peers.Lacks("does not run on WebGPU")
            if not torch.cuda.is_available():
                raise peers.Lacks("was built without CUDA")
            return torch.from_dlpack(array)

        def function(*tensors: Any) -> Any:
            return torch_form(torch, *tensors)

        tensors = [list(map(as_tensor, arguments)) for arguments in operands]
        if not compiled:
            return bound(torch_form, [[torch, *arguments] for arguments in tensors])
        # Past its limit of recompilations a function would run eagerly; `fullgraph` makes that an error.
        torch.compiler.reset()
        return bound(torch.compile(function, fullgraph=True, dynamic=False), tensors)

    return {peers.TORCH: lambda: with_torch(compiled=False), peers.COMPILED: lambda: with_torch(compiled=True)}
