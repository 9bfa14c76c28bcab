"""Tokenizers built from GGUF metadata, against llama.cpp on the same file."""

import functools
import json

import gguf
import pytest
import tokenizers
from gguf import TokenType
from llm.samples import AWKWARD, TEXTS
from tokenizers import models, normalizers, pre_tokenizers, trainers

from wootz.bench.gguf_files import finish
from wootz.llm.formats import gguf_file
from wootz.llm.text import from_gguf
from wootz.llm.text.tokenizer import Origin
from wootz.llm.text.transcript import Transcript

pytestmark = pytest.mark.slow
SAMPLES = [*AWKWARD, *TEXTS.values(), "<s>one</s> two<tool>three ferryboat", ""]
SPECIAL = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}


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


def both(path, kind, tokens, keys):
    """Our tokenizer and llama.cpp's, for a file with these typed tokens and `tokenizer.ggml` keys."""
    llama_cpp = pytest.importorskip("llama_cpp")
    tokens = SPECIAL | tokens | {"<tool>": TokenType.USER_DEFINED, "<|im_end|>": TokenType.CONTROL}
    writer = gguf.GGUFWriter(path, "llama")
    common = {"model": kind, "tokens": list(tokens), "token_type": list(map(int, tokens.values()))}
    for key, value in (common | keys(len(tokens))).items():
        writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    finish(writer)
    metadata, _ = gguf_file.read(path)
    assert from_gguf.eos_ids(metadata) == {2, len(tokens) - 1}
    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    peer = llama_cpp._internals.LlamaModel(path_model=str(path), params=parameters, verbose=False)
    origin = Origin(str(path), str(path), len(tokens))
    return from_gguf.read(metadata, origin), lambda text: peer.tokenize(text.encode(), True, True)


@pytest.mark.parametrize("name", from_gguf.SPLITTINGS)
def test_byte_level_bpe(name, tmp_path):
    tokens, merges = byte_vocabulary()
    keys = {"pre": name, "merges": [" ".join(pair) for pair in merges]}
    ours, theirs = both(tmp_path / "v.gguf", "gpt2", dict.fromkeys(tokens, TokenType.NORMAL), lambda _: keys)
    for text in SAMPLES:
        assert ours.encode(text) == theirs(text)
        assert ours.decode(ours.encode(text)) in (text, f"<s>{text}")


def sentencepiece(path, **keys):
    codec = tokenizers.Tokenizer(models.BPE())
    codec.normalizer = normalizers.Replace("\n", " ")
    codec.pre_tokenizer = pre_tokenizers.Metaspace()
    pieces, _ = trained(codec, TEXTS.values())
    tokens = {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)} | dict.fromkeys(pieces, TokenType.NORMAL)
    # Scores that differ from the order of ids, each of them once.
    return both(path, "llama", tokens, lambda n: {"scores": [-float(i * 7919 % n) for i in range(n)], **keys})


@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}])
def test_sentencepiece(keys, tmp_path):
    ours, theirs = sentencepiece(tmp_path / "v.gguf", **keys)
    for text in SAMPLES:
        assert ours.encode(text) == theirs(text)
    for text in AWKWARD:
        assert ours.decode([token for token in ours.encode(text) if token > 2]) == text


@pytest.mark.parametrize("prompt", ["The ferry", "The ferry 🚀"])
def test_streamed_sentencepiece_keeps_its_first_space_and_whole_characters(prompt, tmp_path):
    ours, _ = sentencepiece(tmp_path / "v.gguf")
    ids, new = ours.encode(prompt), " had gone to 東京🚀\n at last"
    transcript = Transcript(ours, ids, [])
    assert "".join(transcript.add(token) for token in ours.encode(prompt + new)[len(ids) :]) == new
