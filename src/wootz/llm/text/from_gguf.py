"""The tokenizer that GGUF metadata describes: byte-level BPE or SentencePiece."""

from enum import IntEnum
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from wootz.llm.formats.settings import Settings
from wootz.llm.text.tokenizer import Origin, Tokenizer


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Splitting(NamedTuple):
    """How text is cut into the words that BPE works on. A file stores only a name for it."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before has left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says

    def pre_tokenizer(self) -> Any:
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([*cuts, to_bytes])


_SUFFIX, _LEAD, _SIGNS = r"'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LINES, _SPACES = r"\s*[\r\n]+", r"\s+(?!\S)|\s+"
_GPT2 = "|".join([_SUFFIX, r" ?\p{L}+", r" ?\p{N}+", _SIGNS, _SPACES])
_WORDS = rf"(?i:{_SUFFIX})|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_LLAMA3 = "|".join([_WORDS, r"\p{N}{1,3}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_QWEN2 = "|".join([_WORDS, r"\p{N}", _SIGNS + r"[\r\n]*", _LINES, _SPACES])
_TEKKEN = "|".join([_CASED_WORDS, r"\p{N}", _SIGNS + r"[\r\n/]*", _LINES, _SPACES])

SPLITTINGS = {
    **dict.fromkeys(["gpt-2", "olmo"], Splitting((_GPT2,))),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], Splitting((r"\p{N}", _GPT2))),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], Splitting((_LLAMA3,), True, True)),
    **dict.fromkeys(["dbrx", "smaug-bpe"], Splitting((_LLAMA3,))),
    "qwen2": Splitting((_QWEN2,)),
    "tekken": Splitting((_TEKKEN,), True, True),
}
# A file names one end of text, but a chat model ends its turn with any of these.
_ENDS_OF_TURN = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece writes it
_LONGEST_PIECE = 1024  # twice what SentencePiece can train. Finding its merges takes the square of its length.


def read(metadata: Settings, origin: Origin) -> Tokenizer | None:
    metadata.allow("tokenizer.ggml.model", "gpt2", "llama", "none", "no_vocab")
    kind = metadata.get("tokenizer.ggml.model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    tokens = _list(metadata, "tokens", str)
    types = _list(metadata, "token_type", int, [int(TokenType.NORMAL)] * len(tokens))
    codec, adds_bos = _byte_level(metadata, tokens) if kind == "gpt2" else _pieces(metadata, tokens, types)
    codec.add_tokens(
        [
            AddedToken(token, special=code != TokenType.USER_DEFINED, normalized=False)
            for token, code in zip(tokens, types, strict=True)
            if code in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    # Without its id, SentencePiece has the start of text at 1 and the end at 2.
    ids = {"bos": 1, "eos": 2} if kind == "llama" else {}
    for role in ("bos", "eos"):
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata.values:
            ids[role] = metadata.get(key, int)
        if not 0 <= ids.get(role, 0) < len(tokens):
            raise ValueError(f"{key} needs to be from 0 to {len(tokens) - 1}, got {ids[role]}")
    before = ["bos"] * metadata.get("tokenizer.ggml.add_bos_token", bool, adds_bos)
    after = ["eos"] * metadata.get("tokenizer.ggml.add_eos_token", bool, False)
    if missing := {*before, *after} - ids.keys():
        raise ValueError(f"has no tokenizer.ggml.{min(missing)}_token_id")
    codec.post_processor = processors.TemplateProcessing(
        single=" ".join([*before, "$A", *after]), special_tokens=list(ids.items())
    )
    special = {f"{role}_token": tokens[token] for role, token in ids.items()}
    return Tokenizer(codec, metadata.get("tokenizer.chat_template", str, ""), special, origin)


def eos_ids(metadata: Settings) -> frozenset[int]:
    named = [metadata.ids(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")]
    tokens = _list(metadata, "tokens", str) if "tokenizer.ggml.tokens" in metadata.values else []
    return frozenset(index for index, token in enumerate(tokens) if token in _ENDS_OF_TURN).union(*named)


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


def _byte_level(metadata: Settings, tokens: list[str]) -> tuple[tokenizers.Tokenizer, bool]:
    metadata.allow("tokenizer.ggml.pre", *SPLITTINGS)
    metadata.allow("tokenizer.ggml.add_space_prefix", False)
    splitting = SPLITTINGS[metadata.get("tokenizer.ggml.pre", str)]
    merges = [tuple(merge.split(" ")) for merge in _list(metadata, "merges", str)]
    codec = _bpe(tokens, merges, ignore_merges=splitting.whole_words)
    codec.pre_tokenizer, codec.decoder = splitting.pre_tokenizer(), decoders.ByteLevel()
    return codec, splitting.adds_bos


def _pieces(metadata: Settings, tokens: list[str], types: list[int]) -> tuple[tokenizers.Tokenizer, bool]:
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
    to_pieces: list[Any] = [normalizers.Replace(" ", _SPACE)]
    to_text: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", bool, True):
        to_pieces.append(normalizers.Prepend(_SPACE))
        to_text.append(decoders.Strip(" ", left=1))
    codec.normalizer, codec.decoder = normalizers.Sequence(to_pieces), decoders.Sequence(to_text)
    return codec, True
