"""Tokenizers built from GGUF metadata, against llama.cpp on the same file."""

import ctypes
import functools
import json

import gguf
import pytest
import tokenizers
from gguf import TokenType
from hypothesis import given, settings, strategies
from llm.samples import AWKWARD, TEXTS, generated_texts
from tokenizers import Regex, models, normalizers, pre_tokenizers, trainers

from wootz.bench.gguf_files import finish
from wootz.llm.formats import gguf_file
from wootz.llm.text import from_gguf
from wootz.llm.text.splittings import SPLITTINGS
from wootz.llm.text.tokenizer import Origin
from wootz.llm.text.transcript import Transcript

SAMPLES = [*AWKWARD, *TEXTS.values(), "<s>one</s> two<tool>three ferryboat", ""]
SPECIAL = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
BYTES = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
EVERY_TYPE = {
    **dict.fromkeys(["Größe", "ße, bitte", " Ġ▁", "\t\t"], TokenType.USER_DEFINED),  # the first two can overlap
    **{"<|né▁|>": TokenType.CONTROL, "<¿>": TokenType.UNKNOWN, "[PAD7]": TokenType.UNUSED, "<0xC3>": TokenType.BYTE},
    **{"undefined": 0, "<|fim_prefix|>": TokenType.NORMAL},
}


def trained(codec, texts, **options):
    codec.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options))
    bpe = json.loads(codec.to_str())["model"]
    return sorted(bpe["vocab"], key=bpe["vocab"].get), bpe["merges"]


@functools.cache
def byte_vocabulary():
    """Trained on uncut text: its merges cross every boundary, so a wrong cut gives other tokens."""
    codec = tokenizers.Tokenizer(models.BPE())
    codec.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = trained(
        codec, AWKWARD * 3 + list(TEXTS.values()), initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    return [*tokens, "Ġferryboat"], merges  # which no merge reaches


def write(path, kind, tokens, keys, name="test", eos="</s>"):
    """Gives our tokenizer for a file with these typed tokens and `tokenizer.ggml` keys."""
    tokens = SPECIAL | tokens | {"<tool>": TokenType.USER_DEFINED, "<|im_end|>": TokenType.CONTROL}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    common = {"model": kind, "tokens": list(tokens), "token_type": list(map(int, tokens.values()))}
    common["clean_spaces"] = False  # llama.cpp's detokenizer may drop the space in " ,". Its generation never does.
    for key, value in (common | keys(len(tokens))).items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(list(tokens).index(eos))
    finish(writer)
    metadata, _ = gguf_file.read(path)
    return from_gguf.read(metadata, Origin(str(path), str(path), len(tokens)))


def assert_as_llama_cpp(ours, path, texts, generated=None):
    """Both give the same ids and stop at the same tokens. With a strategy for texts, any ids give the same text."""
    llama_cpp = pytest.importorskip("llama_cpp")
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    for text in texts:
        assert ours.encode(text) == peer.tokenize(text.encode(), True, True), text
    tokens = range(peer.n_vocab())
    assert ours.eos_ids == {token for token in tokens if llama_cpp.llama_vocab_is_eog(peer.vocab, token)}
    if generated is None:
        return

    def decode(ids):
        text, array = ctypes.create_string_buffer(2**16), (ctypes.c_int32 * len(ids))(*ids)
        size = llama_cpp.llama_detokenize(peer.vocab, array, len(ids), text, len(text), False, True)
        return text[:size].decode(errors="replace")

    @settings(max_examples=100)
    @given(generated, strategies.lists(strategies.sampled_from(tokens[:260]) | strategies.sampled_from(tokens[-20:])))
    def compare(text, ids):
        assert ours.encode(text) == peer.tokenize(text.encode(), True, True)
        assert ours.decode(ids) == decode(ids)
        transcript = Transcript(ours, [1], [])
        assert "<s>" + "".join(map(transcript.add, ids)) + transcript.finish() == decode([1, *ids])

    compare()
    assert [ours.decode([token]) for token in tokens] == [decode([token]) for token in tokens]


def byte_level(path, name, extra=()):
    tokens, merges = byte_vocabulary()
    keys = {"pre": name, "merges": [" ".join(pair) for pair in merges]}
    return write(path, "gpt2", dict.fromkeys(tokens, TokenType.NORMAL) | dict(extra), lambda _: keys)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITTINGS)
def test_byte_level_bpe(name, tmp_path):
    ours = byte_level(path := tmp_path / "v.gguf", name)
    assert_as_llama_cpp(ours, path, SAMPLES)
    for text in SAMPLES:
        assert ours.decode(ours.encode(text)) in (text, f"<s>{text}")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("refact", "It|'s| camelCase| |1|2|3|4| e|\u0301;/"),
        ("dbrx", "It|'s| camelCase| |123|4| e|\u0301;/"),
        ("deepseek-r1-qwen", "It|'s| camelCase| |1|2|3|4| e|\u0301;/"),
        ("qwen35", "It|'s| camelCase| |1|2|3|4| e\u0301|;/"),
        ("pixtral", "It|'s| camel|Case| |1|2|3|4| e\u0301|;/"),
        ("deepseek-v3", "It|'s| camelCase| |123|4| e\u0301|;/"),
        ("deepseek-coder", "It|'|s| camelCase| |1|2|3|4| e|\u0301|;/"),
        ("deepseek-llm", "It|'|s| camelCase| |1234| e|\u0301|;/"),
        ("gpt-4o", "It's| camel|Case| |123|4| e\u0301|;/"),
    ],
)
def test_where_a_pre_tokenizer_cuts(name, words, tmp_path):
    text = words.replace("|", "")
    cuts = byte_level(tmp_path / "v.gguf", name).codec.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words


@pytest.mark.slow
@pytest.mark.parametrize("type", [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED])
def test_an_end_of_turn_is_one_token_whatever_its_type(type, tmp_path):
    ends = ["<|end|>", "<|end_of_text|>", "<|endoftext|>", "<end_of_turn>", "<|fim_pad|>", "<reponame>", "[EOT]"]
    ours = byte_level(path := tmp_path / "v.gguf", "gpt-4o", dict.fromkeys(ends, type))
    assert len(ours.eos_ids) == len(ends) + 2
    assert_as_llama_cpp(ours, path, [" and ".join(ends)])


@functools.cache
def character_vocabulary():
    codec = tokenizers.Tokenizer(models.BPE())
    codec.normalizer, codec.pre_tokenizer = (
        normalizers.Replace(" ", "▁"),
        pre_tokenizers.Split(Regex("\n+"), "isolated"),
    )
    return trained(codec, TEXTS.values())


def gemma4(path, kind="gemma4", **keys):
    pieces, merges = character_vocabulary()
    tokens = BYTES | dict.fromkeys([*pieces, "\n" * 5], TokenType.NORMAL)  # no merge reaches the last
    tokens |= dict.fromkeys(["<eos>", "<|turn>", "<turn|>", "<|image|>"], TokenType.CONTROL)
    tokens |= {"<|tool_response>": TokenType.USER_DEFINED, "</s>": TokenType.NORMAL}
    return write(path, kind, tokens, lambda _: {"merges": [" ".join(pair) for pair in merges], **keys}, eos="<eos>")


GEMMA4_SAMPLES = [*SAMPLES, "<|turn>user\n Hi <turn|>\n\n\n\n\n<|tool_response>"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"add_bos_token": False},
        *({"kind": "gpt2", "pre": name} for name in ("granite-embed-multi-311m", "sarvam-moe", "domyn-small")),
    ],
    ids=str,
)
def test_gemma4(keys, tmp_path):
    ours = gemma4(path := tmp_path / "v.gguf", **keys)
    assert_as_llama_cpp(ours, path, GEMMA4_SAMPLES, generated_texts("</s>", "<turn|>"))


def test_gemma4_spells_any_text_and_knows_its_ends_and_images(tmp_path):
    ours = gemma4(tmp_path / "v.gguf")
    for text in GEMMA4_SAMPLES:
        assert ours.decode(ours.encode(text)) == f"<s>{text}"
    assert {ours.decode([end]) for end in ours.eos_ids} == {"<|im_end|>", "<eos>", "<turn|>", "<|tool_response>"}
    with pytest.raises(ValueError, match=r"only text, got <\|image\|>, which stands for an image"):
        ours.encode("What is <|image|>?")


def sentencepiece(path, name="test", extra=(), **keys):
    codec = tokenizers.Tokenizer(models.BPE())
    codec.normalizer = normalizers.Replace("\n", " ")
    codec.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces, _ = trained(codec, TEXTS.values())
    tokens = BYTES | dict.fromkeys(pieces, TokenType.NORMAL) | dict(extra)
    # Scores that differ from the order of ids, each of them once.
    return write(path, "llama", tokens, lambda n: {"scores": [-float(i * 7919 % n) for i in range(n)], **keys}, name)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}])
def test_sentencepiece(keys, tmp_path):
    ours = sentencepiece(path := tmp_path / "v.gguf", extra=EVERY_TYPE | {"▁the": TokenType.UNUSED}, **keys)
    assert_as_llama_cpp(ours, path, SAMPLES, generated_texts(*SPECIAL, *EVERY_TYPE))
    ours = sentencepiece(path, **keys)
    for text in AWKWARD:
        assert ours.decode([token for token in ours.encode(text) if token > 2]) == text


PHI3 = dict.fromkeys(["<|endoftext|>", "<|user|>", "<|end|>"], TokenType.CONTROL)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Phi3", "Phi-3.5-mini-instruct", "Phi 3 Mini", "Llama"])
def test_phi3(name, tmp_path):
    ours = sentencepiece(path := tmp_path / "v.gguf", name, PHI3)
    assert_as_llama_cpp(ours, path, [*SAMPLES, "<s> <|user|>\n Hi <|end|>\n<|endoftext|> \n<unk> a<tool>\t\u3000"])


def test_phi3_swallows_the_space_after_its_tokens(tmp_path):
    phi3, other = (sentencepiece(tmp_path / f"{name}.gguf", name, PHI3) for name in ("Phi3", "Llama"))
    assert phi3.encode("<|user|>\n Hi<|end|>\n<s> Hi") == other.encode("<|user|>Hi<|end|><s> Hi")


@pytest.mark.parametrize("prompt", ["The ferry", "The ferry 🚀"])
def test_streamed_sentencepiece_keeps_its_first_space_and_whole_characters(prompt, tmp_path):
    ours = sentencepiece(tmp_path / "v.gguf")
    ids, new = ours.encode(prompt), " had gone to 東京🚀\n at last"
    transcript = Transcript(ours, ids, [])
    assert "".join(transcript.add(token) for token in ours.encode(prompt + new)[len(ids) :]) == new


@pytest.mark.slow
@pytest.mark.parametrize("name", {splitting: name for name, splitting in SPLITTINGS.items()}.values())
def test_each_pattern_on_generated_text_with_every_type_of_token(name, tmp_path):
    ours = byte_level(path := tmp_path / "v.gguf", name, EVERY_TYPE)
    assert_as_llama_cpp(ours, path, ["Größe, bitte"], generated_texts(*SPECIAL, *EVERY_TYPE))


@pytest.mark.slow
def test_a_message_may_end_within_an_answer(tmp_path):
    marks = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], TokenType.NORMAL)
    ours = byte_level(path := tmp_path / "v.gguf", "gpt-4o", marks)
    assert_as_llama_cpp(ours, path, [" and ".join(marks)])


@pytest.mark.slow
def test_runs_of_spaces_with_equal_scores(tmp_path):
    tokens = BYTES | {"▁" * length: TokenType.NORMAL for length in (2, 4, 8, 5, 3, 1, 6)}
    ours = write(path := tmp_path / "v.gguf", "llama", tokens, lambda n: {"scores": [-1e9] * n})
    assert_as_llama_cpp(ours, path, [" " * length for length in range(40)])


def test_each_type_of_token_and_broken_bytes_decode(tmp_path):
    ours = byte_level(tmp_path / "v.gguf", "qwen2", EVERY_TYPE)
    [size], find = ours.encode("Größe"), ours.codec.token_to_id
    assert ours.decode([size, find("[PAD7]"), find("<|né▁|>"), find("<0xC3>"), find("©")]) == "Größe<|né▁|>é"
    pieces = sentencepiece(tmp_path / "pieces.gguf")
    assert pieces.decode([3 + byte for byte in "é\n東".encode()[:-1]]) == "é\n\N{REPLACEMENT CHARACTER}"


def test_a_byte_without_a_token_keeps_its_neighbours_apart(tmp_path):
    tokens = dict.fromkeys([";", ")", ";)"], TokenType.NORMAL)
    ours = write(tmp_path / "v.gguf", "gpt2", tokens, lambda _: {"pre": "gpt-2", "merges": ["; )"]})
    assert (ours.encode(";)"), ours.encode(";\4)")) == ([5], [3, 4])
