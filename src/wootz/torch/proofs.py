"""Shows that a replacement computes what transformers' own code does, by running both on inputs chosen to part them.

A pickled model names `own_forward` and `_choose`, so neither may move.
"""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

import wootz as wz

Tensor = Any
Function = Callable[..., Any]
# The last two decorate transformers' code.
_MAKERS = {"wootz", "torch", "transformers", *sys.stdlib_module_names, "kernels", "typing_extensions"}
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


def callees(kind: Any) -> list[Function]:
    """Lists a class's `forward`, and the functions of its file that this names."""
    forward = inspect.unwrap(kind.forward)
    names = forward.__code__.co_names if isinstance(forward, types.FunctionType) else ()
    return [kind.forward, *(x for name in names if isinstance(x := forward.__globals__.get(name), types.FunctionType))]


def is_users(code: Any) -> bool:
    """Tells whether a class or a function comes from elsewhere, even if it has taken the name of one that it wraps."""
    home = code.__globals__.get("__name__") if isinstance(code, types.FunctionType) else getattr(code, "__module__", "")
    return str(home).partition(".")[0] not in _MAKERS


def runs_users_code(module: Any) -> bool:
    """Tells whether a call of the module runs other code than transformers', torch's and ours, or compiled code."""
    kind, own = type(module), vars(module).get("forward")
    if module._compiled_call_impl or not (own is None or _is_ours(getattr(own, "func", own))):
        return True
    return not (is_stock(kind) or _is_ours(kind)) or any(map(is_users, callees(kind)))


def _is_ours(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith("wootz.")


def users_hooks(*registries: dict[int, Any]) -> list[Any]:
    """Lists all hooks but those by which transformers collects outputs on request."""
    hooks = (hook for registry in registries for hook in registry.values())
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("transformers.utils.")]


def own_forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
    return type(module).forward(module, *arguments, **options)


def while_unchanged(module: Any, ours: Function, theirs: Function = own_forward) -> Function:
    """Returns a function of the module that is `ours` while the module is as it was compared, and else `theirs`."""
    settings = [name for name, value in vars(module).items() if isinstance(value, int | float | str | tuple | None)]
    settings = [name for name in settings if name != "training" and not name.startswith("_")]
    return functools.partial(_choose, ours, theirs, settings, _premises(module, settings))


def _premises(module: Any, settings: list[str]) -> list[Any]:
    premises = [type(module).forward, *module._parameters, *[getattr(module, name, None) for name in settings]]
    activation = module._modules.get("act_fn")
    return premises if activation is None else [*premises, activation, type(activation).forward]


def _choose(
    ours: Function,
    theirs: Function,
    settings: list[str],
    premises: list[Any],
    module: Any,
    /,
    *inputs: Any,
    **more: Any,
) -> Any:
    return (ours if _premises(module, settings) == premises else theirs)(module, *inputs, **more)


def stand_in(module: Any, **members: Any) -> Any:
    """Returns a module of the same class and settings, without hooks, and with these parameters and children."""
    twin, blank = object.__new__(type(module)), torch.nn.Module()
    vars(twin).update(vars(module) | vars(blank) | {"training": False})
    twin._parameters.update({name: members.pop(name, None) for name in module._parameters})
    vars(twin).update(members)
    return twin
