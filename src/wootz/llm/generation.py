"""Continuing prompts, a token of each at a time: first as ids, then as text."""

import time
from collections.abc import Collection, Iterator, Sequence
from typing import Self

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.llm.decoder import Decoder
from wootz.llm.engine import Engine, Step, require_fit
from wootz.llm.sampler import Sampler
from wootz.llm.text.transcript import Transcript


class Generation:
    """Prompts that share each pass over the weights. It knows no end of text: the caller says who stays."""

    def __init__(
        self, decoder: Decoder, prompts: Sequence[list[int]], max_tokens: int, options: dict[str, HostArray]
    ) -> None:
        # The most new tokens of each prompt.
        self.budgets = [min(max_tokens, decoder.config.max_context - len(prompt)) for prompt in prompts]
        self.steps = 0
        self._prompts = prompts
        self._positions = [len(prompt) - 1 for prompt in prompts]  # of each row's newest token
        self._tokens: list[int] = []
        capacities = [len(prompt) + budget for prompt, budget in zip(prompts, self.budgets, strict=True)]
        require_fit(decoder, sum(capacities), len(prompts))
        self._engine = Engine(decoder, capacities)
        self._sampler = Sampler(options, prompts, max(capacities))
        self._step: Step | None = None

    def prepare(self) -> None:
        """Load or compile every kernel now, by recording the passes without running them."""
        with wz.capture():
            self._prefill()
        self._step = Step(self._engine, self._sampler)

    def step(self) -> list[int]:
        """The next token of each row. The first call runs the prompts; later ones replay a graph."""
        if self.steps == 0:
            drawn = self._prefill()
        else:
            self._step = self._step or Step(self._engine, self._sampler)
            self._sampler.advance(self._tokens, self._positions, self.steps)
            drawn = self._step(self._tokens, self._positions)
        self.steps += 1
        self._tokens, self._positions = wz.to_numpy(drawn).tolist(), [at + 1 for at in self._positions]
        return self._tokens

    def keep(self, rows: list[int]) -> None:
        """Go on with only these rows, after the first step."""
        self._tokens = [self._tokens[row] for row in rows]
        self._positions = [self._positions[row] for row in rows]
        self._engine.cache.keep(rows)
        self._sampler.keep(rows)
        self._step = None

    def _prefill(self) -> Array:
        return self._sampler(self._engine.prefill(self._prompts))


def pieces(
    generation: Generation, transcripts: Sequence[Transcript], eos_ids: Collection[int]
) -> Iterator[tuple[int, str]]:
    """For each token drawn, the number of its prompt and the text that it settles, which may be none."""
    active = [prompt for prompt, budget in enumerate(generation.budgets) if budget]  # all or none
    while active:
        staying = []
        for row, token in enumerate(generation.step()):
            prompt = active[row]
            transcript = transcripts[prompt]
            text = "" if token in eos_ids else transcript.add(token)
            if token in eos_ids or transcript.stopped or generation.steps == generation.budgets[prompt]:
                text += transcript.finish()
            else:
                staying.append(row)
            yield prompt, text
        if len(staying) < len(active):
            generation.keep(staying)
            active = [active[row] for row in staying]


class Stream:
    """An iterator over the new text of one prompt, in pieces of whole characters, with its statistics so far.

    The prompt takes `prefill_seconds` and gives the first of the `new_tokens`; the others take
    `decode_seconds`. Time spent between pieces is not counted.
    """

    def __init__(
        self, generation: Generation, transcript: Transcript, eos_ids: Collection[int], prompt_tokens: int
    ) -> None:
        self.prompt_tokens, self.new_tokens = prompt_tokens, 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self._generation = generation
        self._pieces = pieces(generation, [transcript], eos_ids)

    def prepare(self) -> None:
        """Load or compile the kernels now, so that the statistics leave that time out."""
        if not self.new_tokens:
            self._generation.prepare()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        text = ""
        while not text:
            start = time.perf_counter()
            _, text = next(self._pieces)
            if self.new_tokens:
                self.decode_seconds += time.perf_counter() - start
            else:
                self.prefill_seconds = time.perf_counter() - start
            self.new_tokens += 1
        return text
