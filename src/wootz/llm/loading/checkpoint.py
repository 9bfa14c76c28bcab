"""A model as its files describe it, in one form for both containers. No weight has been read yet."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from wootz.llm.blocks.architecture import Architecture
from wootz.llm.errors import naming, require_all
from wootz.llm.formats import gguf_file, gguf_parts, quantization, safetensors_files
from wootz.llm.formats.files import Files, Folder, Repository
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import Tensor
from wootz.llm.loading.roles import Container, Tensors, assign_roles
from wootz.llm.models import FAMILIES, config_json
from wootz.llm.models.family import Family, Wrapper
from wootz.llm.models.gguf_metadata import Metadata
from wootz.llm.text import from_folder, from_gguf
from wootz.llm.text.tokenizer import Origin, Tokenizer

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.gguf)|:(?P<tag>[\w.-]+))?", re.ASCII)
# What stands before a tensor's name depends on the class and the release of transformers that saved it.
_OWNERS = re.compile(r"^((model|language_model|backbone)\.)*")
_GGUF_FAMILIES = {family.gguf_name: family for family in FAMILIES if family.gguf_name}


class Checkpoint(NamedTuple):
    architecture: Architecture
    tensors: Tensors
    eos_ids: frozenset[int]
    tokenizer: Tokenizer | str  # or why there is none: token ids need no tokenizer


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a folder, a GGUF file, or on the hub `owner/repo`, `owner/repo/file.gguf` or `owner/repo:type`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source needs to be a hub name or a path, got {source!r:.60}")
    if source == "":
        raise ValueError("source needs to be a hub name or a path, got an empty string")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return _open_folder(Folder(path))
    if path.exists():
        return _open_gguf(Folder(path.parent), path, path.name)
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or name["repository"].endswith(".gguf"):
        raise FileNotFoundError(f"{source}: no such file or folder, and not a hub name like owner/repo")
    repository = Repository(name["repository"])
    file = gguf_parts.tagged(repository, name["tag"]) if name["tag"] else name["file"]
    return _open_gguf(repository, repository.require(file), file) if file else _open_folder(repository)


def _open_gguf(files: Files, given: Path, file: str) -> Checkpoint:
    parts: list[gguf_file.Contents] = []
    for part in gguf_parts.parts(files, given, file):
        parts.append(part)
        if isinstance(files, Repository):  # before the next part downloads
            _require_supported(parts)
    _require_supported(parts)
    path, header, stored = parts[0].path, parts[0].metadata, gguf_parts.join(parts)
    with naming(path):
        family = _GGUF_FAMILIES[name := header.get("general.architecture", str)]
        assert family.from_gguf
        architecture = family.from_gguf(metadata := Metadata(header, name, stored))
        metadata.refuse_unasked()
        names = {role: name.gguf for role, name in family.names.items()}
        tensors = assign_roles(architecture, stored, Container(names, "blk.{}.", tied=True, states_biases=False))
        origin = Origin(f"{path}", f"{path}", architecture.vocab_size)
        tokenizer = from_gguf.read(header, origin)
        eos_ids = tokenizer.eos_ids if tokenizer else from_gguf.stated_eos_ids(header)
        return Checkpoint(architecture, tensors, eos_ids, tokenizer or f"{path}: has no tokenizer")


def _require_supported(parts: list[gguf_file.Contents]) -> None:
    header = parts[0].metadata
    with naming(parts[0].path):
        require_all(
            lambda: header.allow("general.architecture", *_GGUF_FAMILIES),
            lambda: from_gguf.require_supported(header),
            lambda: gguf_file.require_supported(parts),
        )


def _open_folder(files: Files) -> Checkpoint:
    # The small files come first, so that a model that cannot run is refused before its weights download.
    with naming(path := files.require("config.json", hint=" (for GGUF, name the file, or owner/repo:Q4_K_M)")):
        outer = Settings.from_json(path)
        (family, config, wrapper), method = require_all(
            lambda: _text_model(outer), lambda: quantization.method_of(outer)
        )
        architecture = family.from_config(config)
        config_json.refuse_unread(config, len(architecture.layers))
        eos_ids = outer.ids("eos_token_id") | config.ids("eos_token_id")
        tied = any(settings.get("tie_word_embeddings", bool, False) for settings in (outer, config))
    with naming(generation := files.optional("generation_config.json")):
        eos_ids |= Settings.from_json(generation).ids("eos_token_id")
    tokenizer = from_folder.read(files, architecture.vocab_size, family.follows_tokenizer_class)
    if isinstance(tokenizer, Tokenizer):
        eos_ids |= tokenizer.eos_ids

    def is_skipped(name: str) -> bool:
        is_derived = name.endswith("rotary_emb.inv_freq")  # old checkpoints store what the config determines
        return is_derived or _OWNERS.sub("", name).startswith(
            (*family.prediction_heads, *(wrapper.towers if wrapper else ()))
        )

    path, stored = safetensors_files.read(files, method, is_skipped)
    with naming(path):
        names = {role: name.folder for role, name in family.names.items()}
        container = Container(names, "model.layers.{}.", tied, states_biases=True)
        tensors = assign_roles(architecture, family.adapt(architecture, _renamed(stored)), container)
        return Checkpoint(architecture, tensors, eos_ids, tokenizer)


def _text_model(outer: Settings) -> tuple[Family, Settings, Wrapper | None]:
    """Find the family of a config.json, its settings with the defaults filled in, and what it is wrapped in."""
    families = {family.model_type: family for family in FAMILIES}
    wrappers = {family.wrapper.model_type: family.wrapper for family in FAMILIES if family.wrapper}
    outer.allow("model_type", *families, *wrappers)
    if wrapper := wrappers.get(model_type := outer.get("model_type", str)):
        outer.allow("architectures", [wrapper.class_name])
        outer.fill({"tie_word_embeddings": wrapper.tied})
        config = Settings(outer.get("text_config", dict), "text_config.")
        inside = [name for name, family in families.items() if family.wrapper == wrapper]
        config.allow("model_type", *inside)
        family = families[config.get("model_type", str, inside[0])]
        for key in wrapper.unread:
            config.allow(key)
    else:
        family, config = families[model_type], outer
        config.allow("architectures", *([name] for name in family.class_names))
    config.fill(family.defaults)
    return family, config, wrapper


def _renamed(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Give the tensors the names that they have in a text model with its head."""
    renamed: dict[str, Tensor] = {}
    for name, tensor in stored.items():
        own = _OWNERS.sub("", name)
        if (first := renamed.setdefault(own if own.startswith("lm_head.") else f"model.{own}", tensor)) is not tensor:
            raise ValueError(f"has two tensors for one place: {first.name} and {name}")
    return renamed
