"""Our entries in transformers' registries of attention functions and of masks."""

import inspect
from typing import Any

import torch

from wootz.torch.layers import ops
from wootz.torch.proofs import Tensor, is_users, runs_users_code, users_hooks
from wootz.torch.replay.stand_ins import History, Length, Visibility
from wootz.torch.sources import Habits

_NAME, _ALWAYS_MASKED = "wootz", "wootz_masked"
# The options that `attend` follows, and those that say what its mask says too.
_OPTIONS = {"scaling", "softcap", "s_aux", "is_causal", "dropout", "sliding_window", "position_ids"}
_OPTIONS |= {"query", "key", "value", "attention_mask", "output_attentions"}
_OPTIONS |= {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


def register() -> None:
    import transformers

    for name, mask in ((_NAME, _make_mask), (_ALWAYS_MASKED, _always_make_mask)):
        transformers.AttentionInterface.register(name, attend)
        transformers.AttentionMaskInterface.register(name, mask)  # without one, padding would be dropped


def name_for(model: Any, habits: Habits) -> str:
    """SDPA's masks are left out where they are plain, and then a layer's `is_causal` decides. Not all can have that."""
    has_flags_unchecked = model.config._attn_implementation != "sdpa" and any(map(_looks_ahead, model.modules()))
    return _ALWAYS_MASKED if habits.mends_sdpa or has_flags_unchecked else _NAME


def asks_registry(module: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names


def is_foreign(module: Any) -> bool:
    """Tells whether it is a layer of attention that does not call `attend`."""
    return asks_registry(module) and module.config._attn_implementation not in (_NAME, _ALWAYS_MASKED)


def obstacle(model: Any, habits: Habits) -> str | None:
    """Says why a model, or one that is part of another, cannot have our attention, if it cannot."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if not model._can_set_attn_implementation():
        return "computes attention without transformers' AttentionInterface"
    name = model.config._attn_implementation
    if name in ALL_ATTENTION_FUNCTIONS and is_users(ALL_ATTENTION_FUNCTIONS[name]):
        return f"has an attention function of its own, {name}"
    if name != "sdpa" and any(map(_hands_mask_to_user, model.modules())):  # our masks are those of SDPA
        return f"shares the masks of {name} attention with a hook, or with code that is not transformers'"
    if unknown := habits.attention_options - _OPTIONS:
        return f"gives its attention {', '.join(sorted(unknown))}, which wootz lacks"
    if habits.lists_attentions:
        return "acts on the name of its attention function"
    if not (model._supports_sdpa or model._supports_flash_attn):
        return "supports no other attention than its own"
    return None


def _hands_mask_to_user(module: Any) -> bool:
    is_watched = runs_users_code(module) or users_hooks(module._forward_hooks, module._forward_pre_hooks)
    return bool(is_watched) and any("mask" in name for name in inspect.signature(module.forward).parameters)


def _looks_ahead(module: Any) -> bool:
    return getattr(module, "is_causal", True) is False


def _make_mask(*arguments: Any, **options: Any) -> Any:
    """Makes the masks of SDPA, which cover windows too."""
    from transformers.masking_utils import sdpa_mask

    if isinstance(options.get("kv_length"), Length):
        return Visibility.of(**options)
    return sdpa_mask(*arguments, **options)


def _always_make_mask(*arguments: Any, **options: Any) -> Any:
    return _make_mask(*arguments, **options | {"allow_is_causal_skip": False})


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Attends for transformers' AttentionInterface."""
    if module.training:
        raise ValueError("a patched model is for inference only: call model.eval()")
    q, options = query.transpose(1, 2), {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if isinstance(key, History):
        return key.attend(q, value, attention_mask, **options), None
    k, v = key.transpose(1, 2), value.transpose(1, 2)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    if causal := bool(attention_mask is None and q.shape[1] > 1 and is_causal):
        k, v = k[:, : q.shape[1]], v[:, : q.shape[1]]  # more keys than queries are a static cache's empty slots
    if attention_mask is not None and attention_mask.dtype != torch.bool:
        if not attention_mask.is_floating_point():
            raise ValueError(f"a 4D attention mask needs to be boolean or float, got {attention_mask.dtype}")
        if not ((attention_mask == 0) | (attention_mask <= -1e4)).all():
            return _with_bias(query, key, value, attention_mask, **options), None
        attention_mask = attention_mask == 0
    return ops().attention(q, k, v, causal=causal, mask=attention_mask, **options), None


def _with_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: Any, softcap: Any, sinks: Tensor) -> Tensor:
    """Leaves a mask that adds to the scores to torch."""
    if softcap is not None or sinks is not None:
        raise ValueError("with a soft cap or sinks, a 4D mask needs to be boolean, or only 0 and the lowest float")
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale, enable_gqa=True)
    return out.transpose(1, 2).contiguous()
