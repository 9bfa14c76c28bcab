"""A model with its weights, and its forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import DType, float32
from wootz.llm.blocks.architecture import Architecture
from wootz.llm.blocks.block import Batch, Buffers, Pass, State, Wanted, keep_rows
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.tensors import Weights, product


class ModelWeights(NamedTuple):
    outer: Weights
    layers: Sequence[Weights]
    least_bytes: int
    is_exact: bool = False  # as a Projection's, for the head


class _Residual:
    """The residual stream `[T, C]`. An update waits for the norm that follows it, so that one op does both."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self.update: Array | None = None

    def summed(self) -> Array:
        if self.update is not None:
            wz.add(self.values, self.update, out=self.values)
            self.update = None
        return self.values

    def normed(self, norm: Norm, weights: Weights, run: Pass) -> Array:
        out, update, self.update = run.buffer("normed", norm.size), self.update, None
        return norm(self.values, weights, out) if update is None else norm.of_sum(update, self.values, weights, out)


@dataclass(eq=False)
class Decoder:
    """Holds only what never changes, so threads and copies of a model can share one."""

    architecture: Architecture
    weights: ModelWeights
    dtype: DType
    kv_dtype: DType
    device: str

    def __post_init__(self) -> None:
        self.state_kinds = [layer.state() for layer in self.architecture.layers]
        stateful = [
            (number, place)
            for number, layer in enumerate(self.architecture.layers)
            for place, branch in enumerate(layer.branches)
            if branch.block.state()
        ]
        self._last_stateful = max(stateful)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def forward(
        self, batch: Batch, states: Sequence[State], buffers: Buffers, logits: Array, wanted: Wanted | None = None
    ) -> None:
        """Add a batch to the states, and write `logits[W, vocab]` of its `wanted` tokens, by default all."""
        model, outer, run = self.architecture, self.weights.outer, Pass(batch, states, buffers)
        # The stream is always float32: the sums of many layers outgrow 16 bits.
        embedded = wz.embedding(outer["embedding"], batch.ids, out=run.buffer("residual", model.width, float32))
        residual = _Residual(_scaled(embedded, model.embedding_scale))
        if model.prelude:
            model.prelude(embedded, outer, run)

        for number, (layer, weights, state) in enumerate(zip(model.layers, self.weights.layers, states, strict=True)):
            for place, (norm, block, post_norm, scale) in enumerate(layer.branches):
                x = residual.normed(norm, weights, run) if norm else residual.summed()
                run.wanted = last = wanted if (number, place) == self._last_stateful else None
                update = block(x, weights, state, run)
                if last:  # nothing from here on reaches a later token, so only the wanted go on: T becomes W
                    if not last.rows:
                        return
                    update, residual.values = run.narrow(update), keep_rows(residual.values, last.rows)
                residual.update = _scaled(post_norm(update, weights, out=update) if post_norm else update, scale)
            if layer.scalar:
                wz.mul(residual.summed(), weights[layer.scalar.role], out=residual.values)

        product(residual.normed(model.final_norm, outer, run), outer["head"], None, logits, self.weights.is_exact)
        _scaled(logits, model.logit_scale)
        if model.logit_cap:
            wz.softcap(logits, model.logit_cap, out=logits)


def _scaled(x: Array, factor: float) -> Array:
    """Multiply in place."""
    return x if factor == 1 else wz.mul(x, factor, out=x)
