"""From the name of a model to its Checkpoint."""

import os
import re
from pathlib import Path

from wootz.llm.checkpoint import Checkpoint
from wootz.llm.formats import folder, gguf_model
from wootz.llm.formats.files import Folder, Repository

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<file>.+\.gguf))?", re.ASCII)


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """`source` is a folder, a GGUF file, or on the hub `owner/repo` or `owner/repo/file.gguf`."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source needs to be a hub name or a path, got {source!r:.60}")
    if source == "":
        raise ValueError("source needs to be a hub name or a path, got an empty string")
    path = Path(os.path.expanduser(source))
    if path.is_dir():
        return folder.read(Folder(path))
    if path.exists():
        return gguf_model.read(path)
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or name["repository"].endswith(".gguf"):
        raise FileNotFoundError(f"{source}: no such file or folder, and not a hub name like owner/repo")
    repository = Repository(name["repository"])
    return gguf_model.read(repository.require(name["file"])) if name["file"] else folder.read(repository)
