"""The tokenizer that GGUF metadata describes, with llama.cpp's ids and bytes."""

import re
from collections.abc import Iterator

import tokenizers
from tokenizers import AddedToken

from wootz.llm.formats.settings import Settings
from wootz.llm.text import spellings
from wootz.llm.text.splittings import SPLITTINGS
from wootz.llm.text.tokenizer import Origin, Tokenizer
from wootz.llm.text.vocabulary import LITERAL_TYPES, TokenType, Vocabulary

_MODEL, _PRE = "tokenizer.ggml.model", "tokenizer.ggml.pre"
_NO_MODELS = ("none", "no_vocab")
# These pre-tokenizers stand for BPE over characters, not bytes.
_GEMMA4_NAMES = ("gemma4", "granite-embed-multi-311m")
_CHARACTER_LEVEL_NAMES = (*_GEMMA4_NAMES, "sarvam-moe", "domyn-small")
_WHITE_SPACE = " \t\n\v\f\r"


def require_supported(metadata: Settings) -> None:
    metadata.allow(_MODEL, "gpt2", "llama", "gemma4", *_NO_MODELS)
    if metadata.values.get(_MODEL) != "gpt2":
        return
    if (name := metadata.get(_PRE, str)) not in (*SPLITTINGS, *_CHARACTER_LEVEL_NAMES):
        raise ValueError(f"{_PRE} = {name!r:.60} is not supported")


def read(metadata: Settings, origin: Origin) -> Tokenizer | None:
    require_supported(metadata)
    return None if metadata.get(_MODEL, str, "none") in _NO_MODELS else _GgufTokenizer(metadata, origin)


def stated_eos_ids(metadata: Settings) -> frozenset[int]:
    """Gives the ends of text that a file without a tokenizer may still name."""
    return frozenset().union(*(metadata.ids(f"tokenizer.ggml.{role}_token_id") for role in ("eos", "eot", "eom")))


class _GgufTokenizer(Tokenizer):
    """The codec spells only the text between literal tokens: llama.cpp finds those, and decodes, by its own rules."""

    def __init__(self, metadata: Settings, origin: Origin) -> None:
        self._vocabulary = vocabulary = Vocabulary(metadata)
        kind = metadata.get(_MODEL, str)
        name = metadata.get(_PRE, str) if kind == "gpt2" else kind
        if kind == "llama":
            self._spelling = spellings.sentencepiece(metadata, vocabulary)
        elif name in SPLITTINGS:
            self._spelling = spellings.byte_level(metadata, vocabulary, SPLITTINGS[name])
        else:
            self._spelling = spellings.character_level(metadata, vocabulary, name in _GEMMA4_NAMES)
        self._literals = _literals(metadata, vocabulary)
        self._spelling.codec.add_tokens(list(self._literals.values()))  # for estimates of a long text's length
        # Without its id, SentencePiece has the start of text at 1 and the end at 2.
        ids = _frame_ids(metadata, {"bos": 1, "eos": 2} if kind == "llama" else {}, len(vocabulary.tokens))
        # Gemma 4 needs its start of text, and llama.cpp adds it even where a file says otherwise.
        adds_bos = metadata.get("tokenizer.ggml.add_bos_token", bool, self._spelling.adds_bos) or name in _GEMMA4_NAMES
        adds_eos = metadata.get("tokenizer.ggml.add_eos_token", bool, False)
        for role, is_added in (("bos", adds_bos), ("eos", adds_eos)):
            if is_added and role not in ids:
                raise ValueError(f"has no tokenizer.ggml.{role}_token_id")
        self._before, self._after = [ids["bos"]] if adds_bos else [], [ids["eos"]] if adds_eos else []
        super().__init__(
            self._spelling.codec,
            metadata.get("tokenizer.chat_template", str, ""),
            {f"{role}_token": vocabulary.tokens[token] for role, token in ids.items()},
            origin,
            vocabulary.ends,
            tool_template=metadata.get("tokenizer.chat_template.tool_use", str, ""),
        )

    def decode(self, ids: list[int]) -> str:
        pieces = [self.token_bytes(token) for token in ids]
        if pieces and self._spelling.space_prefix:
            pieces[0] = pieces[0].removeprefix(b" ")
        return b"".join(pieces).decode(errors="replace")

    def as_json(self) -> str:
        codec = tokenizers.Tokenizer.from_str(self.codec.to_str())
        codec.decoder = self._spelling.decoder
        # As special tokens, those that decode to nothing match no text.
        texts = enumerate(self._vocabulary.tokens)
        codec.add_special_tokens([text for token, text in texts if not self.token_bytes(token)])
        return codec.to_str()

    def token_bytes(self, token: int) -> bytes:
        if token >= len(self._vocabulary.tokens):  # a row that only pads the model's table
            return b""
        text, kind = self._vocabulary.tokens[token], self._vocabulary.types[token]
        if kind == TokenType.NORMAL:
            return self._spelling.to_bytes(text)
        if kind == TokenType.BYTE:
            return spellings.byte_of(text)
        return text.encode() if kind in LITERAL_TYPES else b""

    def _ids(self, text: str, is_framed: bool) -> list[int]:
        parts: list[str | int] = [text]
        for literal in [literal for literal in self._literals if literal in text]:
            parts = [cut for part in parts for cut in self._cut_out(literal, part)]
        ids = [token for part in parts for token in ([part] if isinstance(part, int) else self._spell(part))]
        return self._before + ids + self._after if is_framed else ids

    def _cut_out(self, literal: str, part: str | int) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        first, *others = part.split(literal)
        yield first
        for text in others:
            yield self._vocabulary.ids[literal]
            yield text.lstrip(_WHITE_SPACE) if self._literals[literal].rstrip else text

    def _spell(self, text: str) -> Iterator[int]:
        known, count = self._vocabulary.ids, len(self._vocabulary.tokens)
        for run in re.split(r"(\n+)", text) if self._spelling.whole_newlines else [text]:
            if self._spelling.whole_newlines and run.startswith("\n") and run in known:
                yield known[run]
            elif run:
                yield from (token for token in self.codec.encode(run).ids if token < count)


def _frame_ids(metadata: Settings, defaults: dict[str, int], count: int) -> dict[str, int]:
    """Gives the ids of the start and the end of text, by role."""
    ids = dict(defaults)
    for role in ("bos", "eos"):
        if (key := f"tokenizer.ggml.{role}_token_id") in metadata:
            ids[role] = metadata.get(key, int)
        if not 0 <= ids.get(role, 0) < count:
            raise ValueError(f"{key} needs to be from 0 to {count - 1}, got {ids.get(role, 0)}")
    return ids


def _literals(metadata: Settings, vocabulary: Vocabulary) -> dict[str, AddedToken]:
    """Gives the tokens that are found before a text is cut into words. Of two that overlap, the first here wins."""
    # Phi-3's tokens swallow the white space after them. A file does not say so: llama.cpp goes by the model's name.
    name = str(metadata.values.get("general.name")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    types = {
        token: kind for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True) if kind in LITERAL_TYPES
    }
    return {
        token: AddedToken(
            token,
            special=types[token] != TokenType.USER_DEFINED,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token in sorted(types, key=lambda token: -len(token.encode()))
    }
