"""Decides what `patch` does with each module of a model, before anything is changed."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch

from wootz.torch import attention, experts, forms, layers, rebinding, sources
from wootz.torch.proofs import is_stock, is_users, while_unchanged

_BY_DESIGN = "does no work worth replacing"
_LARGE = 1 << 20  # a product with so many weights deserves torch's threads


class Shared(NamedTuple):
    """One matrix to pack, and the layers that are tied to it."""

    name: str
    layers: list[Any]
    is_transposed: bool
    role: Literal["body", "head", "router"]  # the last two are small, or sensitive to rounding


class Survey:
    def __init__(self, model: Any) -> None:
        self.replaced: dict[str, str] = {}  # what each module will run, by its name
        self.left_alone: dict[str, str] = {}  # the reasons
        self.expected: dict[str, str] = {}  # those of them that one would expect to be replaced
        self.leaves_light_work = True
        self.attending: dict[Any, str] = {}  # the name of our attention, for each part of the model that gets it
        self.experts: dict[str, Any] = {}
        self.forwards: dict[Any, Callable[..., Any]] = {}
        self._matrices: dict[int, Shared] = {}
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._habits = sources.habits_of(model)
        self._norms: dict[Any, forms.Forward | None] = {}
        self._survey_attention()
        self._survey_experts()
        # The linear layers go first, so that a tied embedding finds its matrix.
        for name, module in sorted(self._modules.items(), key=lambda item: isinstance(item[1], torch.nn.Embedding)):
            if _has_own_forward(module):
                self._leave(name, "has a forward of its own")
            elif is_stock(type(module)) and is_users(type(module).forward):
                self._leave(name, "has had its class's forward replaced")
            elif not experts.is_registered(module):
                self._survey(name, module)

    @property
    def matrices(self) -> list[Shared]:
        return list(self._matrices.values())

    def _leave(self, name: str, reason: str) -> None:
        self.left_alone[name] = reason
        if reason != _BY_DESIGN:
            self.expected[name] = reason
            if any(x.numel() >= _LARGE for x in self._modules[name].parameters(recurse=False)):
                self.leaves_light_work = False

    def _replace(self, name: str, what: str, forward: Callable[..., Any] | None = None) -> None:
        self.replaced[name] = f"{self.replaced[name]}, {what}" if name in self.replaced else what
        if forward:
            module = self._modules[name]
            self.forwards[module] = forward if forward is rebinding.forward else while_unchanged(module, forward)

    def _survey_attention(self) -> None:
        import transformers

        parts = [module for module in self._modules.values() if isinstance(module, transformers.PreTrainedModel)]
        # Parts with one config have one attention. The innermost holds the layers, and knows best what they support.
        obstacles = {id(part.config): attention.obstacle(part, self._habits) for part in parts}
        self.attending = {x: attention.name_for(x, self._habits) for x in parts if not obstacles[id(x.config)]}
        for name, module in self._modules.items():
            if attention.asks_registry(module):
                config = id(getattr(module, "config", None))
                if reason := obstacles.get(config, "has a config of its own"):
                    self._leave(name, reason)
                else:
                    self._replace(name, "attention")
            elif _is_attention(module) and not any(map(_is_attention, list(module.modules())[1:])):
                self._leave(name, "computes attention without transformers' AttentionInterface")

    def _survey_experts(self) -> None:
        """They have their function by their config, so either all are replaced or none is."""
        found = {name: module for name, module in self._modules.items() if experts.is_registered(module)}
        reasons = ("has a forward of its own" if _has_own_forward(x) else experts.obstacle(x) for x in found.values())
        reason = next(filter(None, reasons), None)
        for name, module in found.items():
            if reason:
                self._leave(name, reason)
            else:
                self.experts[name] = module
                self._replace(name, "expert_linear")

    def _survey(self, name: str, module: Any) -> None:
        if (matrix := forms.matrix_of(module)) is not None:
            self._survey_linear(name, module, is_transposed=matrix is not module.weight)
        elif forms.is_lookup(module):
            self._survey_embedding(name, module)
        elif forms.is_norm(module):
            self._survey_norm(name, module)
        elif forms.is_gated_mlp(module):
            if forward := forms.mlp_of(module):
                self._replace(name, "silu_mul" if forward is layers.silu_mlp else "gelu_mul", forward)
            else:
                self._leave(name, "has an activation that wootz lacks")
        else:
            self._survey_functions(name, module)

    def _survey_linear(self, name: str, module: Any, is_transposed: bool) -> None:
        if name.rpartition(".")[2] in self._habits.weights_read:
            self._leave(name, "has its weight read by the model's own code")
            return
        is_in_layer = any(part.isdecimal() for part in name.split("."))
        role: Any = "router" if self._is_router(name) else "body" if is_in_layer else "head"
        self._matrices.setdefault(id(module.weight), Shared(name, [], is_transposed, role)).layers.append(module)
        self._replace(name, "linear")

    def _is_router(self, name: str) -> bool:
        """Tells whether it chooses among the experts beside it, or is part of what does."""
        parent, _, own = name.rpartition(".")
        if "router" in parent.rpartition(".")[2]:
            return True
        return ("gate" in own or "router" in own) and "experts" in self._modules[parent]._modules

    def _survey_embedding(self, name: str, module: Any) -> None:
        shared = self._matrices.get(id(module.weight))
        if shared and name.rpartition(".")[2] not in self._habits.weights_read:
            shared.layers.append(module)
            self._replace(name, "embedding")
        else:
            self._replace(name, "embedding", layers.lookup)

    def _survey_norm(self, name: str, module: Any) -> None:
        settings = [value for value in vars(module).values() if isinstance(value, int | float | str | tuple)]
        key = type(module), repr(settings), tuple((name, x.shape) for name, x in module.named_parameters())
        if key not in self._norms:
            self._norms[key] = forms.norm_of(module)
        if forward := self._norms[key]:
            self._replace(name, "layer_norm" if forward is layers.layer_norm else "rms_norm", forward)
        else:
            self._leave(name, "is a norm that wootz lacks")

    def _survey_functions(self, name: str, module: Any) -> None:
        kind, own = type(module), list(module.parameters(recurse=False))
        found = rebinding.rebound(kind.forward) if is_stock(kind) else None
        if found and found.replaced:
            self._replace(name, ", ".join(sorted(found.replaced)), rebinding.forward)
        if name in self.left_alone:
            return
        if found and found.unproven:
            self._leave(name, f"has a form of {', '.join(sorted(found.unproven))} that wootz lacks")
        elif name not in self.replaced and (own or kind.__name__.endswith("RotaryEmbedding")):
            self._leave(name, _BY_DESIGN if self._is_light(name, module) else f"is a {kind.__name__}")

    def _is_light(self, name: str, module: Any) -> bool:
        if isinstance(module, torch.nn.Embedding):
            return True
        is_depthwise = isinstance(module, torch.nn.Conv1d) and module.groups == module.in_channels
        has_matrix = any(x.ndim > 1 for x in module.parameters(recurse=False))
        return is_stock(type(module)) and (is_depthwise or not has_matrix or self._is_router(name))


def _has_own_forward(module: Any) -> bool:
    return hasattr(module, "_hf_hook") or "forward" in vars(module)


def _is_attention(module: Any) -> bool:
    return type(module).__name__.endswith("Attention")
