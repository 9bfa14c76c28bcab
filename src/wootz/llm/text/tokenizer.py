"""Between text and token ids."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from wootz.llm.errors import naming
from wootz.llm.text import chat

Prompt = str | Sequence[Mapping[str, Any]]


class Origin(NamedTuple):
    """Some faults show only with some text. This tells which file then has the blame."""

    codec_file: str
    template_file: str
    vocab_size: int  # the model's. A tokenizer may have more tokens, as Gemma 3's does, while no text uses them.


@contextlib.contextmanager
def codec_errors(lead: str) -> Iterator[None]:
    """As ValueError: `tokenizers` raises plain Exceptions, and Rust's panics, which are not even those."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ValueError(f"{lead}: {error}") from None


class Tokenizer:
    def __init__(
        self, codec: tokenizers.Tokenizer, chat_template: str, special: Mapping[str, str], origin: Origin
    ) -> None:
        """`special` gives the text of "bos_token" and its like, which chat templates use."""
        codec.no_truncation()
        codec.no_padding()
        self.codec, self.chat_template, self.special = codec, chat_template, special
        self._origin = origin

    def encode(self, prompt: Prompt) -> list[int]:
        text = chat.require_unicode(prompt) if isinstance(prompt, str) else self._chat_text(prompt)
        with naming(self._origin.codec_file):
            with codec_errors("cannot encode the prompt"):
                # A chat template writes the start of text itself.
                ids = self.codec.encode(text, add_special_tokens=isinstance(prompt, str)).ids
            if (last := max(ids, default=0)) >= self._origin.vocab_size:
                raise ValueError(f"gives token id {last}, but the model has only {self._origin.vocab_size} tokens")
        return ids

    def decode(self, ids: list[int]) -> str:
        with naming(self._origin.codec_file), codec_errors("cannot decode the tokens"):
            return self.codec.decode(ids, skip_special_tokens=False)

    def _chat_text(self, prompt: Prompt) -> str:
        messages = chat.as_messages(prompt)
        with naming(self._origin.template_file):
            return chat.render(self.chat_template, messages, self.special)
