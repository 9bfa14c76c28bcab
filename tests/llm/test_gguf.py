"""GGUF files of a small model, written and read by the `gguf` package as the format's oracle."""

import math
import re
import struct

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from llm.samples import assert_close, oracle_logits, random_ids, random_llama, save

import wootz as wz
from wootz.bench import gguf_files
from wootz.llm.formats import gguf_file
from wootz.llm.loading.checkpoint import open_checkpoint

IDS = random_ids(70)


def convert(llama, folder, type="F32"):
    gguf_files.write(open_checkpoint(save(llama, folder)), folder / "model.gguf", type)
    return folder / "model.gguf"


@pytest.fixture(scope="module")
def original(llama, tmp_path_factory):
    return convert(llama, tmp_path_factory.mktemp("gguf"))


@pytest.fixture
def edited(original, tmp_path):
    """Writes the file again with other keys and `(data, type)` tensors. None removes one."""

    def write(keys=None, tensors=None):
        reader = gguf.GGUFReader(original)
        writer = gguf.GGUFWriter(tmp_path / "edited.gguf", "llama")
        old_keys = {key: field.contents() for key, field in reader.fields.items() if "GGUF." not in key}
        writer.kv_data[0].clear()
        for key, value in (old_keys | (keys or {})).items():
            if key == "general.alignment":
                writer.add_custom_alignment(value)
            elif value is not None:
                kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)  # for llama.cpp
                writer.add_key_value(key, value, kind)
        old_tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
        for name, tensor in (old_tensors | (tensors or {})).items():
            if tensor is not None:
                writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        gguf_files.finish(writer)
        return tmp_path / "edited.gguf"

    return write


def assert_refused(path, cause):
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{cause}"):
        wz.llm.load(path)


def test_the_reader_agrees_with_the_gguf_package(tmp_path):
    values = {kind.name: 7 for kind in GGUFValueType if "INT" in kind.name}
    values |= {"INT8": -7, "UINT64": 2**63, "FLOAT32": 0.5, "FLOAT64": 0.1, "BOOL": True, "STRING": "né"}
    writer = gguf.GGUFWriter(tmp_path / "all.gguf", "any")
    for name, value in values.items():
        writer.add_key_value(name, value, GGUFValueType[name])
        writer.add_key_value(f"{name}s", [value] * 3, GGUFValueType.ARRAY, GGUFValueType[name])
    writer.add_array("nested", [[1, 2], [3]])
    random, data = np.random.default_rng(0), {}
    for name in ("F32", "F16", *(kind.name for kind in gguf.quants._type_traits)):
        data[name] = random.integers(256, size=gguf.quant_shape_to_byte_shape((3, 512), Type[name]), dtype="u1")
        writer.add_tensor(name, data[name], raw_dtype=Type[name])
    gguf_files.finish(writer)
    metadata, tensors = gguf_file.read(tmp_path / "all.gguf")
    lists = {f"{name}s": [value] * 3 for name, value in values.items()}
    assert metadata.values == {"general.architecture": "any", "nested": [[1, 2], [3]], **values, **lists}
    read = {name: (t.type, t.shape, t.read().tobytes()) for name, t in tensors.items()}
    assert read == {name: (name, (3, 512), stored.tobytes()) for name, stored in data.items()}


@pytest.mark.parametrize("tied", [False, True])
def test_a_file_gives_the_logits_and_text_of_its_checkpoint(tied, tmp_path):
    llama = random_llama(tie_word_embeddings=tied, head_dim=24, rope_parameters={"rope_theta": 50.0})
    model = wz.llm.load(convert(llama, tmp_path), kv_dtype="float32")
    assert_close(model.logits(IDS), oracle_logits(llama, IDS))
    assert (model.vocab_size, model.max_context, model.eos_ids) == (400, 1280, {2})
    chat = [{"role": "user", "content": "Café 42"}]
    assert model.encode(chat) == wz.llm.load(tmp_path).encode(chat)


def test_optional_keys_and_another_alignment(llama, edited):
    optional = ["vocab_size", "attention.key_length", "attention.value_length", "rope.freq_base"]
    keys = {f"llama.{key}": None for key in optional} | {"general.alignment": 4096, "llama.expert_count": 0}
    assert_close(wz.llm.load(edited(keys), kv_dtype="float32").logits(IDS), oracle_logits(llama, IDS))


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling(kind, edited):
    llama = random_llama(rope_parameters={"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 320})
    keys = {"type": kind, "factor": 4.0, "original_context_length": 320}
    path = edited({f"llama.rope.scaling.{key}": value for key, value in keys.items()})
    assert_close(wz.llm.load(path, kv_dtype="float32").logits(IDS), oracle_logits(llama, IDS))


YARN = {"type": "yarn", "factor": 4.0, "original_context_length": 320}
NEUTRAL = {"yarn_beta_fast": 32.0, "yarn_beta_slow": 1.0, "yarn_ext_factor": -1.0, "yarn_attn_factor": 1.0}
NEUTRAL |= {"yarn_log_multiplier": 0.0, "attn_factor": 1.0, "finetuned": True}


def with_scaling(edited, keys):
    own = {f"llama.rope.{key}" if key == "scale_linear" else f"llama.rope.scaling.{key}": keys[key] for key in keys}
    return edited(own)


@pytest.mark.parametrize(
    ("keys", "theirs"),
    [
        (YARN | NEUTRAL, {}),
        (YARN | {"yarn_ext_factor": 1.0, "yarn_attn_factor": 0.878, "yarn_beta_fast": 32}, {}),
        (YARN | {"factor": None, "scale_linear": 4.0}, {}),
        (YARN | {"original_context_length": 0}, {"original_max_position_embeddings": 1280}),
        (YARN | {"original_context_length": None}, {"original_max_position_embeddings": 1280}),
        (YARN | {"yarn_beta_fast": 4.0, "yarn_beta_slow": 2.0}, {"beta_fast": 4.0, "beta_slow": 2.0}),
        (YARN | {"yarn_truncate": False}, {"truncate": False}),
        (YARN | {"yarn_log_multiplier": 0.5}, {"mscale": 1.0, "mscale_all_dim": 0.5}),
        (YARN | {"attn_factor": 1.25}, {"attention_factor": 1.25 * (1 + 0.1 * math.log(4))}),
        (YARN | NEUTRAL | {"factor": 0.0}, {"factor": 1.0}),
        (YARN | NEUTRAL | {"type": "none"}, {"factor": 1.0}),
        (NEUTRAL | {"attn_factor": 1.25}, {"factor": 1.0, "attention_factor": 1.25}),
    ],
)
def test_each_form_of_yarns_keys(keys, theirs, edited):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 320}
    expected = oracle_logits(random_llama(rope_parameters=yarn | theirs), IDS)
    assert_close(wz.llm.load(with_scaling(edited, keys), kv_dtype="float32").logits(IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_the_attention_factor_is_llama_cpps(kind, edited):
    llama_cpp = pytest.importorskip("llama_cpp")
    path = with_scaling(edited, YARN | {"type": kind, "attn_factor": 1.25, "yarn_attn_factor": 2.0})
    unset = dict.fromkeys(["yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"], -1.0)
    peer = llama_cpp.Llama(str(path), logits_all=True, n_threads=1, n_threads_batch=1, verbose=False, **unset)
    peer.eval(IDS)
    assert_close(wz.llm.load(path).logits(IDS), peer.scores[: len(IDS)], share=0.01)  # both cache in float16


def test_a_files_yarn_reaches_past_its_stated_context(edited):
    llama = random_llama(max_position_embeddings=16, rope_parameters={"rope_type": "yarn", "factor": 4.0})
    path = edited({"llama.context_length": 16, "llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0})
    assert_close(wz.llm.load(path, kv_dtype="float32", max_context=64).logits(IDS[:64]), oracle_logits(llama, IDS[:64]))


def test_a_file_may_have_a_template_for_tools(edited):
    model = wz.llm.load(edited({"tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}))
    assert model.decode(model.encode([{"role": "user", "content": "Hi"}], tools=[{"name": "add"}])) == "add"


def test_llama3_scaling_comes_as_a_tensor(llama, edited):
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaled = random_llama(rope_parameters={"rope_type": "llama3", "original_max_position_embeddings": 64, **scaling})
    divisors = (llama.model.rotary_emb.inv_freq / scaled.model.rotary_emb.inv_freq).numpy()
    path = edited(tensors={"rope_freqs.weight": (divisors, Type.F32)})
    assert_close(wz.llm.load(path, kv_dtype="float32").logits(IDS), oracle_logits(scaled, IDS))


@pytest.mark.parametrize("divisor", [0, np.nan])
def test_rope_divisors_have_to_be_positive(divisor, edited):
    path = edited(tensors={"rope_freqs.weight": (np.full(8, divisor, "f"), Type.F32)})
    assert_refused(path, "rope_freqs.weight needs values above 0")


def test_only_matrices_of_one_format_are_joined(original, edited, exact_products):
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader(original).tensors}
    types = {
        "0.attn_q": "Q5_0",
        "0.attn_k": "Q5_0",
        "0.attn_v": "Q8_0",
        "1.attn_k": "BF16",
        "1.ffn_up": "Q4_1",
    }
    types = {f"blk.{name}.weight": Type[kind] for name, kind in types.items()}
    mixed = {name: (gguf.quantize(stored[name], kind), kind) for name, kind in types.items()}
    plain = {name: (gguf.dequantize(*tensor), Type.F32) for name, tensor in mixed.items()}
    expected = wz.llm.load(edited(tensors=plain), kv_dtype="float32").logits(IDS)
    model = wz.llm.load(edited(tensors=mixed), kv_dtype="float32")
    assert_close(model.logits(IDS), expected)
    first, second = model._decoder.weights.layers
    assert [(weight.format, weight.shape[0]) for weight in first["qkv"].matrices] == [("q5_0", 96), ("q8_0", 32)]
    assert [weight.format for weight in second["qkv"].matrices] == ["float32", "bfloat16", "float32"]
    assert [len(first["gate_up"].matrices), len(second["gate_up"].matrices)] == [1, 2]
    requantized = wz.llm.load(edited(tensors=mixed), quantize="q4_0")._decoder.weights.layers[0]
    assert {weight.format for weight in requantized["qkv"].matrices} == {"q4_0"}


@pytest.mark.slow
def test_gguf_file_is_cached_until_its_folder_changes(tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    monkeypatch.setattr(gguf_files.cache, "folder", lambda: tmp_path / "cache")
    folder = save(random_llama().to(torch.bfloat16), tmp_path / "model")
    path = gguf_files.gguf_file(folder, "Q8_0")
    assert {tensor.tensor_type for tensor in gguf.GGUFReader(path).tensors} == {Type.Q8_0, Type.F32}
    written = path.stat().st_mtime_ns
    assert gguf_files.gguf_file(folder, "Q8_0").stat().st_mtime_ns == written
    assert gguf_files.gguf_file(save(random_llama(), folder), "Q8_0") != path


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (
            {"general.architecture": "gpt2"},
            r"general.architecture = 'gpt2' is not supported \(only .*'llama'",
        ),
        ({"llama.expert_count": 8}, "has no llama.expert_used_count"),
        ({"llama.expert_count": 8, "llama.expert_used_count": 2}, "has no tensor blk.0.ffn_gate_inp.weight"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count = 8 is not supported"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope' is not supported"),
        ({"llama.logit_scale": 2.0}, "llama.logit_scale = 2.0 is not supported"),
        ({"split.count": 3}, "is one of 3 parts"),
        ({"llama.block_count": None}, "has no llama.block_count"),
        ({"llama.block_count": 2**30}, "block_count needs to be at most 10000"),
        ({"llama.block_count": 9000}, "has no tensor blk.2.attn_norm.weight"),
        (
            {"llama.feed_forward_length": 64},
            r"blk.0.ffn_gate.weight needs shape \(64, 64\) .* got \(96, 64\)",
        ),
        ({"tokenizer.ggml.model": "bert"}, "tokenizer.ggml.model = 'bert' is not supported"),
        ({"tokenizer.ggml.pre": "unheard-of"}, "tokenizer.ggml.pre = 'unheard-of' is not supported"),
        ({"tokenizer.ggml.pre": None}, "has no tokenizer.ggml.pre"),
        ({"tokenizer.ggml.merges": ["q q"]}, "merges needs pairs that join tokens into a token"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type needs 400 entries"),
        ({"tokenizer.ggml.tokens": [1]}, "tokens needs entries of type str"),
        ({"tokenizer.ggml.bos_token_id": 400}, "bos_token_id needs to be from 0 to 399, got 400"),
    ],
    ids=str,
)
def test_metadata_that_cannot_run_is_refused(keys, cause, edited):
    assert_refused(edited(keys), cause)


@pytest.mark.parametrize("kind", [Type.Q8_K, Type.Q8_1, Type.Q1_0])
def test_an_unsupported_tensor_type_is_named(kind, edited):
    data = np.zeros(gguf.quant_shape_to_byte_shape((1, 256), kind), np.uint8)
    path = edited(tensors={"blk.0.ffn_up.weight": (data, kind)})
    assert_refused(path, f"tensor blk.0.ffn_up.weight has type {kind.name}, which is not supported")


def test_all_unsupported_tensor_types_are_named_at_once(edited):
    kinds = {"up": Type.Q8_K, "gate": Type.Q1_0, "down": Type.Q8_1}
    blank = {kind: np.zeros(gguf.quant_shape_to_byte_shape((1, 256), kind), np.uint8) for kind in kinds.values()}
    with pytest.raises(ValueError, match="not supported") as refusal:
        wz.llm.load(edited(tensors={f"blk.0.ffn_{role}.weight": (blank[kind], kind) for role, kind in kinds.items()}))
    assert all(kind.name in str(refusal.value) for kind in kinds.values())


def test_a_file_without_a_tokenizer_takes_ids(llama, edited):
    model = wz.llm.load(edited({"tokenizer.ggml.model": "no_vocab"}), kv_dtype="float32")
    assert_close(model.logits(IDS), oracle_logits(llama, IDS))
    with pytest.raises(FileNotFoundError, match=r"edited\.gguf: has no tokenizer"):
        model.generate("Hi")


def test_a_file_cut_anywhere_is_refused(original, tmp_path):
    data, path = original.read_bytes(), tmp_path / "cut.gguf"
    for size in [*range(0, 100, 3), *range(100, 12000, 211), len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:size])
        assert_refused(path, "is cut short" if size >= 4 else "is not a GGUF file")


@pytest.mark.parametrize(
    ("after", "skip", "patch", "cause"),
    [
        (b"GGUF", 0, struct.pack(">I", 3), "needs to be little-endian"),
        (b"GGUF", 4, struct.pack("<Q", 2**60), "cut short or damaged"),
        (b"GGUF", 12, struct.pack("<Q", 2**60), "cut short or damaged"),
        (b"general.architecture", 0, struct.pack("<I", 99), "has type 99"),
        (b"general.architecture", 4, struct.pack("<Q", 2**60), "cut short or damaged"),
        (b"ggml.tokens", 8, struct.pack("<Q", 2**60), "cut short or damaged"),
        (b"ggml.token_type", 8, struct.pack("<Q", 2**60), "cut short or damaged"),
        (b"token_embd.weight", 0, struct.pack("<I", 2**30), "has 1073741824 axes"),
        (b"token_embd.weight", 12, struct.pack("<Q", 2**60), "tensor token_embd.weight ends at byte"),
        (b"token_embd.weight", 20, struct.pack("<I", 14), "needs rows of whole Q6_K blocks of 256"),
        (b"token_embd.weight", 20, struct.pack("<I", 99), "has type number 99"),
        (b"token_embd.weight", 24, struct.pack("<Q", 2**60), "tensor token_embd.weight ends at byte"),
    ],
)
def test_no_count_or_offset_is_trusted(after, skip, patch, cause, original, tmp_path):
    data = bytearray(original.read_bytes())
    start = data.index(after) + len(after) + skip
    data[start : start + len(patch)] = patch
    (tmp_path / "damaged.gguf").write_bytes(data)
    assert_refused(tmp_path / "damaged.gguf", cause)
