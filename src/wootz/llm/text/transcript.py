"""The text of generated tokens, as they come."""

from wootz.llm.text.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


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
