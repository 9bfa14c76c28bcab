"""Notices any change to a model that a recorded step would miss: a hook, a setting, a layer or a parameter."""

import functools
import operator
from typing import Any

import torch
from torch._C._dynamo.guards import dict_version
from torch.nn.modules import module as hooks

from wootz.torch import layers
from wootz.torch.proofs import is_stock
from wootz.torch.replay.stand_ins import NotReplayable

_forward_of = operator.attrgetter("forward")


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
        self._seen, self._seen_code = self._look(), self._code()
        self._hooks_made = -1
        self._hooked: list[tuple[str, dict[int, Any]]] = []

    def _look(self) -> list[Any]:
        return [layers.assignments(), *map(dict_version, self._dicts), *map(torch.Tensor.data_ptr, self._tensors)]

    def _code(self) -> list[Any]:
        return [*map(type, self._others), *map(_forward_of, self._kinds)]

    def has_other_code(self) -> bool:
        """Tells whether a module has another class, or a class another `forward`. It is asked once for a sequence."""
        return self._code() != self._seen_code

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def require_no_hooks(self) -> None:
        """Refuses while a layer has a hook, but for those by which transformers collects outputs on request."""
        if self._hooks_made != (made := torch.utils.hooks.RemovableHandle.next_id):
            found = [(name, each) for name, x in self._modules[1:] for each in (x._forward_hooks, x._forward_pre_hooks)]
            found += [("every module", each) for each in (hooks._global_forward_hooks, hooks._global_forward_pre_hooks)]
            self._hooked = [(name, each) for name, each in found if not all(map(is_stock, each.values()))]
            self._hooks_made = made
        for name, each in self._hooked:
            if not all(map(is_stock, each.values())):
                raise NotReplayable(f"{name} has a hook")

    def require_known_code(self) -> None:
        """Refuses a model with code that may do more than to compute."""
        for name, module in self._modules:
            own = vars(module).get("forward")
            code = type(module), type(module).forward, *([] if own is None else [getattr(own, "func", own)])
            if not all(is_stock(each) or str(each.__module__).startswith("wootz.") for each in code):
                raise NotReplayable(f"{name or 'the model'} runs code that is not transformers'")
            if module.training:
                raise NotReplayable(f"{name or 'the model'} is in training mode")

    def undoing(self) -> functools.partial[bool]:
        """Returns a function that takes back all assignments to the modules from now on, and says if there were any."""
        return functools.partial(_restore, [(each, dict(each), dict_version(each)) for each in self._dicts])


def _restore(saved: list[tuple[dict[str, Any], dict[str, Any], int]]) -> bool:
    changed = [(each, before) for each, before, version in saved if dict_version(each) != version]
    for each, before in changed:
        each.clear()
        each.update(before)
    return bool(changed)
