"""Reads a checkpoint's tensors and packs them for the kernels, a product at a time."""

import itertools
import math
from typing import NamedTuple

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.errors import prefixed
from wootz.core.memory import require_memory
from wootz.llm.checkpoint import FLOAT_TYPES, Tensor, Tensors, as_vector

_FOUR_BIT = ("GPTQ", "AWQ")
# Matrices that multiply the same input, with their outputs side by side. Neighbours of one format are joined.
Projection = tuple[wz.Weight, ...]


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Projection
    o: Projection
    mlp_norm: Array
    gate_up: Projection
    down: Projection
    # What only some families have.
    qkv_bias: Array = None
    o_bias: Array = None
    gate_up_bias: Array = None
    down_bias: Array = None
    q_norm: Array = None
    k_norm: Array = None
    post_attention_norm: Array = None
    post_mlp_norm: Array = None


class Weights(NamedTuple):
    embedding: wz.Weight
    layers: list[Layer]
    final_norm: Array
    head: Projection
    least_bytes: int


def load_weights(tensors: Tensors, device: str, quantize: str | None) -> Weights:
    least_bytes = _least_bytes(tensors, quantize)
    if device == "cpu":
        require_memory("the model", least_bytes)

    def vector(tensor: Tensor) -> Array:
        return wz.to_device(as_vector(tensor), device)

    def projection(*parts: Tensor) -> Projection:
        # Each GPTQ matrix may order its columns in its own way.
        runs = itertools.groupby(parts, key=lambda part: part.name if part.type in _FOUR_BIT else part.type)
        return tuple(wz.to_device(_matrix(list(run), quantize), device) for _, run in runs)

    def extras(layer: dict[str, Tensor]) -> dict[str, Array]:
        found = {role: vector(layer[role]) for role in Layer._field_defaults if role in layer}
        for name, roles in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
            biases = [layer.get(f"{role}_bias") for role in roles]
            if any(biases):
                sizes = (layer[role].shape[0] for role in roles)
                parts = [
                    as_vector(x) if x else np.zeros(size, np.float32) for x, size in zip(biases, sizes, strict=True)
                ]
                found[f"{name}_bias"] = wz.to_device(np.concatenate(parts), device)
        return found

    def table(tensor: Tensor) -> wz.Weight:
        # At 4 bits, these two would cost far more accuracy than any other matrix.
        format = "q8_0" if quantize and tensor.type in FLOAT_TYPES else None
        return wz.to_device(_matrix([tensor], format), device)

    # The largest go first, while there is room for their temporaries.
    outer = tensors.outer
    embedding = table(outer["embedding"])
    head = embedding if outer["head"] is outer["embedding"] else table(outer["head"])
    layers = [
        Layer(
            attention_norm=vector(layer["attention_norm"]),
            qkv=projection(layer["q"], layer["k"], layer["v"]),
            o=projection(layer["o"]),
            mlp_norm=vector(layer["mlp_norm"]),
            gate_up=projection(layer["gate"], layer["up"]),
            down=projection(layer["down"]),
            **extras(layer),
        )
        for layer in tensors.layers
    ]
    return Weights(embedding, layers, vector(outer["final_norm"]), (head,), least_bytes)


def _least_bytes(tensors: Tensors, quantize: str | None) -> int:
    """Without scales or padding. A quantized type's name has its bits as its first digit, or else it has 4."""

    def bits(type: str) -> int:
        if type in FLOAT_TYPES:
            return 8 * FLOAT_TYPES[type].itemsize
        return int(next(filter(str.isdecimal, type), "4"))

    stored = {tensor.name: tensor for roles in (tensors.outer, *tensors.layers) for tensor in roles.values()}
    return (
        sum(math.prod(tensor.shape) * min(bits(tensor.type), bits(quantize or "F32")) for tensor in stored.values())
        // 8
    )


def _matrix(parts: list[Tensor], format: str | None) -> wz.Weight:
    """The rows of tensors of one type as one Weight, in `format` or else as they are stored."""
    kind, columns = parts[0].type, parts[0].shape[1]
    rows = parts[0].read() if len(parts) == 1 else np.concatenate([part.read() for part in parts])
    stored = rows if kind in (*FLOAT_TYPES, *_FOUR_BIT) else wz.Weight.from_gguf(rows, kind, (len(rows), columns))
    if format is None or format == kind.lower():
        return wz.pack(stored)
    with prefixed(" + ".join(part.name for part in parts)):
        return wz.quantize(stored, format)
