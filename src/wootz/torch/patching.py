"""Switching one transformers model to these kernels."""

import copy
import functools
import inspect
import logging
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

import wootz as wz
from wootz.core.dtypes import one_of
from wootz.core.errors import prefixed
from wootz.torch import layers, threads

Model = TypeVar("Model")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_MLPS = {"silu": layers.silu_mlp, "swish": layers.silu_mlp, "gelu_pytorch_tanh": layers.gelu_mlp}
_BY_DESIGN = "does no work worth replacing"


class Family(NamedTuple):
    name: str  # with which the names of transformers' classes start
    is_gemma: bool = False  # its norms add 1 to their weight, and its activation has another key


# By `model_type`.
FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3"),
    "gemma2": Family("Gemma2", is_gemma=True),
    "gemma3_text": Family("Gemma3", is_gemma=True),
}


def patch(model: Model, *, quantize: str | None = None) -> Model:
    """Switch a Llama, Mistral, Qwen2, Qwen3, Gemma 2 or Gemma 3 text model to wootz's kernels, in place, for inference.

    Its matrices are packed, or with `quantize` rounded to a format of `wootz.quantize` (the head to 8 bits), and the
    originals let go. Give the model its device and type first. Afterwards `model.wootz_left_alone` names the layers
    that torch still runs, each with the reason; a warning names those that one would expect to be replaced.
    """
    with prefixed("patch"):
        _patch(model, None if quantize is None else wz.quantize(wz.zeros((0, 32), "float32"), quantize).format)
    return model


def _patch(model: Any, quantize: str | None) -> None:
    family = _family_of(model, quantize)
    model.eval().requires_grad_(False)
    _use_our_attention(model)
    left_alone: dict[str, str] = {}
    packed: dict[str, wz.Weight] = {}
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_tied = head is not None and getattr(head, "weight", None) is getattr(table, "weight", ...) and _is_plain(head)
    # The head goes first, so that a tied embedding finds it packed.
    for name, module in sorted(model.named_modules(), key=lambda item: item[1] is not head):
        if hasattr(module, "_hf_hook") or "forward" in vars(module):
            left_alone[name] = "has a forward of its own"
        elif _is_plain(module) or (module is table and is_tied and "head" in packed and _is_lookup(table)):
            # Scores and other heads are small, and as sensitive as the language model's.
            format = quantize and ("q8_0" if ".layers." not in f".{name}" else quantize)
            with prefixed(name):
                weight = packed["head"] if module is table else _packed(module.weight, format)
            packed["head" if module is head else name] = weight
            _convert(module, layers.Embedding if module is table else layers.Linear, weight)
        elif forward := _forward_for(module, family):
            # Libraries read the signature, and drop the inputs that it lacks.
            module.forward = functools.update_wrapper(functools.partial(forward, module), module.forward, (), ())
        elif reason := _reason_to_leave(module, family):
            left_alone[name] = reason
    model.wootz_left_alone = left_alone
    if quantize:
        for part in {model, model.base_model}:
            part.save_pretrained = functools.partial(_save_pretrained, part)
            part.push_to_hub = functools.partial(_push_to_hub, part)
    model.tie_weights = functools.partial(_tie_weights, model)
    if isinstance(head, layers.Linear):
        model.resize_token_embeddings = _refuse_to_resize
    _report(left_alone)


def _family_of(model: Any, quantize: str | None) -> Family:
    """Return its family, or raise unless the model can be patched, before anything is changed."""
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model needs to be a transformers model, got {type(model).__name__}")
    if hasattr(model, "wootz_left_alone"):
        raise ValueError("model is patched already")
    if model.config.model_type not in FAMILIES or not type(model.base_model).__module__.startswith(
        "transformers.models."
    ):
        raise ValueError(f"model needs to be transformers' own {one_of(list(FAMILIES))}, got {type(model).__name__}")
    if model.config.model_type == "gemma2" and getattr(model.config, "use_bidirectional_attention", False):
        # In transformers its masks stay causal, so the result would depend on whether a batch is padded.
        raise ValueError("use_bidirectional_attention is not supported for Gemma 2")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype not in _TYPES:
            raise TypeError(f"{name} needs type float32, float16 or bfloat16, got {parameter.dtype}")
        if not parameter.is_cpu:
            wz.zeros(0, "float32", str(parameter.device))
        if quantize and parameter.ndim == 2 and not parameter.detach().sum(dtype=torch.float32).isfinite():
            raise ValueError(f"{name} needs to be finite to be quantized")
    return FAMILIES[model.config.model_type]


class _Registration:
    """Creating one makes our attention known to transformers, and again in any process that unpickles the model."""

    def __init__(self) -> None:
        import transformers
        from transformers.masking_utils import sdpa_mask

        transformers.AttentionInterface.register("wootz", layers.attend)
        transformers.AttentionMaskInterface.register("wootz", sdpa_mask)  # without one, padding would be dropped

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


def _use_our_attention(model: Any) -> None:
    model.base_model._wootz_registration = _Registration()
    shared, own = model.config, copy.deepcopy(model.config)  # other models may have been built on the same one
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own
    model.set_attn_implementation("wootz")


def _tie_weights(model: Any, *arguments: Any, **options: Any) -> None:
    """Skip layers that share a Weight: transformers looks for their parameters, which they no longer have."""
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    if getattr(head, "packed", None) is not getattr(table, "packed", ...):
        type(model).tie_weights(model, *arguments, **options)


def _save_pretrained(
    model: Any, save_directory: Any, is_main_process: bool = True, state_dict: Any = None, *more: Any, **options: Any
) -> Any:
    """Refuse in time: transformers makes the folder and writes the config before it asks for the state dict."""
    if state_dict is None:
        layers.require_lossless(model)
    return type(model).save_pretrained(model, save_directory, is_main_process, state_dict, *more, **options)


def _push_to_hub(model: Any, *arguments: Any, **options: Any) -> Any:
    """Refuse in time: transformers creates the repository before it saves."""
    layers.require_lossless(model)
    return type(model).push_to_hub(model, *arguments, **options)


def _refuse_to_resize(*_: Any, **__: Any) -> None:
    """Refuse in time: transformers would resize the embedding, and then fail at the head."""
    raise ValueError("the head is packed: resize the embeddings before wootz.torch.patch")


def _is_lookup(table: Any) -> bool:
    """Return whether `layers.Embedding` does all that it does."""
    kind = type(table)
    is_gemmas = kind.__module__.startswith("transformers.models.gemma") and hasattr(table, "embed_scale")
    return (kind is torch.nn.Embedding or is_gemmas) and table.max_norm is None


def _is_plain(module: Any) -> bool:
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter


def _packed(matrix: Any, format: str | None) -> wz.Weight:
    return wz.quantize(matrix, format) if format else wz.pack(matrix)


def _convert(module: Any, kind: type, weight: wz.Weight) -> None:
    original = module.weight
    del module.weight
    module.__class__ = kind
    module.hold(weight, original.dtype)
    if kind is layers.Embedding:  # follows `model.to(dtype)`, which decides the activations' type
        module.register_buffer("like_weight", original.new_empty(0), persistent=False)


def _role(module: Any, family: Family) -> str:
    """Return a word such as "MLP" for transformers' own class of this family, and "" for any other."""
    kind = type(module)
    return kind.__name__.removeprefix(family.name) if kind.__module__.startswith("transformers.models.") else ""


def _forward_for(module: Any, family: Family) -> Callable[..., Any] | None:
    role = _role(module, family)
    if role == "RMSNorm":
        return layers.gemma_norm if family.is_gemma else layers.llama_norm
    if role in ("Model", "TextModel"):
        return threads.forward_alone
    if role == "MLP":
        return _MLPS.get(getattr(module.config, "hidden_activation" if family.is_gemma else "hidden_act"))
    if role == "Attention" and "cache" in inspect.signature(module.forward).parameters:
        return layers.attention_block
    return None


def _reason_to_leave(module: Any, family: Family) -> str | None:
    role = _role(module, family)
    if role == "MLP":
        return "has an activation that wootz lacks"
    if role == "Attention":
        return "applies its own RoPE in this release of transformers"
    if isinstance(module, torch.nn.Embedding) or role == "RotaryEmbedding":
        return _BY_DESIGN
    return f"is a {type(module).__name__}" if any(True for _ in module.parameters(recurse=False)) else None


def _report(left_alone: dict[str, str]) -> None:
    for name, reason in left_alone.items():
        logging.getLogger("wootz").info("patch: left %s alone, which %s", name, reason)
    if unusual := [f"{name}, which {reason}" for name, reason in left_alone.items() if reason != _BY_DESIGN]:
        others = f", and {len(unusual) - 1} more in model.wootz_left_alone" if len(unusual) > 1 else ""
        warnings.warn(f"patch: torch still runs {unusual[0]}{others}", wz.FallbackWarning, stacklevel=4)
