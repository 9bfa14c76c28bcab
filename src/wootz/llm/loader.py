"""From a model's name and the options of `load` to a model that runs."""

import os
from dataclasses import replace
from typing import Any, NamedTuple

import wootz as wz
from wootz.core.dtypes import STORAGE, DType, as_dtype, bfloat16, float16, float32, int8
from wootz.core.errors import prefixed
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.decoder import Decoder, ModelWeights
from wootz.llm.blocks.tensors import Projection
from wootz.llm.engine.state import require_pool_fit
from wootz.llm.loading.checkpoint import Checkpoint, open_checkpoint
from wootz.llm.loading.drafts import require_same_vocabulary
from wootz.llm.loading.weights import load_weights
from wootz.llm.model import Model
from wootz.llm.models.sizes import longest_context
from wootz.llm.sequence import require_room
from wootz.ops import require

Source = str | os.PathLike[str]


class _Settings(NamedTuple):
    device: str
    quantize: str | None
    dtype: DType | None
    kv_dtype: DType | None
    is_exact: bool


def load(
    source: Source,
    *,
    device: str = "cpu",
    quantize: str | None = None,
    dtype: Any = None,
    kv_dtype: Any = None,
    max_context: int | None = None,
    draft: Source | None = None,
    activations: str = "int8",
    cache_tokens: int | None = None,
) -> Model:
    """A model from a folder, a `.gguf` file, or the hub: `owner/repo`, `owner/repo/file.gguf` or `owner/repo:Q4_K_M`.

    Weights keep their stored type, unless `quantize` names a format of `wootz.quantize`; the embedding and
    the head then get 8 bits. Activations have `dtype` and the KV cache `kv_dtype`: by default float32 and
    float16, but on CUDA both bfloat16 for bfloat16 weights and for Gemma, and else float16. `max_context`
    may shorten the model's own context, or lengthen it as far as its YaRN reaches. `kv_dtype` may also be int8.

    `draft` is a smaller model with the same vocabulary, loaded with the same options, that guesses ahead.
    With `activations="exact"`, products with quantized weights do not round their input to 8 bits. `cache_tokens`
    sizes the pool of pages that requests share.
    """
    with prefixed("load"):
        dtype = None if dtype is None else as_dtype("dtype", dtype, STORAGE)
        kv_dtype = None if kv_dtype is None else as_dtype("kv_dtype", kv_dtype, (*STORAGE, int8))
        if max_context is not None:
            max_context = require.integer("max_context", max_context, minimum=1)
        if cache_tokens is not None:
            cache_tokens = require.integer("cache_tokens", cache_tokens, minimum=1)
        is_exact = require.choice("activations", activations, ("int8", "exact")) == "exact"
        if not isinstance(draft, str | os.PathLike | None):
            raise TypeError(f"draft needs to be a hub name or a path, got {draft!r:.60}")
        # On an empty matrix, a wrong device or format fails before a long download.
        empty = wz.zeros((0, 32), float32, device)
        quantize = None if quantize is None else wz.quantize(empty, quantize).format
    settings = _Settings(empty.device, quantize, dtype, kv_dtype, is_exact)
    checkpoint, drafter = open_checkpoint(source), None
    if max_context is not None:
        require_room("load: max_context", max_context, longest_context(checkpoint.architecture))
    context = max_context or checkpoint.architecture.max_context
    if draft is not None:
        small = open_checkpoint(draft)
        with prefixed("load"):
            require_same_vocabulary(checkpoint, small)
        drafter = _decoder(draft, small, min(context, small.architecture.max_context), settings)
    decoder = _decoder(source, checkpoint, context, settings)
    if cache_tokens is not None:
        with prefixed("load: cache_tokens"):
            require_pool_fit([decoder, drafter] if drafter else [decoder], cache_tokens)
    return Model(decoder, checkpoint.tokenizer, checkpoint.eos_ids, drafter, cache_tokens)


def _decoder(source: Source, checkpoint: Checkpoint, context: int, settings: _Settings) -> Decoder:
    device, quantize, dtype, kv_dtype, is_exact = settings
    architecture = replace(checkpoint.architecture, max_context=context)
    with prefixed(os.fspath(source)):
        if kv_dtype == int8:
            architecture.prepare_int8_cache(device)  # so that a refusal comes before the weights are read
        weights = load_weights(architecture, checkpoint.tensors, device, quantize, is_exact)
    return Decoder(architecture, weights, *_types(architecture, weights, device, dtype, kv_dtype), device)


def _types(
    architecture: Architecture, weights: ModelWeights, device: str, dtype: DType | None, kv_dtype: DType | None
) -> tuple[DType, DType]:
    """Fill in the default types. Tensor cores need both sides of a product in one 16-bit type."""
    is_cuda = device.startswith("cuda")
    if dtype is None:
        formats = {held.matrices[0].format for held in weights.layers[0].values() if isinstance(held, Projection)}
        needs_range = architecture.outgrows_float16 or "bfloat16" in formats
        dtype = float32 if not is_cuda else bfloat16 if needs_range else float16
    if kv_dtype is None:
        kv_dtype = bfloat16 if is_cuda and dtype == bfloat16 else float16
    return dtype, kv_dtype
