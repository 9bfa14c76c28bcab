"""Runs a module's own `forward` with some of the functions that it calls replaced, and leaves its class as it is.

transformers has no registry for RoPE or the recurrent functions: they are globals of each model's file. So the patched
module gets a copy of `forward`, with the same code and other globals.
"""

import inspect
import types
from typing import Any, NamedTuple

import torch

from wootz.torch import recurrent, rotary
from wootz.torch.proofs import Function, is_users

ROPE = "apply_rotary_pos_emb"


class Rebound(NamedTuple):
    function: Function
    replaced: frozenset[str]  # the names of the functions that it no longer calls
    unproven: frozenset[str]  # and of those that have a name which we know, but compute something else


_REBOUND: dict[Function, tuple[dict[str, Any], dict[str, Any], Rebound]] = {}  # with its file's globals, and a copy


def forward(module: Any, *arguments: Any, **options: Any) -> Any:
    own = type(module).forward
    # The compiler cannot follow a function into globals that are no module's.
    return (own if torch.compiler.is_compiling() else rebound(own).function)(module, *arguments, **options)


def rebound(function: Function) -> Rebound:
    """Returns a copy that calls our functions, also through its decorators and the other functions of its file."""
    if is_users(function):
        return Rebound(function, frozenset(), frozenset())
    known = _REBOUND.get(function)
    if known is None or known[0] != known[1]:  # libraries put their own functions into transformers' files
        file = getattr(inspect.unwrap(function), "__globals__", {})
        known = _REBOUND[function] = file, dict(file), _rebind(function, ())
    return known[2]


def _rebind(function: Function, callers: tuple[Function, ...]) -> Rebound:
    if not isinstance(function, types.FunctionType) or function in callers:
        return Rebound(function, frozenset(), frozenset())
    space, parts = function.__globals__, {}
    for name in function.__code__.co_names:
        callee = _plain(space.get(name))
        if (name == ROPE or name in recurrent.FUNCTIONS) and callable(callee):
            parts[name] = _replace(name, callee)
        elif isinstance(callee, types.FunctionType) and callee.__module__ == function.__module__ == space["__name__"]:
            parts[name] = _rebind(callee, (*callers, function))
    changed = {name: part.function for name, part in parts.items() if part.replaced}
    cells = function.__closure__
    if cells and (wrapped := getattr(function, "__wrapped__", None)):
        inner = parts["__wrapped__"] = _rebind(wrapped, (*callers, function))
        cells = tuple(types.CellType(inner.function) if cell.cell_contents is wrapped else cell for cell in cells)
    if replaced := frozenset().union(*(part.replaced for part in parts.values())):
        copy = types.FunctionType(function.__code__, space | changed, function.__name__, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        function = copy
    return Rebound(function, replaced, frozenset().union(*(part.unproven for part in parts.values())))


def _plain(callee: Any) -> Any:
    """Returns the function itself. Where the `kernels` package is installed, it has wrapped some in a Module."""
    if not (isinstance(callee, torch.nn.Module) and hasattr(callee, "kernel_layer_name")):
        return callee
    cells = getattr(type(callee).forward, "__closure__", None) or ()
    functions = [cell.cell_contents for cell in cells if isinstance(cell.cell_contents, types.FunctionType)]
    return functions[0] if len(functions) == 1 else None


def _replace(name: str, original: Function) -> Rebound:
    ours = None
    if not is_users(original):
        ours = rotary.replacement(original) if name == ROPE else recurrent.replacement(name, original)
    return Rebound(ours, frozenset([name]), frozenset()) if ours else Rebound(original, frozenset(), frozenset([name]))
