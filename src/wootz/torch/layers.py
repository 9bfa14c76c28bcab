"""What a patched model's layers run. Eagerly they call the ops themselves, and under torch.compile the custom ops."""

import weakref
from typing import Any

import torch

import wootz as wz
from wootz.core.arrays import to_torch
from wootz.core.weight import values
from wootz.torch.custom_ops import number_of

# Tied layers put one tensor in a state dict, by which transformers knows them.
_UNPACKED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _ops() -> Any:
    return torch.ops.wootz if torch.compiler.is_compiling() else wz


class _Packed(torch.nn.Module):  # type: ignore[misc]
    """This layer holds a Weight instead of its `weight`. A layer becomes one in place, and so keeps its hooks."""

    def hold(self, packed: wz.Weight, dtype: Any) -> None:
        self.packed, self.weight_dtype, self.number = packed, dtype, number_of(packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.hold(self.packed, self.weight_dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # it would be stored, and never used
            raise ValueError("this layer's weight is packed: change it before wootz.torch.patch")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return repr(self.packed)

    def _require_lossless(self, name: str) -> None:
        if self.packed.format != str(self.weight_dtype).removeprefix("torch."):
            raise ValueError(
                f"{name} is quantized to {self.packed.format}, which a state dict cannot hold: "
                "save the model before wootz.torch.patch, or patch it without quantize"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._require_lossless(f"{prefix}weight")
        if (tensor := _UNPACKED.get(self.number)) is None:
            tensor = _UNPACKED[self.number] = to_torch(values(self.packed).copy())
            weakref.finalize(self.packed, _UNPACKED.pop, self.number, None)
        destination[f"{prefix}weight"] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weight" in state:
            raise ValueError(f"{prefix}weight is packed: load the state dict before wootz.torch.patch")
        super()._load_from_state_dict(state, prefix, *rest)


def require_lossless(model: Any) -> None:
    """Refuse a model whose state dict cannot be made, as it has quantized layers."""
    for name, module in model.named_modules():
        if isinstance(module, _Packed):
            module._require_lossless(f"{name}.weight")


class Linear(_Packed):
    def forward(self, x: Any) -> Any:
        # With a float weight, "int8" is exact too.
        if torch.compiler.is_compiling():
            return torch.ops.wootz.linear.packed(x, self.number, self.bias, activations="int8")
        return wz.linear(x, self.packed, self.bias, activations="int8")


class Embedding(_Packed):
    def forward(self, ids: Any) -> Any:
        dtype = self.like_weight.dtype
        if torch.compiler.is_compiling():
            rows = torch.ops.wootz.embedding.packed(self.number, ids, out_dtype=dtype)
        else:
            rows = wz.embedding(self.packed, ids, out_dtype=dtype)
        return rows * self.embed_scale.to(dtype) if hasattr(self, "embed_scale") else rows


def llama_norm(module: Any, x: Any) -> Any:
    dtype = torch.promote_types(x.dtype, module.weight.dtype)
    return _ops().rms_norm(x, module.weight, eps=module.variance_epsilon, round_normed=x.dtype, out_dtype=dtype)


def gemma_norm(module: Any, x: Any) -> Any:
    return _ops().rms_norm(x, module.weight, eps=module.eps, weight_offset=1.0)


def _has_hooks(mlp: Any) -> bool:
    """Return whether its activation has hooks, which the fused op would pass by."""
    activation = mlp._modules["act_fn"]  # faster than the attribute
    return bool(activation._forward_hooks or activation._forward_pre_hooks)


def silu_mlp(module: Any, x: Any) -> Any:
    if _has_hooks(module):
        return type(module).forward(module, x)
    return module.down_proj(_ops().silu_mul(module.gate_proj(x), module.up_proj(x)))


def gelu_mlp(module: Any, x: Any) -> Any:
    if _has_hooks(module):
        return type(module).forward(module, x)
    return module.down_proj(_ops().gelu_mul(module.gate_proj(x), module.up_proj(x)))


def attention_block(
    module: Any,
    hidden_states: Any,
    position_embeddings: Any,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> Any:
    """transformers has no extension point for RoPE, so the block around it is replaced."""
    # Another attention has its own kind of mask, and may need what is not passed on here.
    if module.config._attn_implementation_internal != "wootz" or "past_key_values" in kwargs:
        kwargs |= {} if cache is None else {"cache": cache}
        return type(module).forward(module, hidden_states, position_embeddings, attention_mask, **kwargs)
    ops, (batch, tokens, _) = _ops(), hidden_states.shape
    q, k, v = (
        projection(hidden_states).view(batch, tokens, -1, module.head_dim)
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q), module.k_norm(k)
    # The model has looked up a row for each token, with both halves alike.
    cos, sin = (table.reshape(-1, module.head_dim)[:, : module.head_dim // 2] for table in position_embeddings)
    positions = torch.arange(len(cos), device=cos.device).view(position_embeddings[0].shape[:-1])
    q, k, v = (x.transpose(1, 2) for x in (ops.rope(q, cos, sin, positions), ops.rope(k, cos, sin, positions), v))
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx, kwargs=kwargs)
    options = {"scaling": module.scaling, "is_causal": kwargs.get("is_causal")}
    cap = module.attn_logit_softcapping if type(module).__name__ == "Gemma2Attention" else None
    attended, _ = attend(module, q, k, v, attention_mask, softcap=cap, **options)
    return module.o_proj(attended.view(batch, tokens, -1)), None


def attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Any, None]:
    """Attend for transformers' AttentionInterface, with the masks that it makes for SDPA, which cover windows too."""
    if module.training:
        raise ValueError("a patched model is for inference only: call model.eval()")
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    causal = attention_mask is None and q.shape[1] > 1 and (module.is_causal if is_causal is None else is_causal)
    if causal:  # without a mask, more keys than queries are a static cache's empty slots
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]
    mask = None if attention_mask is None else _as_boolean(attention_mask)
    return _ops().attention(q, k, v, causal=causal, scale=scaling, softcap=softcap, mask=mask), None


def _as_boolean(mask: Any) -> Any:
    if mask.dtype == torch.bool:
        return mask
    if not mask.is_floating_point() or not ((mask == 0) | (mask <= -1e4)).all():
        raise ValueError("a 4D attention mask needs to be boolean, or to hold only 0 and the lowest float")
    return mask == 0
