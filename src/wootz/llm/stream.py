"""The text of a generation, piece by piece."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple, NoReturn, Self

from wootz.llm.engine.generation import Generation
from wootz.llm.text.transcript import Transcript

FinishReason = Literal["stop", "length"]


class Piece(NamedTuple):
    prompt: int  # its number
    text: str  # what the token settles, which may be nothing
    finish_reason: FinishReason | None  # with a prompt's last token


def pieces(generation: Generation, transcripts: Sequence[Transcript], eos_ids: Collection[int]) -> Iterator[Piece]:
    """Yields a piece for each token drawn."""
    active = [prompt for prompt, budget in enumerate(generation.budgets) if budget]  # all or none
    while active:
        staying = []
        for row, token in enumerate(generation.step()):
            prompt = active[row]
            transcript = transcripts[prompt]
            text = "" if token in eos_ids else transcript.add(token)
            if token in eos_ids or transcript.stopped or generation.steps == generation.budgets[prompt]:
                text += transcript.finish()
                yield Piece(prompt, text, "stop" if token in eos_ids or transcript.stopped else "length")
            else:
                staying.append(row)
                yield Piece(prompt, text, None)
        if len(staying) < len(active):
            generation.keep(staying)
            active = [active[row] for row in staying]


class Stream:
    """An iterator over the new text of one prompt, in pieces of whole characters, with its statistics so far.

    The prompt takes `prefill_seconds` and gives the first of the `new_tokens`; the others take
    `decode_seconds`. Time spent between pieces is not counted. Once it has ended, `finish_reason` is "stop" after
    an end-of-text token or a stop string, and "length" if `max_tokens` or the context cut it off. An interrupt ends it.
    """

    def __init__(
        self, generation: Generation, transcript: Transcript, eos_ids: Collection[int], prompt_tokens: int
    ) -> None:
        self.prompt_tokens, self.new_tokens = prompt_tokens, 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self.finish_reason: FinishReason | None = None if generation.budgets[0] else "length"
        self._generation = generation
        self._pieces = pieces(generation, [transcript], eos_ids)

    def prepare(self) -> None:
        """Load or compile the kernels now, so that the statistics leave that time out."""
        if not self.new_tokens:
            self._generation.prepare()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not (text := self._next_piece()):
                pass
            return text
        except BaseException:
            self._pieces = iter(())  # an interrupt may have dropped a piece, so no later one may follow
            raise

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Stream cannot be copied or pickled: start another with the same seed")

    def _next_piece(self) -> str:
        start = time.perf_counter()
        _, text, self.finish_reason = next(self._pieces)
        if self.new_tokens:
            self.decode_seconds += time.perf_counter() - start
        else:
            self.prefill_seconds = time.perf_counter() - start
        self.new_tokens += 1
        return text
