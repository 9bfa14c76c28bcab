"""The tensors of a folder as transformers saves it: one safetensors file, or shards with an index."""

import json
import os
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from wootz.core.dtypes import one_of
from wootz.core.quantized import E4M3
from wootz.core.stored import FileArray, OpenFile
from wootz.llm.errors import naming
from wootz.llm.formats.files import Files, require_content
from wootz.llm.formats.quantization import Method
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor

_DTYPES: dict[str, Any] = {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64, **FLOAT_TYPES}
_DTYPES |= {"F8_E4M3": E4M3, "F8_E8M0": ml_dtypes.float8_e8m0fnu}


def read(files: Files, method: Method | None, is_skipped: Callable[[str], bool]) -> tuple[Path, dict[str, Tensor]]:
    """Give the file that lists the tensors, and those that are not skipped."""
    path = files.require("model.safetensors", "model.safetensors.index.json", hint=" (pickled weights are never read)")
    types = [*FLOAT_TYPES, *method.types] if method else [*FLOAT_TYPES]
    stored = _sharded(files, path, types, is_skipped) if path.suffix == ".json" else _tensors(path, types, is_skipped)
    with naming(path):
        return path, method.join(stored, path) if method else stored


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
        file = OpenFile(path)
        try:
            safe_open(path, "numpy", backend="pread")  # it checks the header, but does not tell where a tensor lies
        except SafetensorError as error:
            raise ValueError(f"is not a valid safetensors file: {error}") from None
        header_bytes = int.from_bytes(os.pread(file.descriptor, 8, 0), "little")
        tensors = {}
        for name, entry in json.loads(os.pread(file.descriptor, header_bytes, 8)).items():
            if name == "__metadata__" or is_skipped(name):
                continue
            if not isinstance(entry, dict) or not isinstance(entry["dtype"], str):  # the library takes other forms
                raise ValueError(f"is not a valid safetensors file: tensor {name} is described as {entry!r:.60}")
            if (kind := entry["dtype"]) not in types:
                raise ValueError(f"tensor {name} needs type {one_of(types)}, got {kind}")
            shape, start = tuple(entry["shape"]), 8 + header_bytes + entry["data_offsets"][0]
            tensors[name] = Tensor(name, kind, shape, FileArray(file, start, shape, np.dtype(_DTYPES[kind])))
    return tensors
