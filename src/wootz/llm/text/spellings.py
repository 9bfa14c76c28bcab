"""The three ways in which a GGUF file spells ordinary text: byte-level BPE, SentencePiece, and Gemma 4's BPE."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from wootz.llm.formats.settings import Settings
from wootz.llm.text.splittings import Splitting
from wootz.llm.text.vocabulary import TokenType, Vocabulary, token_list

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LONGEST_PIECE = 1024  # twice what SentencePiece can train. Finding its merges takes the square of its length.
# Byte-level BPE writes a visible byte as that character of Latin-1, and the others as the characters from 256 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and chr(byte) != " "]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
_BYTE_OF = {chr(code): bytes([byte]) for code, byte in enumerate(_INVISIBLE, 256)}
_BYTE_OF |= {chr(byte): bytes([byte]) for byte in _VISIBLE}


class Spelling(NamedTuple):
    codec: tokenizers.Tokenizer  # from text to ids
    to_bytes: Callable[[str], bytes]  # of a normal token
    decoder: decoders.Decoder  # which says the same to other libraries
    adds_bos: bool  # unless the file says
    space_prefix: bool = False  # a text gets a space before it
    whole_newlines: bool = False  # a run of newlines that is in the vocabulary is one token, whatever the merges say


def byte_level(metadata: Settings, vocabulary: Vocabulary, splitting: Splitting) -> Spelling:
    # A byte without a token still keeps its neighbours from merging. It gets an id past the end, to be dropped.
    absent = [letter for letter in _BYTE_OF if letter not in vocabulary.ids]
    ids = vocabulary.ids | {letter: index for index, letter in enumerate(absent, len(vocabulary.tokens))}
    codec = _listed_bpe(metadata, ids, ignore_merges=splitting.whole_words)
    codec.pre_tokenizer = splitting.pre_tokenizer()
    return Spelling(codec, bytes_of_letters, decoders.ByteLevel(), splitting.adds_bos)


def character_level(metadata: Settings, vocabulary: Vocabulary, is_gemma4: bool) -> Spelling:
    """Gemma 4 spells text as SentencePiece does, but lists its merges. A whole line is one word."""
    codec = _listed_bpe(metadata, vocabulary.ids, byte_fallback=True)
    codec.normalizer = normalizers.Replace(" ", _SPACE)
    codec.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return Spelling(codec, _bytes_of_piece, _piece_decoder(), adds_bos=False, whole_newlines=is_gemma4)


def sentencepiece(metadata: Settings, vocabulary: Vocabulary) -> Spelling:
    """SentencePiece joins the neighbours whose union scores best: BPE, with merges in the order of scores."""
    metadata.allow("tokenizer.ggml.remove_extra_whitespaces", False)
    tokens, ids, types = vocabulary.tokens, vocabulary.ids, vocabulary.types
    scores = token_list(metadata, "scores", float, [0.0] * len(tokens))
    if (longest := max(map(len, tokens), default=0)) > _LONGEST_PIECE:
        raise ValueError(f"tokenizer.ggml.tokens needs at most {_LONGEST_PIECE} characters in a token, got {longest}")
    # Of equal scores, as runs of spaces have, the leftmost pair comes first. That is the one that has grown the most.
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: (-scores[ids[piece]], -len(piece)))
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    codec = tokenizers.Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    space_prefix = metadata.get("tokenizer.ggml.add_space_prefix", bool, True)
    prefix = [normalizers.Prepend(_SPACE)] if space_prefix else []
    codec.normalizer = normalizers.Sequence([normalizers.Replace(" ", _SPACE), *prefix])
    return Spelling(codec, _bytes_of_piece, _piece_decoder(), adds_bos=True, space_prefix=space_prefix)


def _listed_bpe(metadata: Settings, ids: dict[str, int], **options: Any) -> tokenizers.Tokenizer:
    metadata.allow("tokenizer.ggml.add_space_prefix", False)
    metadata.allow("tokenizer.ggml.metaspace.prepend_scheme", "never")
    merges: list[Any] = [tuple(merge.split(" ")) for merge in token_list(metadata, "merges", str)]
    for pair in merges:
        if len(pair) != 2 or not ids.keys() >= {*pair, pair[0] + pair[1]}:
            raise ValueError(f"tokenizer.ggml.merges needs pairs that join tokens into a token, got {pair}")
    return tokenizers.Tokenizer(models.BPE(ids, merges, **options))


def byte_of(token: str) -> bytes:
    """Gives the byte of a token such as `<0xE2>`, and of any other nothing."""
    return bytes.fromhex(byte[1]) if (byte := _BYTE_TOKEN.fullmatch(token)) else b""


def bytes_of_letters(token: str) -> bytes:
    """A token with a letter that stands for no byte was added as plain text."""
    return b"".join(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()


def _piece_decoder() -> decoders.Decoder:
    return decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback()])


def _bytes_of_piece(token: str) -> bytes:
    return token.replace(_SPACE, " ").encode()
