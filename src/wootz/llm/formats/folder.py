"""A Llama checkpoint as transformers saves it: JSON files and safetensors."""

import functools
from pathlib import Path, PureWindowsPath
from typing import Any

import tokenizers
from safetensors import SafetensorError, safe_open

import wootz as wz
from wootz.core.dtypes import one_of
from wootz.core.errors import prefixed
from wootz.llm.checkpoint import FLOAT_TYPES, Checkpoint, Config, Tensor, assign_roles
from wootz.llm.formats.files import Files
from wootz.llm.formats.settings import Settings
from wootz.llm.tokenizer import Tokenizer

NAMES = {
    "embedding": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    "q": "model.layers.{}.self_attn.q_proj.weight",
    "k": "model.layers.{}.self_attn.k_proj.weight",
    "v": "model.layers.{}.self_attn.v_proj.weight",
    "o": "model.layers.{}.self_attn.o_proj.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
# The settings that change the result, each with the values that the decoder implements.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("llama",),
    "architectures": (["LlamaForCausalLM"], ["LLaMAForCausalLM"]),
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "sliding_window": (),
    "attention_chunk_size": (),
    "quantization_config": (),
    "quantization": (),
}


def read(files: Files) -> Checkpoint:
    # The small files come first, so that a model that cannot run is refused before its weights download.
    with prefixed(str(path := files.require("config.json"))):
        settings = Settings.from_json(path)
        config, eos_ids = _config(settings), settings.ids("eos_token_id")
        tied = settings.get("tie_word_embeddings", bool, False)
    with prefixed(str(generation := files.find("generation_config.json"))):
        eos_ids |= Settings.from_json(generation).ids("eos_token_id")
    tokenizer = _tokenizer(files)
    path = files.require("model.safetensors", "model.safetensors.index.json")
    shards = [files.require(name) for name in _shard_names(path)] if path.suffix == ".json" else [path]
    stored = {name: tensor for shard in shards for name, tensor in _tensors(shard).items()}
    with prefixed(str(path)):
        return Checkpoint(config, assign_roles(config, stored, NAMES, tied=tied), eos_ids, tokenizer)


def _config(settings: Settings) -> Config:
    settings.get("model_type", str)
    for key, values in _IMPLEMENTED.items():
        settings.allow(key, *values)
    width, heads = settings.size("hidden_size"), settings.size("num_attention_heads")
    max_context = settings.size("max_position_embeddings", 2048)
    return Config(
        vocab_size=settings.size("vocab_size"),
        width=width,
        mlp_width=settings.size("intermediate_size"),
        layers=settings.size("num_hidden_layers"),
        heads=heads,
        kv_heads=settings.size("num_key_value_heads", heads),
        head_dim=settings.size("head_dim", width // heads),
        norm_eps=settings.number("rms_norm_eps", 1e-6),
        max_context=max_context,
        rope=_rope(settings, max_context),
    )


def _rope(settings: Settings, max_context: int) -> dict[str, Any]:
    """One dict from both spellings, with transformers' order of precedence."""
    stated = Settings(settings.get("rope_scaling", dict, {}) or settings.get("rope_parameters", dict, {}))
    stated.allow("partial_rotary_factor", 1)
    rope = {
        "rope_theta": settings.number("rope_theta", 10000),
        "original_max_position_embeddings": settings.size("original_max_position_embeddings", max_context),
    } | stated.values
    try:
        wz.rope_tables(2, 0, scaling=rope)
    except (TypeError, ValueError) as error:
        raise ValueError(f"has RoPE settings that are not supported: {error}") from None
    return rope


def _tokenizer(files: Files) -> Tokenizer | str:
    if (path := files.find("tokenizer.json")) is None:
        return f"{files.name}: has no file tokenizer.json"
    try:
        codec = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    except Exception as error:  # tokenizers raises no narrower type
        raise ValueError(f"{path}: is not a valid tokenizer: {error}") from None
    with prefixed(str(config := files.find("tokenizer_config.json"))):
        settings = Settings.from_json(config)
        template = _chat_template(settings)
    # A template in its own file comes first, but if the config has one, the hub is not asked for it.
    homes = ["chat_template.jinja", "tokenizer_config.json"] if template else ["chat_template.jinja"]
    if (home := files.find(*homes)) and home.suffix == ".jinja":
        with prefixed(str(home)):
            template = home.read_text("utf-8-sig")
    special = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.values.items()
        if key.endswith("_token")
    }
    return Tokenizer(codec, template, {key: text for key, text in special.items() if isinstance(text, str)})


def _chat_template(settings: Settings) -> str:
    if isinstance(named := settings.any("chat_template", ""), list):
        default = [entry for entry in named if isinstance(entry, dict) and entry.get("name") == "default"]
        return Settings(default[0]).get("template", str) if default else ""
    return settings.get("chat_template", str, "")


def _shard_names(index: Path) -> list[str]:
    with prefixed(str(index)):
        names = list(Settings.from_json(index).get("weight_map", dict).values())
        for name in names:
            # A Windows path knows both kinds of separator.
            if not isinstance(name, str) or PureWindowsPath(name).name != name:
                raise ValueError(f"weight_map needs names of files in the same folder, got {name!r:.60}")
    return sorted(set(names))


def _tensors(path: Path) -> dict[str, Tensor]:
    try:
        # Not mapped: the pages of a mapped file would count as memory beside the packed weights.
        file: Any = safe_open(path, "numpy", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path}: is not a valid safetensors file: {error}") from None
    tensors = {}
    for name in file.offset_keys():
        if name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config determines
            continue
        header = file.get_slice(name)
        if (kind := header.get_dtype()) not in FLOAT_TYPES:
            raise ValueError(f"{path}: tensor {name} needs type {one_of(list(FLOAT_TYPES))}, got {kind}")
        read = functools.partial(file.get_tensor, name)
        tensors[name] = Tensor(name, kind, tuple(header.get_shape()), read)
    return tensors
