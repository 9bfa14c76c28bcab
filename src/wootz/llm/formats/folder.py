"""A checkpoint as transformers saves it: JSON files and safetensors."""

import functools
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from wootz.core.dtypes import one_of
from wootz.llm.checkpoint import FLOAT_TYPES, Checkpoint, Tensor, assign_roles, with_biases
from wootz.llm.errors import naming
from wootz.llm.formats import config_json, four_bit
from wootz.llm.formats.files import Files, require_content
from wootz.llm.formats.settings import Settings
from wootz.llm.text import from_folder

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
    with naming(path := files.require("config.json")):
        settings = Settings.from_json(path)
        config = config_json.read(settings, config_json.family_of(settings))
        eos_ids, method = settings.ids("eos_token_id"), four_bit.method_of(settings)
        tied = settings.get("tie_word_embeddings", bool, False)
    with naming(generation := files.optional("generation_config.json")):
        eos_ids |= Settings.from_json(generation).ids("eos_token_id")
    tokenizer = from_folder.read(files, config.vocab_size)
    path = files.require("model.safetensors", "model.safetensors.index.json", hint=" (pickled weights are never read)")
    types = [*FLOAT_TYPES, *["I32"] * bool(method)]
    stored = _sharded(files, path, types) if path.suffix == ".json" else _tensors(path, types)
    names = _GEMMA_NAMES if config.is_gemma else NAMES
    with naming(path):
        if method:
            patterns = [with_biases(names)[f"{role}_bias"] for role in config.biases]
            biased = {name.format(layer) for name in patterns for layer in range(config.layers)}
            stored = four_bit.join(stored, method, biased, path)
        return Checkpoint(config, assign_roles(config, stored, names, tied=tied), eos_ids, tokenizer)


def _sharded(files: Files, index: Path, types: list[str]) -> dict[str, Tensor]:
    with naming(index):
        homes = Settings.from_json(index).get("weight_map", dict)
        for shard in homes.values():
            if not _is_file_name(shard):
                raise ValueError(f"weight_map needs names of files in the same folder, got {shard!r:.60}")
    stored: dict[str, Tensor] = {}
    for shard in sorted(set(homes.values())):
        own = _tensors(files.require(shard, hint=f", which {index.name} lists"), types)
        # Of two tensors with one name, the index tells which counts.
        stored |= {name: tensor for name, tensor in own.items() if name not in stored or homes.get(name) == shard}
    return stored


def _is_file_name(name: Any) -> bool:
    is_text = isinstance(name, str) and name.isprintable() and len(name) < 256
    # A Windows path knows both kinds of separator, and drives.
    return is_text and name not in ("", "..") and PureWindowsPath(name).name == name


def _tensors(path: Path, types: list[str]) -> dict[str, Tensor]:
    with naming(path):
        require_content(path)
        try:
            # Not mapped: the pages of a mapped file would count as memory beside the packed weights.
            file: Any = safe_open(path, "numpy", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"is not a valid safetensors file: {error}") from None
        tensors = {}
        for name in file.offset_keys():
            if name.endswith("rotary_emb.inv_freq"):  # old checkpoints store what the config determines
                continue
            header = file.get_slice(name)
            if (kind := header.get_dtype()) not in types:
                raise ValueError(f"tensor {name} needs type {one_of(types)}, got {kind}")
            tensors[name] = Tensor(name, kind, tuple(header.get_shape()), functools.partial(_read, path, file, name))
    return tensors


def _read(path: Path, file: Any, name: str) -> Any:
    with naming(path):
        try:
            return file.get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ValueError(f"cannot read tensor {name}: {error}") from None
