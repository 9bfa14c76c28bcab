"""Between text and token ids."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tokenizers

from wootz.llm import chat
from wootz.llm.checkpoint import naming

Prompt = str | Sequence[Mapping[str, Any]]
_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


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


class Transcript:
    """Turns the tokens after a prompt into text as they come.

    It holds back part of a character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: list[str]) -> None:
        self.stopped = False
        self._decode, self._stops = tokenizer.decode, stops
        # SentencePiece drops the space that starts a text, so new tokens are decoded behind an old one.
        whole = ([token] for token in reversed(prompt) if _PART_OF_A_CHARACTER not in self._decode([token]))
        self._lead = next(whole, [])
        self._lead_length = len(self._decode(self._lead))
        self._tokens: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """The text that this token settles."""
        self._tokens.append(token)
        text = self._pending()
        if text.endswith(_PART_OF_A_CHARACTER):
            return ""
        self._tokens.clear()
        return self._up_to_stop(text, final=False) if self._stops else text

    def finish(self) -> str:
        """The text that was held back."""
        return "" if self.stopped else self._up_to_stop(self._pending(), final=True)

    def _pending(self) -> str:
        return self._decode(self._lead + self._tokens)[self._lead_length :]

    def _up_to_stop(self, new: str, final: bool) -> str:
        text = self._held + new
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(starts)]
        open_ends = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        end = len(text) if final else next(open_ends, len(text))
        self._held = text[end:]
        return text[:end]
