"""Seeded damage to every kind of file. The model then works, or one clean line names the file."""

import copy
import itertools
import json
import math
import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from llm.samples import TEMPLATE, edit_json, save
from safetensors.numpy import load_file, save_file
from safetensors.numpy import save as to_bytes
from stacks.families import random_model

import wootz as wz
from wootz.bench import gguf_files
from wootz.llm.formats import gguf_file
from wootz.llm.loading.checkpoint import open_checkpoint

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CHAT = [{"role": "user", "content": "Café 42"}]
LOUD = "\x1b]0;title\x07\r\n\x9b2J" + "x" * 3000
DEEP = json.loads("[" * 200 + "]" * 200)
NUMBERS = [0, -1, 3, 2**31, 2**40, 10**400, 0.5, 1e-320, 1e300, math.nan, math.inf]
VALUES = [..., None, True, *NUMBERS, "", LOUD, "\ud800", [], [LOUD], [[1]], DEEP, {}, {LOUD: 1}]


@pytest.fixture(autouse=True)
def nothing_is_printed(capfd):
    """Rust reports a panic on stderr by itself."""
    yield
    assert "panicked" not in capfd.readouterr().err


def refusal(source, *files):
    """None if the model works. Else the error, which has to name one of `files`."""
    try:
        model = wz.llm.load(source)
        model.generate(CHAT, max_tokens=1, temperature=0)
        model.decode(model.encode(" Plain 🚀") + list(range(400)))
    except (ValueError, FileNotFoundError) as error:
        line = str(error)
        assert line.isprintable()
        assert len(line) < 700
        # A short context, or a long template, is no fault of a file.
        assert any(file in line for file in files) or "to leave room in the context" in line
        return line
    return None


def count_refusals(source, path, versions, *others):
    """Puts each of the `(description, bytes)` in the place of the file."""
    refused = 0
    for description, data in versions:
        path.write_bytes(data)
        try:
            refused += refusal(source, f"{path.name}: ", *others) is not None
        except BaseException as error:
            error.add_note(f"{path.name} had {description}")
            raise
    return refused


def places(value, path=()):
    """Of the many entries of a vocabulary, only the first."""
    entries = list(value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else [])
    for key, entry in entries if isinstance(value, dict) and len(entries) < 35 else entries[:2]:
        yield (*path, key)
        yield from places(entry, (*path, key))


def with_other_values(document, wanted=lambda place: True):
    for place in filter(wanted, places(document)):
        for value in VALUES:
            parent = changed = copy.copy(document)
            for key in place[:-1]:
                parent[key] = copy.copy(parent[key])
                parent = parent[key]
            parent[place[-1]] = value
            if value is ...:
                del parent[place[-1]]
            yield f"{place} = {value!r:.20}", json.dumps(changed).encode()


def cut_and_flipped(data, span, count):
    """Within the first `span` bytes."""
    draw = random.Random(0)
    for size in [0, 1, 7, 8, len(data) - 1, *draw.sample(range(span), count // 4)]:
        yield f"cut at {size}", data[:size]
    for at in draw.choices(range(span), k=count):
        byte = data[at] ^ 1 << draw.randrange(8)
        yield f"byte {at} = {byte}", data[:at] + bytes([byte]) + data[at + 1 :]


WEIGHTS = ("model.safetensors: ", "model.safetensors.index.json: ")  # which are held against the config
ROPES = {
    "llama": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "qwen3": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 32, "attention_factor": 1.1, "truncate": True},
}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_any_value_in_a_config(family, llama_folder, tmp_path):
    path = save(random_model(family), tmp_path) / "config.json"
    if family in ROPES:
        edit_json(path, rope_parameters=ROPES[family] | {"original_max_position_embeddings": 64})
    known = json.loads((llama_folder / "config.json").read_bytes()).keys() - {"rope_parameters"}
    versions = with_other_values(
        json.loads(path.read_bytes()), lambda place: family == "llama" or place[0] not in known
    )
    assert count_refusals(tmp_path, path, versions, *WEIGHTS) > 100


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_any_value_in_a_small_file(file, folder):
    assert count_refusals(folder, folder / file, with_other_values(json.loads((folder / file).read_bytes()))) > 10


def test_any_value_in_a_tokenizer(folder):
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    steps = [{"type": "Prepend", "prepend": " "}, {"type": "Replace", "pattern": {"Regex": "\t"}, "content": " "}]
    edit_json(
        path := folder / "tokenizer.json",
        post_processor={"type": "TemplateProcessing", "single": [start, text], "pair": [], "special_tokens": special},
        normalizer={"type": "Sequence", "normalizers": steps},
        decoder={"type": "Strip", "content": " ", "start": 1, "stop": 0},
    )
    versions = itertools.islice(with_other_values(json.loads(path.read_bytes())), 0, None, 2)  # to save time
    assert count_refusals(folder, path, versions) > 250


@pytest.mark.parametrize(
    "part",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA=="}},
        {"normalizer": {"type": "Prepend", "prepend": ""}},
        {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "a"]], "continuing_subword_prefix": LOUD}},
    ],
    ids=["parsing", "encoding", "merging"],
)
def test_a_panic_of_the_tokenizer(part, folder):
    edit_json(folder / "tokenizer.json", **part)
    assert "is not a valid tokenizer" in refusal(folder, "tokenizer.json: ")


def test_any_value_in_an_index(llama, tmp_path):
    path = save(llama, tmp_path, max_shard_size="150KB") / "model.safetensors.index.json"
    index = json.loads(path.read_bytes())
    index["weight_map"] = {name: shard for shard, name in {s: n for n, s in index["weight_map"].items()}.items()}
    assert count_refusals(tmp_path, path, with_other_values(index)) > 50


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_text_cut_or_with_a_flipped_bit(file, folder):
    if file.endswith("jinja"):
        (folder / file).write_text(TEMPLATE)
    data = (folder / file).read_bytes()
    assert count_refusals(folder, folder / file, cut_and_flipped(data, len(data), 100), *WEIGHTS) > 50


def split_header(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[8:end], data[end:]


def test_a_safetensors_header(folder):
    path = folder / "model.safetensors"
    header, body = split_header(path)
    assert count_refusals(folder, path, cut_and_flipped(path.read_bytes(), 8 + len(header), 200)) > 200
    entries = json.loads(header)
    norm = entries.pop("model.norm.weight")
    headers = [("a loud name", json.dumps(entries | {LOUD: norm}).encode())]
    headers += with_other_values(entries | {"model.norm.weight": norm}, lambda place: place[0] == "model.norm.weight")
    assert count_refusals(folder, path, ((text, struct.pack("<Q", len(h)) + h + body) for text, h in headers)) > 100


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_four_bit_tensors_and_settings(method, folder):
    path, stem = folder / "model.safetensors", "model.layers.1.self_attn.o_proj."
    parts = {
        "qweight": np.ones((8, 64) if method == "gptq" else (64, 8), "i4"),
        "qzeros": np.ones((2, 8), "i4"),
        "scales": np.full((2, 64), 0.01, "f2"),
        "bias": np.zeros(64, "f2"),
    } | ({"g_idx": np.arange(64, dtype="i4") // 32} if method == "gptq" else {})
    tensors = load_file(path) | {stem + name: part for name, part in parts.items()}
    del tensors[stem + "weight"]
    save_file(tensors, path)
    settings = {"quant_method": method, "bits": 4, "group_size": 32}
    edit_json(config := folder / "config.json", quantization_config=settings)
    assert refusal(folder) is None

    def others(part):
        yield from (part[:0], part[:1], part[..., :-1], part[None], part.ravel()[0], np.concatenate([part] * 3))
        yield from (part.astype("f4"), part.astype("i4"), np.full_like(part, -1), np.full_like(part, 60000))
        yield np.empty((0, 2**40), part.dtype)

    versions = (
        (f"{name} = {other!r:.60}", to_bytes(tensors | {stem + name: np.array(other)}))
        for name, part in parts.items()
        for other in others(part)
    )
    assert count_refusals(folder, path, versions) > 20
    save_file(tensors, path)
    versions = with_other_values(json.loads(config.read_bytes()), lambda place: place[0] == "quantization_config")
    assert count_refusals(folder, config, versions, *WEIGHTS) > 30


def encoded(value):
    """The type id and the bytes of a GGUF value."""
    if isinstance(value, str):
        return 8, struct.pack("<Q", len(data := value.encode(errors="surrogatepass"))) + data
    if isinstance(value, list):
        entries = [encoded(entry) for entry in value]
        return 9, struct.pack("<IQ", entries[0][0] if value else 8, len(value)) + b"".join(data for _, data in entries)
    kind, code = {bool: (7, "?"), int: (11, "q"), float: (12, "d")}[type(value)]
    return kind, struct.pack(f"<{code}", value)


@pytest.fixture
def converted(llama_folder, tmp_path):
    gguf_files.write(open_checkpoint(llama_folder), tmp_path / "model.gguf", "F32")
    return tmp_path / "model.gguf"


def rewriter(path):
    """The file's metadata, and a function that gives the file's bytes with other metadata."""
    reader, data = gguf.GGUFReader(path), path.read_bytes()
    last = reader.tensors[-1].field
    table = data[reader.tensors[0].field.offset : last.offset + sum(part.nbytes for part in last.parts)]
    start, body = data[:16], data[reader.data_offset :]

    def with_metadata(values):
        pairs = [(encoded(key)[1], *encoded(value)) for key, value in values.items() if value is not ...]
        header = start + struct.pack("<Q", len(pairs))
        header += b"".join(key + struct.pack("<I", kind) + value for key, kind, value in pairs) + table
        return header + bytes(-len(header) % 32) + body

    return gguf_file.read(path)[0].values, with_metadata


@pytest.mark.parametrize("tokenizer", ["gpt2", "llama"])
def test_any_value_in_gguf_metadata(tokenizer, converted):
    metadata, with_metadata = rewriter(converted)
    if tokenizer == "llama":
        metadata |= {"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": [0.0] * 400}
        keys = [key for key in metadata if key.startswith("tokenizer")]
    else:
        keys = [*metadata, "general.alignment", "llama.rope.scaling.factor", "llama.attention.sliding_window"]
    values = [value for value in VALUES if value not in (None, 10**400) and not isinstance(value, dict)]
    values += [[entry] * 400 for entry in ("", "a", 3, -1, math.nan)]
    changes = [{key: value} for key in keys for value in values] + [{f"llama.{LOUD}": 1}]
    versions = ((f"{change!r:.80}", with_metadata(metadata | change)) for change in changes)
    assert count_refusals(converted, converted, versions) > 100


def test_a_gguf_header_with_a_flipped_bit(converted):
    versions = cut_and_flipped(converted.read_bytes(), gguf.GGUFReader(converted).data_offset, 400)
    assert count_refusals(converted, converted, versions) > 250


@pytest.mark.parametrize(
    ("after", "skip", "count"),
    [
        (b"GGUF", 4, 2**26),
        (b"GGUF", 12, 2**26),
        (b"general.architecture", 4, 2**29),
        (b"ggml.tokens", 8, 2**26),
        (b"ggml.token_type", 8, 2**24),
    ],
    ids=["tensors", "keys", "string", "strings", "numbers"],
)
def test_a_wrong_count_that_fits_in_a_large_file_takes_no_memory(after, skip, count, converted):
    start = converted.read_bytes().index(after) + len(after) + skip
    with converted.open("r+b") as file:
        file.seek(start)
        file.write(struct.pack("<Q", count))
        file.truncate(2**30)  # a hole, which takes no room on the disk
    tracemalloc.start()
    try:
        assert "for a header" in refusal(converted, "model.gguf: ")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("skip", "patch"), [(20, struct.pack("<I", 1)), (24, bytes(8))], ids=["type", "offset"])
def test_gguf_tensors_have_to_lie_end_to_end(skip, patch, converted):
    data, name = bytearray(converted.read_bytes()), b"blk.0.ffn_up.weight"
    start = data.index(name) + len(name) + skip
    data[start : start + len(patch)] = patch
    converted.write_bytes(data)
    assert "needs to start at byte" in refusal(converted, "model.gguf: ")


def test_a_gguf_key_twice(converted):
    converted.write_bytes(converted.read_bytes().replace(b"ggml.bos_token_id", b"ggml.eos_token_id"))
    assert "two keys named 'tokenizer.ggml.eos_token_id'" in refusal(converted, "model.gguf: ")


def test_a_file_cut_short_while_it_loads(folder, converted):
    for source, path in ((folder, folder / "model.safetensors"), (converted, converted)):
        tensor = open_checkpoint(source).tensors.layers[1]["up"]
        path.write_bytes(path.read_bytes()[:20_000])
        with pytest.raises(ValueError, match=r"model\.safetensors: cannot read tensor|was cut short while"):
            tensor.read()


def test_a_context_too_long_for_the_machine(folder, monkeypatch):
    monkeypatch.setattr("wootz.core.memory.usable_memory", lambda: 2**29)
    edit_json(folder / "config.json", max_position_embeddings=2**23)
    with pytest.raises(MemoryError, match=r"context of 8388608 tokens \(max_context shortens it\)"):
        wz.llm.load(folder)
    assert wz.llm.load(folder, max_context=100).max_context == 100
