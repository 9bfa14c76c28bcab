"""Continuing prompts, a token of each at a time."""

from collections.abc import Sequence

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.passes import Engine, Step, require_fit
from wootz.llm.engine.sampler import Sampler


class Generation:
    """Prompts that share each pass over the weights. It knows no end of text: the caller says who stays."""

    def __init__(
        self, decoder: Decoder, prompts: Sequence[list[int]], max_tokens: int, options: dict[str, HostArray]
    ) -> None:
        # The most new tokens of each prompt.
        self.budgets = [min(max_tokens, decoder.architecture.max_context - len(prompt)) for prompt in prompts]
        self.steps = 0
        self._prompts = prompts
        self._positions = [len(prompt) - 1 for prompt in prompts]  # of each row's newest token
        self._tokens: list[int] = []
        capacities = [len(prompt) + budget for prompt, budget in zip(prompts, self.budgets, strict=True)]
        require_fit(decoder, sum(capacities), logits=len(prompts), sequences=len(prompts))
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
