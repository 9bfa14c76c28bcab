"""What a patched model's layers run. Eagerly they call the ops themselves, and under torch.compile the custom ops.

A pickled model names these classes and functions, so none may move or go.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.nn.modules import module as hooks

import wootz as wz
from wootz.core.arrays import to_torch
from wootz.core.weight import values
from wootz.torch import rebinding
from wootz.torch.custom_ops import number_of

# Tied layers put one tensor in a state dict, by which transformers knows them.
_UNPACKED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def ops() -> Any:
    return torch.ops.wootz if torch.compiler.is_compiling() else wz


@dataclass(frozen=True)
class _Description:
    """Models ask a layer's weight for these, as in `x.to(self.lm_head.weight.dtype)`."""

    dtype: Any
    device: Any
    shape: Any

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"this layer's weight is packed, and has no {name}: read it before wootz.torch.patch")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this layer's weight is packed: read it before wootz.torch.patch")


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """This layer holds a Weight instead of its `weight`. A layer becomes one in place, and so keeps its hooks."""

    assignments = 0  # to any such layer: one number is faster to watch than hundreds of layers
    is_transposed = False  # whether the checkpoint has `[K, N]`

    def hold(self, packed: wz.Weight, dtype: Any) -> None:
        self.packed, self.weight_dtype, self.number = packed, dtype, number_of(packed)

    @property
    def weight(self) -> _Description:
        shape = self.packed.shape[::-1] if self.is_transposed else self.packed.shape
        return _Description(self.weight_dtype, torch.device(self.packed.device), torch.Size(shape))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.hold(self.packed, self.weight_dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # it would be stored, and never used
            raise ValueError("this layer's weight is packed: change it before wootz.torch.patch")
        super().__setattr__(name, value)
        _Packed.assignments += 1

    def extra_repr(self) -> str:
        return repr(self.packed)

    def _require_lossless(self, name: str) -> None:
        if self.packed.format != str(self.weight_dtype).removeprefix("torch."):
            raise ValueError(
                f"{name} is quantized to {self.packed.format}, which a state dict cannot hold: "
                "save the model before wootz.torch.patch, or patch it without quantize"
            )

    def _name_in_state_dict(self, prefix: str) -> str:
        return f"{prefix}weight"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._require_lossless(name := self._name_in_state_dict(prefix))
        if (tensor := _UNPACKED.get(self.number)) is None:
            tensor = _UNPACKED[self.number] = to_torch(values(self.packed).copy())
            weakref.finalize(self.packed, _UNPACKED.pop, self.number, None)
        destination[name] = tensor.mT.contiguous() if self.is_transposed else tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state:
            raise ValueError(f"{prefix}weight is packed: load the state dict before wootz.torch.patch")
        super()._load_from_state_dict(state, prefix, *rest)


def is_packed(module: Any) -> bool:
    return isinstance(module, _Packed)


def assignments() -> int:
    return _Packed.assignments


def require_lossless(model: Any) -> None:
    """Refuse a model whose state dict cannot be made, as it has quantized layers."""
    for name, module in model.named_modules():
        if isinstance(module, _Packed):
            module._require_lossless(module._name_in_state_dict(f"{name}."))


class Linear(_Packed):
    def forward(self, x: Any) -> Any:
        # With a float weight, "int8" is exact too.
        if torch.compiler.is_compiling():
            return torch.ops.wootz.linear.packed(x, self.number, self.bias, activations="int8")
        return wz.linear(x, self.packed, self._parameters["bias"], activations="int8")


class Stack(_Packed):
    """It takes the place of a parameter with one matrix for each expert."""

    def forward(self, x: Any, ids: Any, bias: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.ops.wootz.expert_linear.packed(x, self.number, ids, bias, activations="int8")
        return wz.expert_linear(x, self.packed, ids, bias, activations="int8")

    def _name_in_state_dict(self, prefix: str) -> str:
        return prefix.removesuffix(".")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ValueError('these experts are packed, and only set_experts_implementation("wootz") can run them')

    __getitem__ = transpose = __torch_function__


class Embedding(_Packed):
    def forward(self, ids: Any) -> Any:
        dtype = self.like_weight.dtype
        if torch.compiler.is_compiling():
            return scaled(self, torch.ops.wootz.embedding.packed(self.number, ids, out_dtype=dtype))
        return scaled(self, wz.embedding(self.packed, ids, out_dtype=dtype))


def lookup(module: Any, ids: Any) -> Any:
    """An embedding that is no head keeps its weight, as packing would not make it faster."""
    return scaled(module, ops().embedding(module.weight, ids))


def scaled(embedding: Any, rows: Any) -> Any:
    scale = getattr(embedding, "embed_scale", None)
    if scale is None:
        return rows
    return rows * (scale.to(rows.dtype) if isinstance(scale, torch.Tensor) else scale)


def eps_of(norm: Any) -> Any:
    settings = norm.__dict__
    return settings.get("variance_epsilon", settings.get("eps"))


def llama_norm(module: Any, x: Any) -> Any:
    dtype = torch.promote_types(x.dtype, module.weight.dtype)
    return ops().rms_norm(x, module.weight, eps=eps_of(module), round_normed=x.dtype, out_dtype=dtype)


def plain_norm(module: Any, x: Any) -> Any:
    return ops().rms_norm(x, module._parameters.get("weight"), eps=eps_of(module))


def gemma_norm(module: Any, x: Any) -> Any:
    return ops().rms_norm(x, module.weight, eps=eps_of(module), weight_offset=1.0)


def layer_norm(module: Any, x: Any) -> Any:
    parameters = module._parameters
    return ops().layer_norm(x, parameters.get("weight"), parameters.get("bias"), eps=eps_of(module))


def norm_then_gate(module: Any, x: Any, gate: Any = None) -> Any:
    if gate is None or gate.shape != x.shape:
        return type(module).forward(module, x, gate)
    return ops().silu_mul(gate, llama_norm(module, x)).to(x.dtype)


def gate_then_norm(module: Any, x: Any, gate: Any = None) -> Any:
    if gate is None or gate.shape != x.shape:
        return type(module).forward(module, x, gate)
    groups = ops().silu_mul(gate.float(), x).unflatten(-1, (-1, getattr(module, "group_size", x.shape[-1])))
    return module.weight * ops().rms_norm(groups, eps=eps_of(module), out_dtype=x.dtype).flatten(-2)


def is_hooked(module: Any) -> bool:
    """Tells whether a call of the module's activation does more than its class says, which a fused op would pass by."""
    if (activation := module._modules.get("act_fn")) is None:
        return False
    own = activation._forward_hooks or activation._forward_pre_hooks or "forward" in activation.__dict__
    return bool(own or hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def silu_mlp(module: Any, x: Any) -> Any:
    if is_hooked(module):
        return type(module).forward(module, x)
    return module.down_proj(ops().silu_mul(module.gate_proj(x), module.up_proj(x)))


def gelu_mlp(module: Any, x: Any) -> Any:
    if is_hooked(module):
        return type(module).forward(module, x)
    return module.down_proj(ops().gelu_mul(module.gate_proj(x), module.up_proj(x)))


attention_block = rebinding.forward  # its name in the pickles of earlier releases
