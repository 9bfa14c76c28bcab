"""Notices any change to a model that a recorded step would miss: a hook, a setting, a layer or a parameter."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as hooks

from wootz.torch import layers, rebinding
from wootz.torch.proofs import callees, is_stock, runs_users_code, users_hooks
from wootz.torch.replay.stand_ins import NotReplayable

_Version = Callable[[dict[str, Any]], object]


def _contents(members: dict[str, Any]) -> object:
    return *members, *map(id, members.values())


def _versioning() -> _Version:
    """Returns torch's private counter of a dict's changes if it is there and sees them all, or else a slower equal.

    It rests on the interpreter's internals, which differ between Python's versions.
    """
    try:
        version: _Version = torch._C._dynamo.guards.dict_version
        module, seen = torch.nn.Module(), set()
        for change, *value in ((setattr, 1), (setattr, 2), (delattr,)):
            change(module, "setting", *value)
            seen.add(version(vars(module)))
    except (AttributeError, RuntimeError, TypeError):
        return _contents
    return version if len(seen) == 3 else _contents


_version = _versioning()


class Watch:
    """It is asked before each step, so it looks at versions and addresses, in loops that run no Python code."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.named_modules())
        modules = [module for _, module in self._modules]
        self._kinds = list({type(module) for module in modules})
        self._others = modules = [module for module in modules if not layers.is_packed(module)]
        configs = {id(config): config for module in modules if (config := vars(module).get("config")) is not None}
        members = (each for x in modules for each in (x._modules, x._parameters, x._buffers) if each)
        self._dicts: list[Any] = [*map(vars, modules), *members, *map(vars, configs.values())]
        self._tensors = [*model.parameters(), *model.buffers()]
        self._alive = [*map(dict, self._dicts)]  # so that no id comes twice
        self._nested = [x for config in configs.values() for x in vars(config).values() if type(x) in (list, dict)]
        self._seen, self._seen_nested, self._seen_code = self._look(), [*map(copy.copy, self._nested)], self._code()
        self._hooks_made = -1
        self._hooked: list[tuple[str, dict[int, Any]]] = []

    def _look(self) -> list[Any]:
        return [layers.assignments(), *map(_version, self._dicts), *map(torch.Tensor.data_ptr, self._tensors)]

    def _code(self) -> list[Any]:
        # Asking for the copies also makes any that are due, whose proofs could not run within a recording.
        copies = [rebinding.rebound(kind.forward) for kind in self._kinds if is_stock(kind)]
        return [*map(type, self._others), *map(callees, self._kinds), *copies]

    def has_other_code(self) -> bool:
        """Tells whether a module has another class, or a class other code. It is asked once for a sequence."""
        return self._code() != self._seen_code

    def has_changed(self) -> bool:
        return self._look() != self._seen or self._nested != self._seen_nested

    def require_no_hooks(self) -> None:
        if self._hooks_made != (made := torch.utils.hooks.RemovableHandle.next_id):
            found = [(name, each) for name, x in self._modules[1:] for each in (x._forward_hooks, x._forward_pre_hooks)]
            found += [("every module", each) for each in (hooks._global_forward_hooks, hooks._global_forward_pre_hooks)]
            self._hooked = [(name, each) for name, each in found if users_hooks(each)]
            self._hooks_made = made
        for name, each in self._hooked:
            if users_hooks(each):
                raise NotReplayable(f"{name} has a hook")

    def require_known_code(self) -> None:
        """Refuses a model with code that may do more than to compute."""
        for name, module in self._modules:
            if runs_users_code(module):
                raise NotReplayable(f"{name or 'the model'} runs code that is not transformers'")
            if module.training:
                raise NotReplayable(f"{name or 'the model'} is in training mode")

    def undoing(self) -> functools.partial[bool]:
        """Returns a function that takes back all assignments to the modules from now on, and says if there were any."""
        return functools.partial(_restore, [(each, dict(each), _version(each)) for each in self._dicts])


def _restore(saved: list[tuple[dict[str, Any], dict[str, Any], object]]) -> bool:
    changed = [(each, before) for each, before, version in saved if _version(each) != version]
    for each, before in changed:
        each.clear()
        each.update(before)
    return bool(changed)
