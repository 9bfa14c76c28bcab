"""The files of a GGUF model: one, or parts named `-00001-of-00003.gguf`, of which the first has the metadata."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from wootz.llm.errors import naming
from wootz.llm.formats import gguf_file
from wootz.llm.formats.files import Files, Repository
from wootz.llm.formats.gguf_file import Contents
from wootz.llm.formats.tensor import Tensor

_PART = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf", re.DOTALL)
# What lies beside a model: its towers, its quantizer's statistics, and heads that guess tokens.
_COMPANION = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")


def parts(files: Files, path: Path, name: str) -> Iterator[Contents]:
    """Yields in order, and fetches only then, the parts of the model to which the file `name` at `path` belongs."""
    given = _scan(path)
    with naming(path):
        count = given.metadata.size("split.count", 0, least=0)
        named = _PART.fullmatch(name)
        if count > 1 and not (named and 1 <= int(named["number"]) <= int(named["count"]) == count):
            raise ValueError(f"is one of {count} parts, which need names that end as -00001-of-{count:05}.gguf does")
    if not named or (count <= 1 and "general.architecture" in given.metadata):  # merged, and not renamed
        yield given
        return
    count = int(named["count"])
    for number in range(1, max(count, 1) + 1):
        own = f"{named['stem']}-{number:05}-of-{count:05}.gguf"
        part = given if own == name else _scan(files.require(own, hint=f", which is part {number} of {count}"))
        with naming(part.path):
            stated = part.metadata.get("split.no", int, 0) + 1, part.metadata.get("split.count", int, 1)
            if stated != (number, count):
                raise ValueError(f"needs to be part {number} of {count}, got part {stated[0]} of {stated[1]}")
        yield part


def join(parts: list[Contents]) -> dict[str, Tensor]:
    """Gives all tensors. A part does not name its model, so only these and their count can show a stranger."""
    first, total = parts[0].path, parts[0].metadata.values.get("split.tensors.count")
    joined: dict[str, Tensor] = {}
    homes: dict[str, Path] = {}
    for part in parts:
        with naming(part.path):
            metadata, tensors = gguf_file.read(part)
            if (own := metadata.values.get("split.tensors.count")) != total:
                raise ValueError(f"is part of a model of {own} tensors, but {first.name} of one of {total}")
            if twice := homes.keys() & tensors.keys():
                raise ValueError(f"does not go with {homes[min(twice)].name}: both have tensor {min(twice)}")
        joined |= tensors
        homes |= dict.fromkeys(tensors, part.path)
    if len(parts) > 1 and total not in (None, len(joined)):
        with naming(first):
            counts = ", ".join(str(len(part.entries)) for part in parts)
            raise ValueError(f"needs parts of one split, with {total} tensors in all, got parts with {counts}")
    return joined


def tagged(repository: Repository, tag: str) -> str:
    """Gives the name of the file that llama.cpp means by `owner/repo:tag`. One in the cache needs no network."""
    word = re.compile(rf"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)  # F16 is not BF16

    def first(names: Iterable[str]) -> str | None:
        return next(filter(word.search, _models(names)), None)

    if name := repository.choose_cached(first) or first(names := repository.names()):
        return name
    tags = {re.split(r"[-./]", _PART.sub(r"\g<stem>.gguf", model))[-2] for model in _models(names)}
    only = f" (only {', '.join(sorted(filter(str.isprintable, tags)))})" if tags else ""
    raise FileNotFoundError(f"{repository.name}: has no GGUF file of type {tag}{only}")


def _models(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.endswith(".gguf") and not _COMPANION.search(Path(name).name))


def _scan(path: Path) -> Contents:
    with naming(path):
        return gguf_file.scan(path)
