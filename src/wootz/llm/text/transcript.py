"""The text of generated tokens, as they come."""

from wootz.llm.text.stops import Stops
from wootz.llm.text.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Turns the tokens after a prompt into text as they come.

    It holds back part of a character, and text that may turn out to begin a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: list[str]) -> None:
        self._decode, self._stops = tokenizer.decode, Stops(stops)
        # SentencePiece drops the space that starts a text, so new tokens are decoded behind an old one.
        whole = ([token] for token in reversed(prompt) if _PART_OF_A_CHARACTER not in self._decode([token]))
        self._lead = next(whole, [])
        self._lead_length = len(self._decode(self._lead))
        self._tokens: list[int] = []

    @property
    def stopped(self) -> bool:
        return self._stops.found

    def add(self, token: int) -> str:
        """Gives the text that this token settles."""
        self._tokens.append(token)
        text = self._pending()
        if text.endswith(_PART_OF_A_CHARACTER):
            return ""
        self._tokens.clear()
        return self._stops.add(text)

    def finish(self) -> str:
        """Gives the text that was held back."""
        return "" if self.stopped else self._stops.add(self._pending()) + self._stops.held

    def _pending(self) -> str:
        return self._decode(self._lead + self._tokens)[self._lead_length :]
