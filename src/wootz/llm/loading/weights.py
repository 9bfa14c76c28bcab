"""Reads a checkpoint's tensors and packs them for the kernels, a product at a time."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.core.errors import prefixed
from wootz.core.memory import require_memory
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.decoder import ModelWeights
from wootz.llm.blocks.tensors import ByPosition, Declaration, Ignored, Linear, Projection, Table, Vector, Weights
from wootz.llm.formats.tensor import FLOAT_TYPES, FOUR_BIT_TYPES, Tensor
from wootz.llm.loading.roles import Tensors
from wootz.ops.formats import ggml


def load_weights(architecture: Architecture, tensors: Tensors, device: str, quantize: str | None) -> ModelWeights:
    least_bytes = _least_bytes(tensors, quantize)
    if device == "cpu":
        require_memory("the model", least_bytes)
    loader = _Loader(device, quantize, architecture.max_context, least_bytes if device == "cpu" else 0)
    # The largest go first, while there is room for their temporaries.
    outer = loader.load(architecture.tensors(), tensors.outer)
    layers = [loader.load(layer.tensors(), own) for layer, own in zip(architecture.layers, tensors.layers, strict=True)]
    return ModelWeights(outer, layers, least_bytes)


class _Loader:
    def __init__(self, device: str, quantize: str | None, context: int, host_bytes: int) -> None:
        self._device, self._quantize, self._context, self._host_bytes = device, quantize, context, host_bytes
        self._tables: dict[str, wz.Weight] = {}  # by name, so that a tied head is the embedding
        self._made: list[tuple[ByPosition, tuple[Array, ...]]] = []

    def load(self, declarations: Iterable[Declaration], stored: dict[str, Tensor]) -> Weights:
        weights: dict[str, Any] = {}
        for declared in declarations:
            match declared:
                case Ignored():
                    pass
                case Vector(role):
                    weights[role] = wz.to_device(stored[role].floats(), self._device)
                case Table(role):
                    weights[role] = self._table(stored[role])
                case Linear(role):
                    weights[role] = self._projection([role] if role in stored else list(declared.parts), stored)
                case _:
                    weights[declared.role] = self._by_position(declared)
        return weights

    def _table(self, tensor: Tensor) -> wz.Weight:
        if tensor.name not in self._tables:
            # At 4 bits, the embedding and the head would cost far more accuracy than any other matrix.
            format = "q8_0" if self._quantize and tensor.type in FLOAT_TYPES else None
            self._tables[tensor.name] = wz.to_device(_matrix([tensor], format), self._device)
        return self._tables[tensor.name]

    def _projection(self, roles: list[str], stored: dict[str, Tensor]) -> Projection:
        parts, biases = [stored[role] for role in roles], [stored.get(f"{role}_bias") for role in roles]
        # Each GPTQ matrix may order its columns in its own way, so those are never joined.
        runs = itertools.groupby(parts, key=lambda part: part.name if part.type in FOUR_BIT_TYPES else part.type)
        matrices = tuple(wz.to_device(_matrix(list(run), self._quantize), self._device) for _, run in runs)
        if not any(biases):
            return Projection(matrices, None)
        filled = [
            bias.floats() if bias else np.zeros(part.shape[0], float32)
            for bias, part in zip(biases, parts, strict=True)
        ]
        return Projection(matrices, wz.to_device(np.concatenate(filled), self._device))

    def _by_position(self, declared: ByPosition) -> tuple[Array, ...]:
        for earlier, tables in self._made:
            if earlier == declared:
                return tables
        self._host_bytes += self._context * declared.columns * float32.itemsize
        what = f"the model with RoPE for a context of {self._context} tokens (max_context shortens it)"
        require_memory(what, self._host_bytes)
        tables = tuple(wz.to_device(table, self._device) for table in declared.tables(self._context))
        self._made.append((declared, tables))
        return tables


def _least_bytes(tensors: Tensors, quantize: str | None) -> int:
    """Count the bytes of the values, without scales or padding."""

    def bits(type: str) -> int:
        if type in FLOAT_TYPES:
            return 8 * FLOAT_TYPES[type].itemsize
        return ggml.TYPES[type].scheme.bits if type in ggml.TYPES else 4

    most = bits(quantize.upper() if quantize else "F32")
    stored = {tensor.name: tensor for roles in (tensors.outer, *tensors.layers) for tensor in roles.values()}
    return sum(math.prod(tensor.shape) * min(bits(tensor.type), most) for tensor in stored.values()) // 8


def _matrix(parts: list[Tensor], format: str | None) -> wz.Weight:
    """Join the rows of tensors of one type into one Weight, in `format` or else as they are stored."""
    kind, columns = parts[0].type, parts[0].shape[1]
    rows = parts[0].read() if len(parts) == 1 else np.concatenate([part.read() for part in parts])
    stored = wz.Weight.from_gguf(rows, kind, (len(rows), columns)) if kind in ggml.TYPES else rows
    if format is None or format == kind.lower():
        return wz.pack(stored)
    with prefixed(" + ".join(part.name for part in parts)):
        return wz.quantize(stored, format)
