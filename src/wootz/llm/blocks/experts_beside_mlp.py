"""Gemma 4's second branch with experts: an MLP and a mixture side by side, each between its own norms."""

from collections.abc import Iterator
from dataclasses import dataclass

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.experts import Experts
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.tensors import Declaration, Vector, Weights

_NORMS = ("mlp_norm", "mlp_result_norm", "router_norm", "experts_norm", "experts_result_norm")


@dataclass(frozen=True)
class ExpertsBesideMlp(Block):
    """Takes the residual stream itself. Each expert also has a scale for its weight."""

    mlp: Block
    experts: Experts
    norm_eps: float

    def _norm(self, role: str) -> Norm:
        return Norm(role, self.experts.router.width, self.norm_eps)

    def tensors(self) -> Iterator[Declaration]:
        yield from (*self.mlp.tensors(), *self.experts.tensors(), *(self._norm(role).weight for role in _NORMS))
        yield Vector("expert_scales", self.experts.router.experts)

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        router = self.experts.router
        before_mlp, after_mlp, before_router, before_experts, after_experts = map(self._norm, _NORMS)
        normed = before_router(x, weights, run.buffer("normed", router.width))
        choice = router(wz.mul(normed, router.width**-0.5, out=normed), weights, run)
        scales = run.buffer("expert scales", router.top_k, float32)
        wz.embedding(weights["expert_scales"][:, None], choice.ids, out=scales[..., None])
        wz.mul(choice.weights, scales, out=choice.weights)

        mixed = self.experts.mix(before_experts(x, weights, normed), choice, weights, run)
        dense = self.mlp(before_mlp(x, weights, normed), weights, state, run)
        return wz.add(after_mlp(dense, weights, dense), after_experts(mixed, weights, mixed), out=dense)
