"""The sizes that every family has, and the usual blocks of those sizes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from wootz.llm.blocks.architecture import Architecture, Branch, Layer
from wootz.llm.blocks.attention import Attention
from wootz.llm.blocks.block import Block
from wootz.llm.blocks.mlp import Mlp
from wootz.llm.blocks.norm import Norm
from wootz.llm.blocks.positions import Rope

# These three size what is built before any tensor can bear them out. Published models reach half of the context.
MAX_LAYERS, MAX_CONTEXT, MAX_HEAD_DIM = 10_000, 2**23, 2**16


class Sizes(NamedTuple):
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_context: int
    norm_eps: float
    norm_offset: float = 0.0

    def norm(self, role: str, size: int | None = None) -> Norm:
        return Norm(role, size or self.width, self.norm_eps, self.norm_offset)

    def attention(self, rope: Rope | None, *, qk_norm: bool = False, **options: Any) -> Attention:
        if qk_norm:
            options |= {role: self.norm(role, self.head_dim) for role in ("q_norm", "k_norm")}
        return Attention(self.width, self.heads, self.kv_heads, self.head_dim, rope, **options)

    def mlp(self, **options: Any) -> Mlp:
        return Mlp(self.width, self.mlp_width, **options)

    def layer(self, attention: Block, mlp: Block, scale: float = 1.0) -> Layer:
        """Make a layer with a norm before each of its two blocks."""
        first, second = self.norm("attention_norm"), self.norm("mlp_norm")
        return Layer((Branch(first, attention, scale=scale), Branch(second, mlp, scale=scale)))

    def architecture(self, layers: Iterable[Layer], **options: Any) -> Architecture:
        final_norm = self.norm("final_norm")
        return Architecture(self.vocab_size, self.width, self.max_context, tuple(layers), final_norm, **options)


def longest_context(architecture: Architecture) -> int:
    """Give the most tokens that a model can take. Those who turn YaRN on often leave the stated context as it was."""
    blocks = [branch.block for layer in architecture.layers for branch in layer.branches]
    scalings = [block.rope.scaling for block in blocks if isinstance(block, Attention) and block.rope]
    reaches = [
        int(min(scaling["factor"] * scaling["original_max_position_embeddings"], MAX_CONTEXT))
        for scaling in scalings
        if scaling.get("rope_type", scaling.get("type")) == "yarn"
    ]
    return max([architecture.max_context, *reaches])


def all_but_each(period: int, layers: int) -> list[bool]:
    """Say for each layer whether it is not the last of a period."""
    return [(layer + 1) % period != 0 for layer in range(layers)]
