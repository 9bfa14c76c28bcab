"""Switches one transformers model to these kernels. A pickled model names what is here, so none of it may move."""

import copy
import functools
import logging
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import wootz as wz
from wootz.core.errors import prefixed
from wootz.torch import attention, experts, layers, threads
from wootz.torch.replay import decoding
from wootz.torch.survey import Survey

Model = TypeVar("Model")
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def patch(model: Model, *, quantize: str | None = None, replay: bool = True) -> Model:
    """Switches a transformers model to wootz's kernels wherever they are shown to be equal, in place, for inference.

    Its matrices are packed, or with `quantize` rounded to a format of `wootz.quantize` (the head to 8 bits), and the
    originals let go. Give the model its device and type first. Afterwards `model.wootz_replaced` names the layers that
    changed, and `model.wootz_left_alone` those that torch still runs, each with the reason; a warning names those that
    one would expect to be replaced. With `replay`, a decode step is recorded once, and then runs without Python.
    """
    with prefixed("patch"):
        format = None if quantize is None else wz.quantize(wz.zeros((0, 32), "float32"), quantize).format
        _require_patchable(model, format)
        _patch(model, format, replay)
    return model


def _require_patchable(model: Any, quantize: str | None) -> None:
    import transformers

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model needs to be a transformers model, got {type(model).__name__}")
    if any(hasattr(module, "wootz_left_alone") or isinstance(module, layers.Linear) for module in model.modules()):
        raise ValueError("model is patched already")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype not in _TYPES:
            raise TypeError(f"{name} needs type float32, float16 or bfloat16, got {parameter.dtype}")
        if not parameter.is_cpu:
            wz.zeros(0, "float32", str(parameter.device))
        if quantize and parameter.ndim >= 2 and not parameter.detach().sum(dtype=torch.float32).isfinite():
            raise ValueError(f"{name} needs to be finite to be quantized")


def _patch(model: Any, quantize: str | None, replay: bool) -> None:
    survey = Survey(model)  # it changes nothing
    if not survey.replaced:
        name, reason = next(iter(survey.expected.items()), ("", "has no layer that wootz knows"))
        raise ValueError(f"nothing in {type(model).__name__} can be replaced: {name or 'it'} {reason}")
    model.eval().requires_grad_(False)
    model.base_model._wootz_registration = _Registration()
    _own_configs(model)
    for part, name in survey.attending.items():
        part.config._attn_implementation_internal = name
    _pack(survey, quantize)
    for module, forward in survey.forwards.items():
        _override(module, "forward", forward)
    model.wootz_replaced, model.wootz_left_alone = survey.replaced, survey.left_alone
    if replay and model.can_generate() and "forward" not in vars(model):
        model.wootz_decoder = decoding.Decoder()
        _override(model, "forward", decoding.forward)
    if survey.leaves_light_work:
        _rest_threads(model)
    if quantize:
        for part in {model, model.base_model}:
            part.save_pretrained = functools.partial(_save_pretrained, part)
            part.push_to_hub = functools.partial(_push_to_hub, part)
    model.tie_weights = functools.partial(_tie_weights, model)
    if isinstance(model.get_output_embeddings(), layers.Linear):
        model.resize_token_embeddings = _refuse_to_resize
    _report(survey)


class _Registration:
    """Creating one makes our functions known to transformers, and again in any process that unpickles the model."""

    def __init__(self) -> None:
        attention.register()
        experts.register()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Registration, ()


def _own_configs(model: Any) -> None:
    """Gives the model copies of its configs, as other models may have been built on the same ones."""
    import transformers

    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, transformers.PretrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _pack(survey: Survey, quantize: str | None) -> None:
    def packed(matrix: Any, format: str | None) -> wz.Weight:
        return wz.quantize(matrix, format) if format else wz.pack(matrix)

    for shared in survey.matrices:
        format = {"body": quantize, "head": quantize and "q8_0", "router": None}[shared.role]
        original = shared.layers[0].weight
        with prefixed(shared.name):
            weight = packed(original.T if shared.is_transposed else original, format)
        for module in shared.layers:
            is_table = isinstance(module, torch.nn.Embedding)
            del module.weight
            module.__class__ = layers.Embedding if is_table else layers.Linear
            module.is_transposed = shared.is_transposed
            module.hold(weight, original.dtype)
            if is_table:  # follows `model.to(dtype)`, which decides the activations' type
                module.register_buffer("like_weight", original.new_empty(0), persistent=False)
    for name, module in survey.experts.items():
        with prefixed(name):
            experts.convert(module, functools.partial(packed, format=quantize))


def _rest_threads(model: Any) -> None:
    import transformers

    inner = [child for child in model.children() if isinstance(child, transformers.PreTrainedModel)]
    for part in inner or [model]:
        if "forward" not in vars(part):
            _override(part, "forward", threads.forward_alone)
    if model.can_generate() and "generate" not in vars(model):
        _override(model, "generate", threads.generate_alone)


def _override(module: Any, method: str, function: Callable[..., Any]) -> None:
    # Libraries read the signature, and drop the inputs that it lacks.
    ours = functools.update_wrapper(functools.partial(function, module), getattr(module, method), (), ())
    setattr(module, method, ours)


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


def _report(survey: Survey) -> None:
    log = logging.getLogger("wootz")
    for name, what in survey.replaced.items():
        log.debug("patch: %s now runs %s", name, what)
    for name, reason in survey.left_alone.items():
        log.info("patch: left %s alone, which %s", name, reason)
    if unusual := [f"{name}, which {reason}" for name, reason in survey.expected.items()]:
        others = f", and {len(unusual) - 1} more in model.wootz_left_alone" if len(unusual) > 1 else ""
        warnings.warn(f"patch: torch still runs {unusual[0]}{others}", wz.FallbackWarning, stacklevel=4)
