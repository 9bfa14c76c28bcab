"""A model as its files describe it, in one form for every file format. No weight has been read yet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import bfloat16, float16, float32

if TYPE_CHECKING:
    from wootz.llm.text.tokenizer import Tokenizer

FLOAT_TYPES = {"F32": float32, "F16": float16, "BF16": bfloat16}
MAX_LAYERS = 10_000
MAX_CONTEXT = 2**23  # it sizes the RoPE tables, and no tensor bears it out. Published models reach half of this.
MATRICES = ("q", "k", "v", "o", "gate", "up", "down")


class Tensor(NamedTuple):
    name: str
    type: str  # a key of FLOAT_TYPES, a type of `Weight.from_gguf`, "GPTQ" or "AWQ"
    shape: tuple[int, ...]
    read: Callable[[], Any]  # floats of that shape, a row of bytes for each row, or a Weight


@dataclass(frozen=True)
class Config:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_context: int
    rope: Mapping[str, Any] = field(default_factory=dict)  # the `scaling` of `rope_tables`
    rope_divisors: HostArray | None = None  # one for each frequency: how GGUF stores Llama 3's scaling
    rope_interleaved: bool = False
    local_rope: Mapping[str, Any] | None = None  # of the layers with a window, if it is another
    windows: tuple[int | None, ...] = ()  # by layer
    biases: frozenset[str] = frozenset()  # the MATRICES that have one
    qk_norm: bool = False
    is_gemma: bool = False  # GELU, a scaled embedding, and a norm after each block
    norm_offset: float = 0.0
    attention_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"needs a multiple of its {self.kv_heads} KV heads, got {self.heads} heads")
        if self.head_dim % 2:
            raise ValueError(f"needs an even head size, got {self.head_dim}")

    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor outside the layers, by its role."""
        table = (self.vocab_size, self.width)
        return {"embedding": table, "final_norm": (self.width,), "head": table}

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor of a layer, by its role."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "attention_norm": (self.width,),
            "q": (queries, self.width),
            "k": (keys, self.width),
            "v": (keys, self.width),
            "o": (self.width, queries),
            "mlp_norm": (self.width,),
            "gate": (self.mlp_width, self.width),
            "up": (self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }
        shapes |= {f"{role}_bias": shapes[role][:1] for role in MATRICES if role in self.biases}
        shapes |= dict.fromkeys(("q_norm", "k_norm") * self.qk_norm, (self.head_dim,))
        return shapes | dict.fromkeys(("post_attention_norm", "post_mlp_norm") * self.is_gemma, (self.width,))


class Tensors(NamedTuple):
    """Tensors by role. A tied head is the embedding's own Tensor."""

    outer: dict[str, Tensor]
    layers: list[dict[str, Tensor]]


class Checkpoint(NamedTuple):
    config: Config
    tensors: Tensors
    eos_ids: frozenset[int]
    tokenizer: "Tokenizer | str"  # or why there is none: token ids need no tokenizer


def assign_roles(config: Config, stored: Mapping[str, Tensor], names: Mapping[str, str], *, tied: bool) -> Tensors:
    """Check that `stored` has just the tensors that `config` calls for. In `names`, {} is the layer."""
    unused, names = dict(stored), with_biases(names)
    if tied and (table := stored.get(names["embedding"]) or stored.get(names["head"])):
        unused = {names["embedding"]: table, names["head"]: table} | unused

    def take(name: str, shape: tuple[int, ...]) -> Tensor:
        if (tensor := unused.pop(name, None)) is None:
            raise ValueError(f"has no tensor {name}")
        if tensor.shape != shape:
            raise ValueError(f"tensor {name} needs shape {shape} to match the config, got {tensor.shape}")
        if tensor.type not in FLOAT_TYPES and (len(shape) == 1 or tensor.type == "I32"):
            raise ValueError(f"tensor {name} needs a float type, got {tensor.type}")
        return tensor

    outer = {role: take(names[role], shape) for role, shape in config.outer_shapes().items()}
    layers = [
        {role: take(names[role].format(layer), shape) for role, shape in config.layer_shapes().items()}
        for layer in range(config.layers)
    ]
    if unused:
        raise ValueError(f"has a tensor that a model of this config does not use: {min(unused)}")
    return Tensors(outer, layers)


def with_biases(names: Mapping[str, str]) -> dict[str, str]:
    return {**names, **{f"{role}_bias": names[role].removesuffix("weight") + "bias" for role in MATRICES}}


def as_vector(tensor: Tensor) -> HostArray:
    return np.asarray(tensor.read(), float32)
