"""With each way of spelling, the tokens that a grammar allows decode to text that follows it."""

import json

import numpy as np
import pytest
import tokenizers
from llm.test_gguf_tokenizers import EVERY_TYPE, byte_level, gemma4, sentencepiece
from tokenizers import normalizers, pre_tokenizers

from wootz.llm.text.grammar import Grammars
from wootz.llm.text.tokenizer import Origin, Tokenizer
from wootz.llm.text.transcript import Transcript

SCHEMA = {
    "type": "object",
    "properties": {"the steel": {"const": "the iron €"}, "any": {"type": "string", "minLength": 6, "maxLength": 6}},
    "required": ["the steel", "any"],
    "additionalProperties": False,
}


def as_folder(path, has_metaspace):
    """SentencePiece as a `tokenizer.json` has it, in the older form or the newer."""
    codec = tokenizers.Tokenizer.from_str((file := sentencepiece(path)).as_json())
    if has_metaspace:
        codec.normalizer, codec.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        codec.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return Tokenizer(codec, "", {}, Origin("", "", codec.get_vocab_size()), file.eos_ids)


SPELLINGS = {
    "bytes": lambda path: byte_level(path, "qwen2", EVERY_TYPE),
    "characters": gemma4,
    "sentencepiece": lambda path: sentencepiece(path, extra=EVERY_TYPE),
    "prepend": lambda path: as_folder(path, False),
    "metaspace": lambda path: as_folder(path, True),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_walk_along_the_allowed_tokens_follows_the_schema(spelling, tmp_path):
    tokenizer, rng = SPELLINGS[spelling](tmp_path / "v.gguf"), np.random.default_rng(0)
    size = tokenizer.codec.get_vocab_size() + 3  # with rows that only pad the model's table
    grammars = Grammars(tokenizer, size, tokenizer.eos_ids)
    for _ in range(40):
        grammar, transcript, drawn = grammars.of_schema(SCHEMA), Transcript(tokenizer, [1], []), []
        while not tokenizer.eos_ids & set(drawn):
            allowed = np.flatnonzero(grammar.allowed(drawn))
            drawn.append(int(rng.choice(allowed[-12:] if rng.random() < 0.5 else allowed)))  # the odd ones come last
        value = json.loads("".join(map(transcript.add, drawn[:-1])) + transcript.finish())
        assert (value["the steel"], len(value["any"])) == ("the iron €", 6)
        assert all(tokenizer.decode([1, token]) != "<s>" for token in drawn)
