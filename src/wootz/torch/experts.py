"""Our entry in transformers' registry of functions for a layer's experts."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

import wootz as wz
from wootz.torch import layers
from wootz.torch.layers import ops
from wootz.torch.proofs import Draws, Tensor, agree, is_stock, outcome, stand_in, while_unchanged

NAME = "wootz"


def register() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(NAME, forward)


def is_registered(module: Any) -> bool:
    """Tells whether it asks the registry what to run. Its flags then say all that its class would do."""
    return hasattr(module, "_apply_gate") and "is_transposed" in vars(module)


def _matrices(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def obstacle(module: Any) -> str | None:
    """Says why these experts cannot be packed, if they cannot."""
    matrices: list[Any] = [getattr(module, name, None) for name in _matrices(module)]
    if not is_stock(type(module)) or not all(type(x) is torch.nn.Parameter and x.is_floating_point() for x in matrices):
        return f"is a {type(module).__name__}"
    if getattr(module, "_is_expert_parallel", False):
        return "has experts on other ranks"
    if not all(x.is_cpu for x in matrices):
        return "has experts on a GPU"
    return None


def convert(module: Any, pack: Callable[[Tensor], wz.Weight]) -> None:
    for name in _matrices(module):
        matrices, stack = getattr(module, name), layers.Stack().eval()
        stack.is_transposed = module.is_transposed
        stack.hold(pack(matrices.mT if module.is_transposed else matrices), matrices.dtype)
        delattr(module, name)
        module.add_module(name, stack)
    module.register_load_state_dict_pre_hook(_refuse_to_load)
    module.wootz_gate = while_unchanged(module, _gate_of(module), _own_gate)
    module.config._experts_implementation_internal = NAME


def _refuse_to_load(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in _matrices(module):
        if prefix + name in state:
            raise ValueError(f"{prefix}{name} is packed: load the state dict before wootz.torch.patch")


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def product(name: str, x: Tensor) -> Tensor:
        return getattr(module, name)(x, top_k_index, getattr(module, f"{name}_bias") if module.has_bias else None)

    if not hasattr(module, "wootz_gate"):  # its model was built from a patched one's config
        return inspect.unwrap(type(module).forward)(module, hidden_states, top_k_index, top_k_weights)
    up, down = _matrices(module)
    gate = _own_gate if layers.is_hooked(module) else module.wootz_gate
    out = product(down, gate(module, product(up, hidden_states).flatten(0, 1)).unflatten(0, top_k_index.shape))
    if getattr(module, "has_post_expert_norm", False):
        out = module._apply_post_expert_norm(out.flatten(0, 1), top_k_index.flatten()).view(out.shape)
    return ops().weighted_sum(out, top_k_weights, out_dtype=hidden_states.dtype)


def _own_gate(module: Any, x: Tensor) -> Tensor:
    return module._apply_gate(x) if getattr(module, "has_gate", True) else module.act_fn(x)


def _silu_gate(module: Any, x: Tensor) -> Tensor:
    return ops().silu_mul(*x.chunk(2, -1))


def _gelu_gate(module: Any, x: Tensor) -> Tensor:
    return ops().gelu_mul(*x.chunk(2, -1))


def _clamped_gate(module: Any, x: Tensor) -> Tensor:
    return ops().silu_mul(x[:, ::2], x[:, 1::2], alpha=module.alpha, limit=module.limit, up_offset=1.0)


def _gate_of(module: Any) -> Callable[[Any, Tensor], Tensor]:
    x = Draws().of_all_sizes(64)
    activation = module._modules.get("act_fn")
    if activation is not None and not is_stock(type(activation)):
        return _own_gate
    twin = stand_in(module, **{} if activation is None else {"act_fn": activation.forward})
    theirs = outcome(lambda: _own_gate(twin, x))
    fused = _silu_gate, _gelu_gate, _clamped_gate
    return next((gate for gate in fused if agree(theirs, outcome(functools.partial(gate, twin, x)))), _own_gate)
