"""The tokenizer that GGUF metadata describes: byte-level BPE, SentencePiece, or Gemma 4's BPE."""

from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from wootz.llm.formats.settings import Settings
from wootz.llm.text.splittings import SPLITTINGS, Splitting
from wootz.llm.text.tokenizer import Origin, Tokenizer


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# A file names one end of text, but a chat model ends its turn with any of these.
_ENDS_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",  # Gemma 4 has called a tool, and waits for its answer
}
# These pre-tokenizers stand for BPE over characters, not bytes.
_GEMMA4_NAMES = ("gemma4", "granite-embed-multi-311m")
_CHARACTER_LEVEL_NAMES = (*_GEMMA4_NAMES, "sarvam-moe", "domyn-small")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LONGEST_PIECE = 1024  # twice what SentencePiece can train. Finding its merges takes the square of its length.


def read(metadata: Settings, origin: Origin) -> Tokenizer | None:
    metadata.allow("tokenizer.ggml.model", "gpt2", "llama", "gemma4", "none", "no_vocab")
    kind = metadata.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    tokens = _list(metadata, "tokens", str)
    types = _list(metadata, "token_type", int, [int(TokenType.NORMAL)] * len(tokens))
    if kind == "llama":
        codec, adds_bos = _sentencepiece(metadata, tokens, types), _adds(metadata, "bos", True)
    elif (name := "gemma4" if kind == "gemma4" else metadata.get("tokenizer.ggml.pre", str)) in SPLITTINGS:
        codec = _byte_level(metadata, tokens, SPLITTINGS[name])
        adds_bos = _adds(metadata, "bos", SPLITTINGS[name].adds_bos)
    elif name in _CHARACTER_LEVEL_NAMES:
        # Gemma 4 needs its start of text, and llama.cpp adds it even where a file says otherwise.
        codec, adds_bos = _character_level(metadata, tokens), name in _GEMMA4_NAMES or _adds(metadata, "bos", False)
    else:
        raise ValueError(f"tokenizer.ggml.pre = {name!r:.60} is not supported")
    codec.add_tokens(_added_tokens(metadata, tokens, types))
    # Without its id, SentencePiece has the start of text at 1 and the end at 2.
    ids = {"bos": 1, "eos": 2} if kind == "llama" else {}
    for role in ("bos", "eos"):
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata.values:
            ids[role] = metadata.get(key, int)
        if not 0 <= ids.get(role, 0) < len(tokens):
            raise ValueError(f"{key} needs to be from 0 to {len(tokens) - 1}, got {ids[role]}")
    before = ["bos"] if adds_bos else []
    after = ["eos"] if _adds(metadata, "eos", False) else []
    if missing := {*before, *after} - ids.keys():
        raise ValueError(f"has no tokenizer.ggml.{min(missing)}_token_id")
    codec.post_processor = processors.TemplateProcessing(
        single=" ".join([*before, "$A", *after]), special_tokens=list(ids.items())
    )
    special = {f"{role}_token": tokens[token] for role, token in ids.items()}
    return Tokenizer(codec, metadata.get("tokenizer.chat_template", str, ""), special, origin, eos_ids(metadata))


def eos_ids(metadata: Settings) -> frozenset[int]:
    named = [metadata.ids(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = _list(metadata, "tokens", str) if "tokenizer.ggml.tokens" in metadata.values else []
    return frozenset(index for index, token in enumerate(tokens) if token in _ENDS_OF_TURN).union(*named)


def _adds(metadata: Settings, role: str, default: bool) -> bool:
    return metadata.get(f"tokenizer.ggml.add_{role}_token", bool, default)


def _added_tokens(metadata: Settings, tokens: list[str], types: list[int]) -> list[AddedToken]:
    """Lists the tokens that are found in a text before it is cut into words."""
    # Phi-3's tokens swallow the white space after them. A file does not say so: llama.cpp goes by the model's name.
    name = str(metadata.values.get("general.name")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=code != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, code in zip(tokens, types, strict=True)
        if code in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED) or token in _ENDS_OF_TURN
    ]


def _list(metadata: Settings, name: str, kind: type, default: list[Any] | None = None) -> list[Any]:
    """A list of `kind`. With a default, it has one entry for each token."""
    values = metadata.get(key := f"tokenizer.ggml.{name}", list, default)
    if values and type(values[0]) is not kind:  # a GGUF list has one type
        raise ValueError(f"{key} needs entries of type {kind.__name__}, got {values[0]!r:.60}")
    if default is not None and len(values) != len(default):
        raise ValueError(f"{key} needs {len(default)} entries, one for each token, got {len(values)}")
    return values


def _bpe(tokens: list[str], merges: list[Any], **options: Any) -> tokenizers.Tokenizer:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    for pair in merges:
        if len(pair) != 2 or not vocabulary.keys() >= {*pair, pair[0] + pair[1]}:
            raise ValueError(f"tokenizer.ggml.merges needs pairs that join tokens into a token, got {pair}")
    return tokenizers.Tokenizer(models.BPE(vocabulary, merges, **options))


def _merges(metadata: Settings) -> list[tuple[str, ...]]:
    return [tuple(merge.split(" ")) for merge in _list(metadata, "merges", str)]


def _byte_level(metadata: Settings, tokens: list[str], splitting: Splitting) -> tokenizers.Tokenizer:
    metadata.allow("tokenizer.ggml.add_space_prefix", False)
    codec = _bpe(tokens, _merges(metadata), ignore_merges=splitting.whole_words)
    codec.pre_tokenizer, codec.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return codec


def _character_level(metadata: Settings, tokens: list[str]) -> tokenizers.Tokenizer:
    """Gemma 4 spells text as SentencePiece does, but lists its merges. A whole line is one word."""
    metadata.allow("tokenizer.ggml.add_space_prefix", False)
    metadata.allow("tokenizer.ggml.metaspace.prepend_scheme", "never")
    codec = _bpe(tokens, _merges(metadata), byte_fallback=True)
    codec.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    _spell_as_pieces(codec, space_prefix=False)
    return codec


def _sentencepiece(metadata: Settings, tokens: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores best: BPE, with merges in the order of scores."""
    metadata.allow("tokenizer.ggml.remove_extra_whitespaces", False)
    scores = _list(metadata, "scores", float, [0.0] * len(tokens))
    score_of = {t: score for t, score, code in zip(tokens, scores, types, strict=True) if code == TokenType.NORMAL}
    if (longest := max(map(len, score_of), default=0)) > _LONGEST_PIECE:
        raise ValueError(f"tokenizer.ggml.tokens needs at most {_LONGEST_PIECE} characters in a token, got {longest}")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(score_of, key=lambda piece: -score_of[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in score_of and piece[cut:] in score_of
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    codec = _bpe(tokens, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    _spell_as_pieces(codec, metadata.get("tokenizer.ggml.add_space_prefix", bool, True))
    return codec


def _spell_as_pieces(codec: tokenizers.Tokenizer, space_prefix: bool) -> None:
    """A space gets a sign of its own, and a character without a token is spelled in bytes."""
    to_pieces: list[Any] = [normalizers.Replace(" ", _SPACE)]
    to_text: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_prefix:
        to_pieces.append(normalizers.Prepend(_SPACE))
        to_text.append(decoders.Strip(" ", left=1))
    codec.normalizer, codec.decoder = normalizers.Sequence(to_pieces), decoders.Sequence(to_text)
