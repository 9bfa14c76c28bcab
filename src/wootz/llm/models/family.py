"""What a family's file gives: how to know its checkpoints, how to read their settings, and their tensors' names."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.llm.models.gguf_metadata import Metadata


class Name(NamedTuple):
    """A tensor's name in each container. That of a layer's tensor follows `model.layers.N.` or `blk.N.`."""

    folder: str
    gguf: str


# By role. A family adds its own, and a name for a Linear as a whole, such as "qkv", says that it is stored fused.
NAMES = {
    "embedding": Name("model.embed_tokens.weight", "token_embd.weight"),
    "final_norm": Name("model.norm.weight", "output_norm.weight"),
    "head": Name("lm_head.weight", "output.weight"),
    "attention_norm": Name("input_layernorm.weight", "attn_norm.weight"),
    "q": Name("self_attn.q_proj.weight", "attn_q.weight"),
    "k": Name("self_attn.k_proj.weight", "attn_k.weight"),
    "v": Name("self_attn.v_proj.weight", "attn_v.weight"),
    "o": Name("self_attn.o_proj.weight", "attn_output.weight"),
    "q_norm": Name("self_attn.q_norm.weight", "attn_q_norm.weight"),
    "k_norm": Name("self_attn.k_norm.weight", "attn_k_norm.weight"),
    "mlp_norm": Name("post_attention_layernorm.weight", "ffn_norm.weight"),
    "gate": Name("mlp.gate_proj.weight", "ffn_gate.weight"),
    "up": Name("mlp.up_proj.weight", "ffn_up.weight"),
    "down": Name("mlp.down_proj.weight", "ffn_down.weight"),
    "router": Name("mlp.gate.weight", "ffn_gate_inp.weight"),
    "score_correction": Name("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    # Experts may be stored fused, or else by part: stacked, or where the name has {}, one by one. "" is neither.
    "experts_gate_up": Name("mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"),
    "experts_up": Name("mlp.experts.up_proj", ""),
    "experts_down": Name("mlp.experts.down_proj", ""),
    "expert_gate": Name("mlp.experts.{}.gate_proj.weight", "ffn_gate_exps.weight"),
    "expert_up": Name("mlp.experts.{}.up_proj.weight", "ffn_up_exps.weight"),
    "expert_down": Name("mlp.experts.{}.down_proj.weight", "ffn_down_exps.weight"),
    "shared_gate": Name("mlp.shared_experts.gate_proj.weight", "ffn_gate_shexp.weight"),
    "shared_up": Name("mlp.shared_experts.up_proj.weight", "ffn_up_shexp.weight"),
    "shared_down": Name("mlp.shared_experts.down_proj.weight", "ffn_down_shexp.weight"),
}


class Wrapper(NamedTuple):
    """A checkpoint that holds a text model, in its `text_config`, beside towers for images or sound."""

    model_type: str
    class_name: str
    towers: tuple[str, ...]  # how the names of their tensors start, after any `model.`
    tied: bool = True  # unless the config says
    unread: tuple[str, ...] = ()  # keys of the text model that transformers' wrapper does not follow, so we refuse them


Adapter = Callable[[Architecture, dict[str, Tensor]], dict[str, Tensor]]


def renaming(endings: Mapping[str, str]) -> Adapter:
    """Make an adapter that takes other endings of names, such as those that transformers uses in memory."""

    def renamed(name: str, stored: dict[str, Tensor]) -> str:
        others = (name.removesuffix(old) + new for old, new in endings.items() if name.endswith(old))
        return next((other for other in others if other not in stored), name)

    return lambda architecture, stored: {renamed(name, stored): tensor for name, tensor in stored.items()}


class Family(NamedTuple):
    model_type: str
    class_names: tuple[str, ...]  # that a config's `architectures` may give
    from_config: Callable[[Settings], Architecture]
    gguf_name: str | None = None  # its `general.architecture`. Without one, its files have another family's.
    from_gguf: Callable[[Metadata], Architecture] | None = None
    defaults: Mapping[str, Any] = {}  # of transformers, for the keys that a config.json leaves out
    names: Mapping[str, Name] = NAMES
    wrapper: Wrapper | None = None
    prediction_heads: tuple[str, ...] = ()  # how the names start of a folder's tensors that guess further tokens
    follows_tokenizer_class: bool = True  # if not, transformers takes tokenizer.json as it is, whatever class is named
    # Brings a folder's tensors into the form that the blocks declare. `from_gguf` can edit those of its Metadata.
    adapt: Adapter = lambda architecture, stored: stored
