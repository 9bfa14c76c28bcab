"""A mixture of experts: each token goes through a few of many MLPs. Of its E experts, k are chosen."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32, int32
from wootz.llm.blocks.block import Block, Pass, State
from wootz.llm.blocks.tensors import Declaration, ExpertLinear, Linear, Vector, Weights


class Choice(NamedTuple):
    ids: Array  # [T, k]
    weights: Array  # [T, k]


@dataclass(frozen=True)
class Router:
    """Chooses experts from one logit each. The options are those of `wootz.route`."""

    width: int
    experts: int
    top_k: int
    score: str = "softmax"
    normalize: bool = True
    corrected: bool = False  # whether a vector is added to the scores for ranking them
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    biased: bool = False  # whether the logits have a bias

    def __post_init__(self) -> None:
        if self.experts % self.groups or self.top_groups > self.groups:
            groups = f"{self.top_groups} of {self.groups} groups"
            raise ValueError(f"needs to choose among equal groups of its {self.experts} experts, got {groups}")
        if self.top_k > (eligible := self.experts // self.groups * self.top_groups):
            raise ValueError(f"needs at most {eligible} experts for each token, got {self.top_k}")

    @property
    def logits(self) -> Linear:
        biased = frozenset(["router"] if self.biased else [])
        return Linear("router", self.width, {"router": self.experts}, biased, is_sensitive=True)

    def tensors(self) -> Iterator[Declaration]:
        yield self.logits
        if self.corrected:
            yield Vector("score_correction", self.experts)

    def __call__(self, x: Array, weights: Weights, run: Pass) -> Choice:
        choice = Choice(run.buffer("expert ids", self.top_k, int32), run.buffer("expert weights", self.top_k, float32))
        wz.route(
            self.logits(x, weights, run.buffer("router logits", self.experts, float32)),
            self.top_k,
            score=self.score,
            normalize=self.normalize,
            bias=weights["score_correction"] if self.corrected else None,
            groups=self.groups,
            top_groups=self.top_groups,
            scale=self.scale,
            ids=choice.ids,
            weights=choice.weights,
        )
        return choice


@dataclass(frozen=True)
class Experts(Block):
    """Computes the weighted sum of the chosen experts' `down(activation(gate(x), up(x)))`, plus `shared(x)`."""

    router: Router
    inner_width: int
    activation: Callable[..., Array] = wz.silu_mul
    gated: bool = True  # if not, an expert is `down(activation(up(x)))`
    biased: bool = False
    shared: Block | None = None  # what every token goes through

    @property
    def gate_up(self) -> ExpertLinear:
        parts = dict.fromkeys(("expert_gate", "expert_up") if self.gated else ("expert_up",), self.inner_width)
        role = "experts_gate_up" if self.gated else "experts_up"
        return ExpertLinear(role, self.router.experts, self.router.top_k, self.router.width, parts, self.biased)

    @property
    def down(self) -> ExpertLinear:
        parts = {"expert_down": self.router.width}
        return ExpertLinear(
            "experts_down", self.router.experts, self.router.top_k, self.inner_width, parts, self.biased
        )

    def tensors(self) -> Iterator[Declaration]:
        yield from (*self.router.tensors(), self.gate_up, self.down)
        if self.shared:
            yield from self.shared.tensors()

    def __call__(self, x: Array, weights: Weights, state: State, run: Pass) -> Array:
        update = self.mix(x, self.router(x, weights, run), weights, run)
        return wz.add(update, self.shared(x, weights, state, run), out=update) if self.shared else update

    def mix(self, x: Array, choice: Choice, weights: Weights, run: Pass) -> Array:
        """Run the chosen experts, and sum their results."""

        def buffer(name: str, width: int) -> Array:
            return run.buffer(name, self.router.top_k * width).reshape(run.tokens, self.router.top_k, width)

        inner = self.inner_width
        gate_up = self.gate_up(x, choice.ids, weights, buffer("experts' gate_up", self.gate_up.rows))
        operands = (gate_up[..., :inner], gate_up[..., inner:]) if self.gated else (gate_up,)
        gated = self.activation(*operands, out=operands[0])
        results = self.down(gated, choice.ids, weights, buffer("experts' results", self.router.width))
        return wz.weighted_sum(results, choice.weights, out=run.buffer("mixed", self.router.width))
