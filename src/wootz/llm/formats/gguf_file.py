"""The GGUF container: metadata, and where each tensor lies. No count or offset in it is trusted."""

import itertools
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wootz.core.dtypes import one_of
from wootz.core.sizes import round_up
from wootz.core.stored import FileArray, OpenFile
from wootz.llm.formats.files import require_content
from wootz.llm.formats.settings import Settings
from wootz.llm.formats.tensor import FLOAT_TYPES, Tensor
from wootz.ops.formats import ggml

_TENSOR_TYPES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K"},
    **{12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}
# By value type id: its code in `struct`.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_NESTING, _MAX_AXES = 8, 4
# A damaged count may still lie within a large file. The largest vocabularies need a fifth of these.
_MAX_HEADER_BYTES, _MAX_ENTRIES = 100 * 2**20, 2**23


class _Header:
    """A cursor over the start of the file."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.position, self.entries = data, 0, 0

    def expect(self, size: int) -> None:
        if size > len(self.data) - self.position:
            raise ValueError(f"is cut short or damaged: byte {self.position} starts an entry past its end")
        if self.position + size > _MAX_HEADER_BYTES:
            raise ValueError(f"is damaged: byte {self.position} starts an entry of {size} bytes, too long for a header")

    def take(self, size: int) -> bytes:
        self.expect(size)
        self.position += size
        return self.data[self.position - size : self.position]

    def numbers(self, code: str, count: int) -> list[Any]:
        data = self.take(count * struct.calcsize(f"<{code}"))
        return list(struct.unpack(f"<{count}{code}", data))

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int = 8) -> int:
        """Reads the length of a list whose entries take at least `size` bytes each."""
        self.expect(size * (count := self.integer(8)))
        self.entries += count
        if self.entries > _MAX_ENTRIES:
            raise ValueError(
                f"is damaged: byte {self.position} starts a list of {count} entries, too many for a header"
            )
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """Read as `string` would, but faster: a vocabulary has up to a million."""
        data, end, limit = self.data, self.position, min(len(self.data), _MAX_HEADER_BYTES)
        strings: list[str] = []
        while len(strings) < count and (start := end + 8) <= limit:
            if (stop := start + _LENGTH.unpack_from(data, end)[0]) > limit:
                break
            strings.append(data[start:stop].decode("utf-8", "replace"))
            end = stop
        self.position = end
        return strings + [self.string() for _ in range(count - len(strings))]  # which names the fault

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], 1)[0]
        if kind != _ARRAY or depth == _MAX_NESTING:
            raise ValueError(f"is damaged: the metadata before byte {self.position} has type {kind}")
        if (kind := self.integer(4)) in _NUMBERS:
            return self.numbers(_NUMBERS[kind], self.count(1))
        if kind == _STRING:
            return self.strings(self.count())
        return [self.value(kind, depth + 1) for _ in range(self.count())]

    def metadata(self, count: int) -> Settings:
        values = {}
        for _ in range(count):
            if (key := self.string()) in values:
                raise ValueError(f"is damaged: it has two keys named {key!r:.60}")
            values[key] = self.value(self.integer(4))
        return Settings(values)

    def tensor(self) -> tuple[str, list[int], int, int]:
        """Name, sizes from the last axis to the first, type id, and offset from the start of the data."""
        name, axes = self.string(), self.integer(4)
        if not 1 <= axes <= _MAX_AXES:
            raise ValueError(f"is damaged: tensor {name!r:.60} has {axes} axes")
        return name, self.numbers("Q", axes), self.integer(4), self.integer(8)


class Contents(NamedTuple):
    """What a file's header says, before its tensors are checked."""

    path: Path
    metadata: Settings
    entries: list[tuple[str, list[int], int, int]]
    position: int  # where the header ends
    file_size: int


def scan(path: Path) -> Contents:
    require_content(path)
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("is not a GGUF file (for safetensors, name the folder)")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header, file_size = _Header(data), len(data)
            _, version = header.numbers("I", 2)
            if version not in (2, 3):
                raise ValueError(f"needs to be little-endian GGUF of version 2 or 3, got version {version}")
            tensor_count, key_count = header.count(), header.count()
            metadata = header.metadata(key_count)
            entries = [header.tensor() for _ in range(tensor_count)]
    return Contents(path, metadata, entries, header.position, file_size)


def require_supported(files: list[Contents]) -> None:
    _require_known_types([entry for contents in files for entry in contents.entries])


def read(file: Path | Contents) -> tuple[Settings, dict[str, Tensor]]:
    """Reads the file's metadata, and its tensors by name."""
    path, metadata, entries, _, file_size = header = file if isinstance(file, Contents) else scan(file)
    start = round_up(header.position, alignment := metadata.size("general.alignment", 32))
    _require_known_types(entries)
    tensors, spans, opened = {}, [], OpenFile(path)
    for name, sizes, type_id, offset in entries:
        if name in tensors:
            raise ValueError(f"has two tensors named {name}")
        tensors[name], end = _tensor(opened, file_size, name, tuple(reversed(sizes)), type_id, start + offset)
        spans.append((start + offset, end, name))
    _require_end_to_end(start, sorted(spans), alignment)
    return metadata, tensors


def _require_known_types(entries: list[tuple[str, list[int], int, int]]) -> None:
    """Name every type that cannot be read, each with its first tensor."""
    first: dict[str, str] = {}
    for name, _, type_id, _ in entries:
        if (kind := _TENSOR_TYPES.get(type_id, f"number {type_id}")) not in FLOAT_TYPES and kind not in ggml.TYPES:
            first.setdefault(kind, name)
    if first:
        (kind, name), *others = first.items()
        more = f"; nor are its other tensors of type {one_of([other for other, _ in others])}" if others else ""
        raise ValueError(f"tensor {name} has type {kind}, which is not supported{more}")


def _require_end_to_end(start: int, spans: list[tuple[int, int, str]], alignment: int) -> None:
    """Refuse gaps, as llama.cpp does. Else a wrong offset reads as noise, and shared bytes outgrow the file."""
    for (_, end, _), (first, _, name) in itertools.pairwise([(start, start, ""), *spans]):
        if first != (expected := round_up(end, alignment)):
            raise ValueError(f"is damaged: tensor {name} needs to start at byte {expected}, got {first}")


def _tensor(
    file: OpenFile, file_size: int, name: str, shape: tuple[int, ...], type_id: int, start: int
) -> tuple[Tensor, int]:
    """Give the tensor, and the byte at which it ends."""
    if (kind := _TENSOR_TYPES[type_id]) in FLOAT_TYPES:
        block, block_bytes = 1, FLOAT_TYPES[kind].itemsize
    else:
        block, block_bytes = ggml.TYPES[kind].scheme.span, ggml.TYPES[kind].size
    if shape[-1] % block:
        raise ValueError(f"tensor {name} needs rows of whole {kind} blocks of {block}, got shape {shape}")
    row_bytes = shape[-1] // block * block_bytes
    if (end := start + math.prod(shape[:-1]) * row_bytes) > file_size:
        raise ValueError(f"is cut short: tensor {name} ends at byte {end}, and the file at {file_size}")
    dtype = FLOAT_TYPES.get(kind, np.dtype(np.uint8))
    stored = (*shape[:-1], row_bytes // dtype.itemsize)
    return Tensor(name, kind, shape, FileArray(file, start, stored, dtype)), end
