"""Shows that a replacement computes what transformers' own code does, by running both on inputs chosen to part them."""

from collections.abc import Callable
from typing import Any

import torch

import wootz as wz

Tensor = Any
_TOLERANCE = 2e-5  # in float32. The nearest rivals, the two forms of GELU, differ by 20 times as much


class Draws:
    """Draws the same float32 tensors each time, and leaves torch's own generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def of_all_sizes(self, *shape: int) -> Tensor:
        """Stacks tensors from so small that a norm's eps decides to so large that any clamp does, off centre."""
        return torch.stack([(self(*shape) + 0.5) * size for size in (1e-4, 3e-3, 1, 3, 30, 1e4)])


def outcome(call: Callable[[], Any]) -> Any:
    """Returns the result of a call, with any of our ops run by their definitions, or None if it raises."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), wz.use_backend("reference"):
        try:
            return call()
        except Exception:  # foreign code says in many ways that it takes other arguments
            return None


def agree(theirs: Any, ours: Any) -> bool:
    """Tells whether two outcomes, tensors or tuples of them, have the same shapes, types and values."""
    if isinstance(theirs, tuple) and isinstance(ours, tuple):
        return len(theirs) == len(ours) and all(a is b or agree(a, b) for a, b in zip(theirs, ours, strict=True))
    if not (isinstance(theirs, torch.Tensor) and isinstance(ours, torch.Tensor)):
        return False
    if (theirs.shape, theirs.dtype) != (ours.shape, ours.dtype):
        return False
    theirs, ours = (x.reshape(len(x), -1) for x in (theirs, ours))  # each of these rows may have a size of its own
    return bool(((theirs - ours).abs().amax(1) <= _TOLERANCE * theirs.abs().amax(1)).all())


def is_stock(code: Any) -> bool:
    """Tells whether a class or a function is transformers' or torch's own. No example could vouch for a user's."""
    return str(getattr(code, "__module__", "")).startswith(("transformers.", "torch.nn."))


def stand_in(module: Any, **members: Any) -> Any:
    """Returns a module of the same class and settings, without hooks, and with these parameters and children."""
    twin, blank = object.__new__(type(module)), torch.nn.Module()
    vars(twin).update(vars(module) | vars(blank) | {"training": False})
    twin._parameters.update({name: members.pop(name, None) for name in module._parameters})
    vars(twin).update(members)
    return twin
