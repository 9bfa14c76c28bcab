"""A checkpoint as transformers saves it: JSON files and safetensors."""

import functools
from pathlib import Path, PureWindowsPath
from typing import Any

import tokenizers
from safetensors import SafetensorError, safe_open

from wootz.core.dtypes import one_of
from wootz.core.errors import prefixed
from wootz.llm.checkpoint import FLOAT_TYPES, Checkpoint, Tensor, assign_roles, with_biases
from wootz.llm.formats import config_json, four_bit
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
    "q_norm": "model.layers.{}.self_attn.q_norm.weight",
    "k_norm": "model.layers.{}.self_attn.k_norm.weight",
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    "gate": "model.layers.{}.mlp.gate_proj.weight",
    "up": "model.layers.{}.mlp.up_proj.weight",
    "down": "model.layers.{}.mlp.down_proj.weight",
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
_GEMMA_NAMES = NAMES | {
    "post_attention_norm": NAMES["mlp_norm"],
    "mlp_norm": "model.layers.{}.pre_feedforward_layernorm.weight",
    "post_mlp_norm": "model.layers.{}.post_feedforward_layernorm.weight",
}


def read(files: Files) -> Checkpoint:
    # The small files come first, so that a model that cannot run is refused before its weights download.
    with prefixed(str(path := files.require("config.json"))):
        settings = Settings.from_json(path)
        config = config_json.read(settings, config_json.family_of(settings))
        eos_ids, method = settings.ids("eos_token_id"), four_bit.method_of(settings)
        tied = settings.get("tie_word_embeddings", bool, False)
    with prefixed(str(generation := files.find("generation_config.json"))):
        eos_ids |= Settings.from_json(generation).ids("eos_token_id")
    tokenizer = _tokenizer(files)
    path = files.require("model.safetensors", "model.safetensors.index.json")
    shards = [files.require(name) for name in _shard_names(path)] if path.suffix == ".json" else [path]
    types = [*FLOAT_TYPES, *["I32"] * bool(method)]
    stored = {name: tensor for shard in shards for name, tensor in _tensors(shard, types).items()}
    names = _GEMMA_NAMES if config.is_gemma else NAMES
    with prefixed(str(path)):
        if method:
            patterns = [with_biases(names)[f"{role}_bias"] for role in config.biases]
            stored = four_bit.join(stored, method, {name.format(n) for name in patterns for n in range(config.layers)})
        return Checkpoint(config, assign_roles(config, stored, names, tied=tied), eos_ids, tokenizer)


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


def _tensors(path: Path, types: list[str]) -> dict[str, Tensor]:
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
        if (kind := header.get_dtype()) not in types:
            raise ValueError(f"{path}: tensor {name} needs type {one_of(types)}, got {kind}")
        read = functools.partial(file.get_tensor, name)
        tensors[name] = Tensor(name, kind, tuple(header.get_shape()), read)
    return tensors
