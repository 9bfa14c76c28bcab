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
from wootz.core.quantized import joined
from wootz.core.stored import FileArray, Stored
from wootz.core.weight import shaped
from wootz.dispatch.devices import named
from wootz.dispatch.transfer import pack_on
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.decoder import ModelWeights
from wootz.llm.blocks.tensors import (
    ByPosition,
    Declaration,
    ExpertLinear,
    Floats,
    Ignored,
    Linear,
    Projection,
    Table,
    Vector,
    Weights,
)
from wootz.llm.formats.tensor import CHECKPOINT_TYPES, FLOAT_TYPES, Tensor
from wootz.llm.loading.roles import Tensors
from wootz.ops.formats import ggml, rounding


def load_weights(
    architecture: Architecture, tensors: Tensors, device: str, quantize: str | None, is_exact: bool = False
) -> ModelWeights:
    least_bytes = _least_bytes(tensors, quantize)
    if device == "cpu":
        require_memory("the model", least_bytes)
    loader = _Loader(device, quantize, architecture.max_context, least_bytes if device == "cpu" else 0, is_exact)
    # The largest go first, while there is room for their temporaries.
    outer = loader.load(architecture.tensors(), tensors.outer)
    layers = [loader.load(layer.tensors(), own) for layer, own in zip(architecture.layers, tensors.layers, strict=True)]
    return ModelWeights(outer, layers, least_bytes, is_exact)


class _Loader:
    def __init__(self, device: str, quantize: str | None, context: int, host_bytes: int, is_exact: bool) -> None:
        self._is_exact = is_exact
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
                case Floats(role, shape, convert):
                    values = stored[role].floats().reshape(shape)
                    weights[role] = wz.to_device(convert(values) if convert else values, self._device)
                case Table(role):
                    weights[role] = self._table(stored[role])
                case Linear(role):
                    roles = [role] if role in stored else list(declared.parts)
                    weights[role] = self._projection(roles, stored, None if declared.is_sensitive else self._quantize)
                case ExpertLinear(role):
                    weights[role] = self._experts(declared, stored)
                case _:
                    weights[declared.role] = self._by_position(declared)
        return weights

    def _table(self, tensor: Tensor) -> wz.Weight:
        if tensor.name not in self._tables:
            # At 4 bits, the embedding and the head would cost far more accuracy than any other matrix.
            format = "q8_0" if self._quantize and tensor.type in FLOAT_TYPES else None
            self._tables[tensor.name] = _matrix([tensor], format, self._device)
        return self._tables[tensor.name]

    def _projection(self, roles: list[str], stored: dict[str, Tensor], format: str | None) -> Projection:
        parts, biases = [stored[role] for role in roles], [stored.get(f"{role}_bias") for role in roles]
        # Each matrix of a quantized checkpoint may group its columns in its own way, so those are never joined.
        runs = itertools.groupby(parts, key=lambda part: part.name if part.type in CHECKPOINT_TYPES else part.type)
        matrices = tuple(_matrix(list(run), format, self._device) for _, run in runs)
        if not any(biases):
            return Projection(matrices, None, self._is_exact)
        filled = [
            bias.floats() if bias else np.zeros(part.shape[0], float32)
            for bias, part in zip(biases, parts, strict=True)
        ]
        return Projection(matrices, wz.to_device(np.concatenate(filled), self._device), self._is_exact)

    def _experts(self, declared: ExpertLinear, stored: dict[str, Tensor]) -> Projection:
        """Join the parts of one type, so that each expert's rows lie together."""
        roles, count = [declared.role] if declared.role in stored else list(declared.parts), declared.experts
        parts = [
            stored[role].matrices() if role in stored else [stored[f"{role}.{expert}"] for expert in range(count)]
            for role in roles
        ]
        matrices = []
        for kind, run in itertools.groupby(parts, key=lambda part: part[0].type):
            tensors = [tensor for expert in zip(*run, strict=True) for tensor in expert]
            if other := next((tensor for tensor in tensors if tensor.type != kind), None):
                raise ValueError(f"tensor {other.name} needs type {kind}, as the first expert has, got {other.type}")
            flat = _matrix(tensors, self._quantize, self._device)
            matrices.append(
                wz.Weight(*shaped((count, flat.shape[0] // count, flat.shape[1]), flat._layout, flat._data))
            )
        if not declared.biased:
            return Projection(tuple(matrices), None, self._is_exact)
        bias = np.concatenate([stored[f"{role}_bias"].floats() for role in roles], axis=1)
        return Projection(tuple(matrices), wz.to_device(bias, self._device), self._is_exact)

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
        return ggml.TYPES[type].scheme.bits if type in ggml.TYPES else CHECKPOINT_TYPES[type]

    most = rounding.FORMATS[quantize][0].bits if quantize else 32
    stored = {tensor.name: tensor for roles in (tensors.outer, *tensors.layers) for tensor in roles.values()}
    return sum(math.prod(tensor.shape) * min(bits(tensor.type), most) for tensor in stored.values()) // 8


def _matrix(parts: list[Tensor], format: str | None, device: str) -> wz.Weight:
    """Join the rows of tensors of one type into one Weight, in `format` or else as they are stored."""
    kind = parts[0].type
    quantizer = rounding.quantizer(format) if format and format != kind.lower() else None
    rows: Any = tuple(part.read if isinstance(part.read, FileArray) else part.read() for part in parts)
    names = list(dict.fromkeys(part.name for part in parts))
    with prefixed(" + ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])):
        matrix: Any = joined(rows) if kind in CHECKPOINT_TYPES else Stored(rows, ggml.TYPES.get(kind))
        if quantizer and kind not in FLOAT_TYPES:
            rows = ((matrix if kind in CHECKPOINT_TYPES else matrix.read()).values(),)
        return wz.Weight(*pack_on(named(device), Stored(rows, quantizer=quantizer) if quantizer else matrix))
