"""Embeddings per layer: each token has a short vector for every layer, which that layer lets in through a gate."""

from collections.abc import Iterable
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.tensors import Declaration, Linear, Table, Weights, matrix

_INPUTS = "per-layer inputs"  # [T, layers * size]


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Makes the vectors of all layers, from a table and from a projection of the token's usual embedding."""

    vocab_size: int
    width: int
    layers: int
    norm: Norm  # of one vector

    @property
    def projection(self) -> Linear:
        return matrix("per_layer_projection", self.layers * self.norm.size, self.width)

    def tensors(self) -> Iterable[Declaration]:
        return Table("per_layer_embedding", (self.vocab_size, self.projection.rows)), self.projection, self.norm.weight

    def __call__(self, embedded: Array, weights: Weights, run: Pass) -> None:
        size, total = self.norm.size, self.projection.rows
        inputs = self.projection(embedded, weights, run.buffer(_INPUTS, total, float32))
        wz.mul(inputs, self.width**-0.5, out=inputs)
        vectors = inputs.reshape(run.tokens, self.layers, size)
        self.norm(vectors, weights, out=vectors)
        rows = wz.embedding(weights["per_layer_embedding"], run.batch.ids, out=run.buffer("rows", total, float32))
        wz.add(inputs, wz.mul(rows, size**0.5, out=rows), out=inputs)
        run.carried[_INPUTS] = wz.mul(inputs, 2**-0.5, out=inputs)


@dataclass(frozen=True)
class PerLayerInput(Block):
    """Computes `up(gelu(gate(x)) * vector)`, with the token's vector for this layer."""

    width: int
    size: int
    layer: int

    @property
    def gate(self) -> Linear:
        return matrix("input_gate", self.size, self.width)

    @property
    def up(self) -> Linear:
        return matrix("input_up", self.width, self.size)

    def tensors(self) -> Iterable[Declaration]:
        return self.gate, self.up

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        vector = run.carried[_INPUTS][:, self.layer * self.size : (self.layer + 1) * self.size]
        gate = self.gate(x, weights, run.buffer("input gate", self.size))
        return self.up(wz.gelu_mul(gate, vector, out=gate), weights, run.buffer("update", self.width))
