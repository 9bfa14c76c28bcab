"""The tensors of a folder as transformers saves it: one safetensors file, or shards with an index."""

import functools
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

from safetensors import SafetensorError, safe_open

from wootz.core.dtypes import one_of
from wootz.llm.errors import naming
from wootz.llm.formats import four_bit
from wootz.llm.formats.files import Files, require_content
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor


def read(files: Files, method: str | None, is_skipped: Callable[[str], bool]) -> tuple[Path, dict[str, Tensor]]:
    """Give the file that lists the tensors, and those that are not skipped. `method` is that of `four_bit`."""
    path = files.require("model.safetensors", "model.safetensors.index.json", hint=" (pickled weights are never read)")
    types = [*FLOAT_TYPES, "I32"] if method else [*FLOAT_TYPES]
    stored = _sharded(files, path, types, is_skipped) if path.suffix == ".json" else _tensors(path, types, is_skipped)
    with naming(path):
        return path, four_bit.join(stored, method, path) if method else stored


def _sharded(files: Files, index: Path, types: list[str], is_skipped: Callable[[str], bool]) -> dict[str, Tensor]:
    with naming(index):
        homes = Settings.from_json(index).get("weight_map", dict)
        for shard in homes.values():
            if not _is_file_name(shard):
                raise ValueError(f"weight_map needs names of files in the same folder, got {shard!r:.60}")
    stored: dict[str, Tensor] = {}
    for shard in sorted({shard for name, shard in homes.items() if not is_skipped(name)}):
        own = _tensors(files.require(shard, hint=f", which {index.name} lists"), types, is_skipped)
        # Of two tensors with one name, the index tells which counts.
        stored |= {name: tensor for name, tensor in own.items() if name not in stored or homes.get(name) == shard}
    return stored


def _is_file_name(name: Any) -> bool:
    is_text = isinstance(name, str) and name.isprintable() and len(name) < 256
    # A Windows path knows both kinds of separator, and drives.
    return is_text and name not in ("", "..") and PureWindowsPath(name).name == name


def _tensors(path: Path, types: list[str], is_skipped: Callable[[str], bool]) -> dict[str, Tensor]:
    with naming(path):
        require_content(path)
        try:
            # Not mapped: the pages of a mapped file would count as memory beside the packed weights.
            file: Any = safe_open(path, "numpy", backend="pread")
        except SafetensorError as error:
            raise ValueError(f"is not a valid safetensors file: {error}") from None
        tensors = {}
        for name in file.offset_keys():
            if is_skipped(name):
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
