"""A whole model as its settings describe it: which blocks make each layer. It holds no weight."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from wootz.core.arrays import Array
from wootz.llm.blocks.block import Block, Pass, StateKind
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.tensors import Declaration, Table, Vector, Weights


class Branch(NamedTuple):
    """Adds `scale * post_norm(block(norm(residual)))` to the residual stream."""

    norm: Norm | None
    block: Block
    post_norm: Norm | None = None
    scale: float = 1.0


class Layer(NamedTuple):
    branches: tuple[Branch, ...]
    scalar: Vector | None = None  # one value, by which it multiplies the residual stream at its end

    def tensors(self) -> Iterator[Declaration]:
        for branch in self.branches:
            yield from (norm.weight for norm in (branch.norm, branch.post_norm) if norm)
            yield from branch.block.tensors()
        if self.scalar:
            yield self.scalar

    def state(self) -> dict[str, StateKind]:
        return {name: kind for branch in self.branches for name, kind in branch.block.state().items()}


class Prelude(Protocol):
    """Runs before the layers, on the embedded tokens, and leaves its result in `run.carried`."""

    def tensors(self) -> Iterable[Declaration]: ...

    def __call__(self, embedded: Array, weights: Weights, run: Pass) -> None: ...


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    width: int
    max_context: int
    layers: tuple[Layer, ...]
    final_norm: Norm
    embedding_scale: float = 1.0
    prelude: Prelude | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    outgrows_float16: bool = False  # whether its activations do

    def tensors(self) -> Iterator[Declaration]:
        """Declare the tensors outside the layers."""
        yield from (Table(role, (self.vocab_size, self.width)) for role in ("embedding", "head"))
        yield self.final_norm.weight
        if self.prelude:
            yield from self.prelude.tensors()

    def prepare_int8_cache(self, device: str) -> None:
        for layer in self.layers:
            for branch in layer.branches:
                branch.block.prepare_int8_cache(device)
