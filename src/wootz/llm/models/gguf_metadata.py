"""The keys that families share in a GGUF file, read as llama.cpp's converter means them."""

from dataclasses import replace
from typing import Any, Self

from wootz.llm.blocks.experts import Router
from wootz.llm.blocks.positions import Rope
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor
from wootz.llm.models.sizes import MAX_CONTEXT, MAX_HEAD_DIM, MAX_LAYERS, Sizes

_EMBEDDING = "token_embd.weight"


class Metadata(Settings):
    """The keys under one architecture's name, without it. A key that its family does not read is refused."""

    def __init__(self, header: Settings, architecture: str, tensors: dict[str, Tensor]) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in header.values.items() if key.startswith(prefix)}
        super().__init__(own, prefix)
        self.tensors = tensors
        self.allow("attention.causal", True)
        for key in ("expert_count", "expert_used_count"):
            if self.values.get(key) == 0:
                self.ignore(key)

    @property
    def layers(self) -> int:
        return self.size("block_count", most=MAX_LAYERS)

    def skip_prediction_layers(self) -> None:
        """Leave out the last layers that only guess further tokens, with their tensors and their entries in lists."""
        stored = self.layers
        kept = stored - self.size("nextn_predict_layers", 0, least=0, most=stored - 1)
        skipped = tuple(f"blk.{layer}." for layer in range(kept, stored))
        for name in [name for name in self.tensors if name.startswith(skipped)]:
            del self.tensors[name]
        lists = {key: value for key, value in self.values.items() if isinstance(value, list) and len(value) == stored}
        self.values |= {key: value[:kept] for key, value in lists.items()} | {"block_count": kept}

    def of_layer(self, layer: int) -> Self:
        """Give a view in which each list with a value for every layer stands for this layer's."""
        lists = {key: value for key, value in self.values.items() if isinstance(value, list)}
        return self.overridden({key: values[layer] for key, values in lists.items() if len(values) == self.layers})

    def sizes(self, suffix: str = "") -> Sizes:
        """Read the sizes. With the suffix "_swa", heads have those of the sliding layers."""
        if _EMBEDDING not in self.tensors:
            raise ValueError(f"has no tensor {_EMBEDDING}")
        width, heads = self.size("embedding_length"), self.size("attention.head_count")
        head_dim = self.size(f"attention.key_length{suffix}", width // heads, most=MAX_HEAD_DIM)
        self.allow(f"attention.value_length{suffix}", head_dim)
        return Sizes(
            vocab_size=self.size("vocab_size", self.tensors[_EMBEDDING].shape[0]),
            width=width,
            mlp_width=self.size("feed_forward_length"),
            layers=self.layers,
            heads=heads,
            kv_heads=self.size("attention.head_count_kv", heads),
            head_dim=head_dim,
            max_context=self.size("context_length", most=MAX_CONTEXT),
            norm_eps=self.number("attention.layer_norm_rms_epsilon"),
        )

    def router(self, **options: Any) -> Router:
        """Read how many experts there are, and how many a token takes. The family knows the other `options`."""
        return Router(
            self.size("embedding_length"), self.size("expert_count"), self.size("expert_used_count"), **options
        )

    def window(self) -> int | None:
        return self.size("attention.sliding_window", 0, least=0) or None

    def original_context(self, sizes: Sizes) -> int:
        return self.size("rope.scaling.original_context_length", 0, least=0) or sizes.max_context

    def rope(self, sizes: Sizes, *, interleaved: bool = False) -> Rope:
        """Read the RoPE of whole heads. It is `interleaved` where the converter reorders the rows of q and k."""
        self.allow("rope.dimension_count", sizes.head_dim)
        self.allow("rope.scaling.type", "none", "linear", "yarn")
        self.allow("rope.scaling.finetuned", False, True)
        kind = self.get("rope.scaling.type", str, "linear")
        factor = self.number("rope.scaling.factor", self.number("rope.scale_linear", 1))
        scaling = {
            "rope_theta": self.positive("rope.freq_base", 10000),
            "rope_type": "default" if kind == "none" or factor in (0, 1) else kind,
            "factor": factor,
            "original_max_position_embeddings": self.original_context(sizes),
        }
        yarn, amplitude = self._yarn(), self.positive("rope.scaling.attn_factor", 1)
        if scaling["rope_type"] == "yarn":
            scaling |= yarn
        if "rope_freqs.weight" in self.tensors:  # how a file stores any scaling that llama.cpp has no name for
            if scaling["rope_type"] != "default":
                raise ValueError(f"tensor rope_freqs.weight together with {kind} RoPE scaling is not supported")
            scaling |= _divided(self.take_factors("rope_freqs.weight", sizes.head_dim))
        rope = Rope(sizes.head_dim, scaling, interleaved)
        return rope if amplitude == 1 else _amplified(rope, amplitude)

    def sliding_rope(self, sizes: Sizes) -> Rope:
        """Read the RoPE of a family whose sliding layers have their own."""
        self.allow("rope.dimension_count_swa", sizes.head_dim)
        self.allow("rope.scaling.attn_factor", 1)
        return Rope(sizes.head_dim, {"rope_theta": self.positive("rope.freq_base_swa", 10000)})

    def take_factors(self, name: str, rotary_dim: int) -> list[float]:
        """Read a tensor with a divisor for each frequency of RoPE, and take it out of the tensors."""
        if (tensor := self.tensors.pop(name, None)) is None:
            raise ValueError(f"has no tensor {name}")
        if tensor.shape != (rotary_dim // 2,) or tensor.type not in FLOAT_TYPES:
            raise ValueError(f"tensor {name} needs {rotary_dim // 2} floats, got shape {tensor.shape}")
        if not ((factors := tensor.floats()) > 0).all():
            raise ValueError(f"tensor {name} needs values above 0, got {factors.min()}")
        return factors.tolist()

    def _yarn(self) -> dict[str, Any]:
        """Read YaRN's keys, which a file may have without using it."""
        # llama.cpp reads these two for none of our families, and converters have filled them in several senses.
        self.ignore("rope.scaling.yarn_ext_factor", "rope.scaling.yarn_attn_factor")
        return {
            "beta_fast": self.number("rope.scaling.yarn_beta_fast", 0) or 32,
            "beta_slow": self.number("rope.scaling.yarn_beta_slow", 0) or 1,
            "truncate": self.get("rope.scaling.yarn_truncate", bool, True),
            "mscale": 1,
            "mscale_all_dim": self.number("rope.scaling.yarn_log_multiplier", 0),
        }


def _divided(factors: list[float]) -> dict[str, Any]:
    """Give the settings that divide each frequency by its own factor."""
    return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "attention_factor": 1}


def _amplified(rope: Rope, amplitude: float) -> Rope:
    """Multiply the tables, on top of what the scaling does to them."""
    scaling, [cos, _] = dict(rope.scaling), rope.tables(1)
    if scaling["rope_type"] in ("default", "linear"):  # which take no attention factor
        scaling |= _divided([scaling["factor"] if scaling["rope_type"] == "linear" else 1] * (rope.dim // 2))
    return replace(rope, scaling=scaling | {"attention_factor": amplitude * float(cos[0, 0])})
