"""Finds which of our layers a module equals. A module is known by what it computes, and never by its name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from wootz.torch import layers
from wootz.torch.proofs import Draws, Tensor, agree, is_stock, outcome, stand_in

Forward = Callable[..., Any]
_NORMS = layers.llama_norm, layers.plain_norm, layers.gemma_norm, layers.layer_norm
_GATED_NORMS = layers.norm_then_gate, layers.gate_then_norm
_MLP_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
# The types of x and of the parameters, in which the forms of a norm round differently.
_MIXES = (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)


def _holds_only(module: Any, ndim: int) -> bool:
    """Tells whether it is a stock leaf with at most a `weight`, of so many axes, and a `bias`."""
    parameters = dict(module.named_parameters(recurse=False))
    if module._modules or not is_stock(type(module)) or parameters.keys() - {"weight", "bias"}:
        return False
    is_plain = all(type(x) is torch.nn.Parameter and x.is_floating_point() for x in parameters.values())
    return is_plain and ("weight" not in parameters or module.weight.ndim == ndim)


def matrix_of(module: Any) -> Tensor:
    """Returns the `[N, K]` by which a linear layer multiplies, or None for any other module."""
    if not _holds_only(module, 2) or module._parameters.get("weight") is None:
        return None
    if type(module) is torch.nn.Linear:
        return module.weight
    if type(module).__name__ == "Conv1D" and type(module).__module__ == "transformers.pytorch_utils":
        return module.weight.T
    if not isinstance(module, torch.nn.Linear) or list(inspect.signature(module.forward).parameters)[1:]:
        return None
    draw = Draws()
    x, weight, bias = draw.of_all_sizes(2, 8), draw(4, 8), None if module.bias is None else draw(4)
    theirs = outcome(lambda: stand_in(module, weight=weight, bias=bias).forward(x))
    return module.weight if agree(theirs, torch.nn.functional.linear(x, weight, bias)) else None


def is_lookup(module: Any) -> bool:
    """Tells whether it looks up rows, and does no more than to multiply them by an `embed_scale` if it has one."""
    if not isinstance(module, torch.nn.Embedding) or not _holds_only(module, 2) or module.max_norm is not None:
        return False
    if list(inspect.signature(module.forward).parameters)[1:]:
        return False
    weight, ids = Draws()(8, 4), torch.tensor([[5, 0, 7], [1, 5, 2]], device="cpu")
    buffers = {name: buffer.cpu() for name, buffer in module.named_buffers()}
    twin = stand_in(module, weight=weight, padding_idx=None, **buffers)
    return agree(outcome(lambda: twin.forward(ids)), outcome(lambda: layers.scaled(twin, weight[ids])))


def is_gated_mlp(module: Any) -> bool:
    return module._modules.keys() == _MLP_PARTS and is_stock(type(module))


def mlp_of(module: Any) -> Forward | None:
    """Returns the function that equals a gated MLP, whatever its three products are."""
    if not is_stock(type(module.act_fn)) or list(inspect.signature(module.forward).parameters)[1:]:
        return None
    draw = Draws()
    shapes = {"gate_proj": (48, 8), "up_proj": (48, 8), "down_proj": (8, 48)}
    parts = {
        name: functools.partial(torch.nn.functional.linear, weight=draw(*shape) / 3) for name, shape in shapes.items()
    }
    twin, x = stand_in(module, act_fn=module.act_fn.forward, **parts), draw.of_all_sizes(3, 8)
    theirs = outcome(lambda: twin.forward(x))
    equals = (
        mlp for mlp in (layers.silu_mlp, layers.gelu_mlp) if agree(theirs, outcome(functools.partial(mlp, twin, x)))
    )
    return next(equals, None)


def is_norm(module: Any) -> bool:
    return _holds_only(module, 1) and layers.eps_of(module) is not None


def norm_of(module: Any) -> Forward | None:
    """Returns the function that equals a norm in float32, and of those the nearest in bfloat16."""
    inputs = list(inspect.signature(module.forward).parameters)
    if len(getattr(module, "normalized_shape", [0])) != 1 or inputs[1:] not in ([], ["gate"]):
        return None
    width = next((len(x) for x in module.parameters()), getattr(module, "normalized_shape", [64])[0])

    def result(forward: Forward, x_dtype: Any = torch.float32, dtype: Any = torch.float32) -> Any:
        draw = Draws()
        twin = stand_in(module, **{name: draw(width).to(dtype) for name, _ in module.named_parameters()})
        return outcome(lambda: forward(twin, *(draw.of_all_sizes(2, width).to(x_dtype) for _ in inputs)))

    theirs = result(type(module).forward)
    errors = {form: 0.0 for form in (_GATED_NORMS if inputs[1:] else _NORMS) if agree(theirs, result(form))}
    for mix in _MIXES:
        if (theirs := result(type(module).forward, *mix)) is not None:
            results = {form: result(form, *mix) for form in errors}
            errors = {
                form: errors[form] + float((ours != theirs).sum()) * (theirs.dtype == torch.bfloat16)
                for form, ours in results.items()
                if ours is not None and ours.dtype == theirs.dtype
            }
    return min(errors, key=errors.__getitem__, default=None)
