"""Between text and token ids."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from wootz.llm.errors import naming
from wootz.llm.text import chat, spellings
from wootz.llm.text.length import surely_exceeds
from wootz.llm.text.messages import TEXT_ONLY, Variables, as_messages, require_unicode

Prompt = str | Sequence[Mapping[str, Any]]
# A processor would put an encoder's output in the place of these special tokens.
_PLACEHOLDERS = {
    **dict.fromkeys(["<start_of_image>", "<image_soft_token>", "<|image|>", "<|image_pad|>", "[IMG]"], "an image"),
    **dict.fromkeys(["<|video|>", "<|video_pad|>"], "a video"),
    **dict.fromkeys(["<|audio|>", "[AUDIO]"], "audio"),
}


class TooLongError(ValueError):
    """A prompt leaves no room for an answer."""

    @classmethod
    def for_context(cls, max_tokens: int, got: int | str) -> "TooLongError":
        room = f"1 to {max_tokens} tokens, to leave room in the context of {max_tokens + 1}"
        return cls(f"prompt needs {room}, got {got}")


class Origin(NamedTuple):
    """Some faults show only with some text. This tells which file then has the blame."""

    codec_file: str
    template_file: str
    vocab_size: int  # the model's. A tokenizer may have more tokens, as Gemma 3's does, while no text uses them.


@contextlib.contextmanager
def codec_errors(lead: str) -> Iterator[None]:
    """Turns the plain Exceptions of `tokenizers` into ValueErrors, and Rust's panics, which are not even those."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"{lead}: {error}") from None


class Tokenizer:
    def __init__(
        self,
        codec: tokenizers.Tokenizer,
        chat_template: str,
        special: Mapping[str, str],
        origin: Origin,
        eos_ids: frozenset[int] = frozenset(),
        tool_template: str = "",
    ) -> None:
        """`special` gives the text of "bos_token" and its like, which chat templates use.

        `eos_ids` are the ends of text that the tokenizer's own files name. A model's config may name more.
        A `tool_template` takes the place of the chat template where there are tools.
        """
        codec.no_truncation()
        codec.no_padding()
        self.codec, self.chat_template, self.special = codec, chat_template, special
        self.eos_ids, self._origin, self._tool_template = eos_ids, origin, tool_template
        added = codec.get_added_tokens_decoder()
        self.marks = {token.content: index for index, token in added.items()}  # the ids of the added tokens
        self._placeholders = {
            index: token.content for index, token in added.items() if token.special and token.content in _PLACEHOLDERS
        }

    def encode(self, prompt: Prompt, max_tokens: int | None = None, variables: Variables | None = None) -> list[int]:
        """Gives a prompt's ids. One that is far past `max_tokens` is refused before it is tokenized whole."""
        if variables and isinstance(prompt, str):
            raise ValueError("tools and chat_template_kwargs need a list of messages as the prompt, got a string")
        text = require_unicode(prompt) if isinstance(prompt, str) else self._chat_text(prompt, variables or {})
        with naming(self._origin.codec_file), codec_errors("cannot encode the prompt"):
            is_far_too_long = max_tokens is not None and surely_exceeds(self.codec, text, max_tokens)
            # A chat template writes the start of text itself.
            ids = [] if is_far_too_long else self._ids(text, is_framed=isinstance(prompt, str))
        if max_tokens is not None and (is_far_too_long or len(ids) > max_tokens):
            got = f"more, in {len(text)} characters" if is_far_too_long else len(ids)
            raise TooLongError.for_context(max_tokens, got)
        if placeholder := next((self._placeholders[index] for index in ids if index in self._placeholders), None):
            raise ValueError(f"{TEXT_ONLY}, got {placeholder}, which stands for {_PLACEHOLDERS[placeholder]}")
        with naming(self._origin.codec_file):
            if (last := max(ids, default=0)) >= self._origin.vocab_size:
                raise ValueError(f"gives token id {last}, but the model has only {self._origin.vocab_size} tokens")
        return ids

    def decode(self, ids: list[int]) -> str:
        with naming(self._origin.codec_file), codec_errors("cannot decode the tokens"):
            return self.codec.decode(ids, skip_special_tokens=False)

    def as_json(self) -> str:
        """Gives a `tokenizer.json` from which a grammar can tell the bytes of each token."""
        return self.codec.to_str()

    def token_bytes(self, token: int) -> bytes:
        """Gives what a token adds in the midst of a text, which may be part of a character."""
        text, piece = self.decode([token]), self.codec.id_to_token(token) or ""
        if "\N{REPLACEMENT CHARACTER}" in text:
            return spellings.byte_of(piece) or spellings.bytes_of_letters(piece)
        return self.decode([token, token])[len(text) :].encode()  # a text's first token may lose its space

    def template(self, with_tools: bool) -> str:
        return self._tool_template if self._tool_template and with_tools else self.chat_template

    def _ids(self, text: str, is_framed: bool) -> list[int]:
        """A framed text gets the start and the end that the tokenizer adds."""
        return self.codec.encode(text, add_special_tokens=is_framed).ids

    def _chat_text(self, prompt: Prompt, variables: Variables) -> str:
        messages = as_messages(prompt)
        with naming(self._origin.template_file):
            return chat.render(self.template("tools" in variables), messages, {**self.special, **variables})
