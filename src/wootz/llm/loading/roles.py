"""Matches a file's tensors with those that the blocks declare. One that is missing or left over is an error."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.tensors import Declaration, ExpertLinear, Floats, Ignored, Linear, Table, Vector
from wootz.llm.formats.tensor import CHECKPOINT_TYPES, FLOAT_TYPES, Tensor
from wootz.ops.formats import ggml


class Container(NamedTuple):
    """How a file names and states its tensors."""

    names: Mapping[str, str]  # by role
    layer_prefix: str  # with {} for the layer's number
    tied: bool  # whether the embedding may stand for the head
    states_biases: bool  # if not, a matrix has a bias wherever the file holds one


class Tensors(NamedTuple):
    """Tensors by role. A bias has its matrix's role with "_bias", and a tied head is the embedding's own Tensor.

    Experts that are stored one by one have their role with ".0", ".1" and so on.
    """

    outer: dict[str, Tensor]
    layers: list[dict[str, Tensor]]


def assign_roles(architecture: Architecture, stored: Mapping[str, Tensor], container: Container) -> Tensors:
    unused, tables = dict(stored), [container.names[role] for role in ("embedding", "head")]
    if container.tied and (table := stored.get(tables[0]) or stored.get(tables[1])):
        unused = dict.fromkeys(tables, table) | unused
    outer = _Taker(unused, container, "").take_all(architecture.tensors())
    layers = [
        _Taker(unused, container, container.layer_prefix.format(number)).take_all(layer.tensors())
        for number, layer in enumerate(architecture.layers)
    ]
    if unused:
        raise ValueError(f"has a tensor that a model of this config does not use: {unused[min(unused)].name}")
    return Tensors(outer, layers)


class _Taker:
    """Takes the tensors of one layer, or those outside the layers, out of `unused`."""

    def __init__(self, unused: dict[str, Tensor], container: Container, prefix: str) -> None:
        self._unused, self._states_biases = unused, container.states_biases
        self._names = {role: prefix + name for role, name in container.names.items() if name}
        self._taken: dict[str, Tensor] = {}

    def take_all(self, declarations: Iterable[Declaration]) -> dict[str, Tensor]:
        for declared in declarations:
            match declared:
                case Vector(role, size):
                    self._take(role, self._names[role], (size,))
                case Floats(role, shape):
                    self._take_floats(role, shape)
                case Table(role, shape):
                    self._take(role, self._names[role], shape)
                case Ignored(role):
                    for name in (self._names[role], self._bias_name(role)):
                        self._unused.pop(name, None)
                case Linear():
                    parts = {declared.role: declared.rows} if self._is_fused(declared) else declared.parts
                    for role, rows in parts.items():
                        self._take(role, self._names[role], (rows, declared.columns))
                        self._take_bias(role, rows, is_stated=role in declared.biased)
                case ExpertLinear():
                    self._take_experts(declared)
        return self._taken

    def _take_experts(self, declared: ExpertLinear) -> None:
        is_fused = self._names.get(declared.role) in self._unused or not declared.parts.keys() <= self._names.keys()
        for role, rows in ({declared.role: declared.rows} if is_fused else declared.parts).items():
            if "{}" in (name := self._names[role]):
                for expert in range(declared.experts):
                    self._take(own := f"{role}.{expert}", name.format(expert), (rows, declared.columns))
                    self._drop_zero_bias(own, self._bias_name(role).format(expert))
            else:
                self._take(role, name, (declared.experts, rows, declared.columns))
            if declared.biased:
                self._take(f"{role}_bias", self._bias_name(role), (declared.experts, rows))

    def _is_fused(self, declared: Linear) -> bool:
        """Where a family's files have both forms, the file decides."""
        if declared.role not in self._names:
            return False
        has_parts = all(self._names.get(role) in self._unused for role in declared.parts)
        return self._names[declared.role] in self._unused or not has_parts

    def _take_floats(self, role: str, shape: tuple[int, ...]) -> None:
        def squeezed(sizes: tuple[int, ...]) -> list[int]:
            return [size for size in sizes if size != 1]

        tensor = self._unused.get(name := self._names[role])
        fits = tensor and squeezed(tensor.shape) in (squeezed(shape), [math.prod(shape)])
        self._take(role, name, tensor.shape if tensor and fits else shape)
        if (taken := self._taken[role]).type not in FLOAT_TYPES:
            raise ValueError(f"tensor {taken.name} needs a float type, got {taken.type}")

    def _take_bias(self, role: str, rows: int, is_stated: bool) -> None:
        bias = self._unused.get(name := self._bias_name(role))
        if is_stated or (bias and not self._states_biases):
            self._take(f"{role}_bias", name, (rows,))
        else:
            self._drop_zero_bias(role, name)

    def _drop_zero_bias(self, role: str, name: str) -> None:
        if (bias := self._unused.get(name)) and self._taken[role].type in CHECKPOINT_TYPES and not bias.read().any():
            del self._unused[name]  # some quantizers store zeros as the bias of every matrix

    def _bias_name(self, role: str) -> str:
        name = self._names[role]
        return name.removesuffix("weight") + "bias" if name.endswith("weight") else f"{name}_bias"

    def _take(self, role: str, name: str, shape: tuple[int, ...]) -> None:
        if (tensor := self._unused.pop(name, None)) is None:
            raise ValueError(f"has no tensor {name}")
        if tensor.shape != shape:
            raise ValueError(f"tensor {tensor.name} needs shape {shape} to match the config, got {tensor.shape}")
        is_quantized_matrix = (
            len(shape) > 1
            and not role.endswith("_bias")
            and (tensor.type in ggml.TYPES or tensor.type in CHECKPOINT_TYPES)
        )
        if tensor.type not in FLOAT_TYPES and not is_quantized_matrix:
            raise ValueError(f"tensor {tensor.name} needs a float type, got {tensor.type}")
        self._taken[role] = tensor
