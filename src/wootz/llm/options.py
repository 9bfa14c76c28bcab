"""The options of a request, and their checks."""

import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32, int64
from wootz.llm.engine.sampler import Sampling
from wootz.llm.engine.scoring import Adjustments
from wootz.llm.text.grammar import Grammar, Grammars
from wootz.llm.text.messages import Tools, Variables
from wootz.ops import require

Stop = str | list[str] | tuple[str, ...] | None


class Extras(Sampling, total=False):
    """What `generate` takes beside `max_tokens` and `stop`."""

    tools: Tools | None
    chat_template_kwargs: Variables | None
    speculate: bool | None
    json_schema: Mapping[str, Any] | None
    logit_bias: Mapping[int, float] | None
    presence_penalty: float
    frequency_penalty: float


class Options(NamedTuple):
    """All but those of `Sampling`. They hold for each prompt of a call."""

    max_tokens: int | None = 256  # None runs to the end of the context
    stop: Stop = None
    tools: Tools | None = None
    chat_template_kwargs: Variables | None = None
    speculate: bool | None = None
    json_schema: Mapping[str, Any] | None = None
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    score_prompt: bool = False
    grammar: str | None = None  # in llguidance's Lark syntax

    def checked(self, vocab_size: int) -> "Options":
        """Give them as Python's own numbers."""
        if not all(isinstance(text, str) for text in self.stops):
            raise TypeError(f"stop needs to be a string or a list of strings, got {self.stop!r:.60}")
        if "" in self.stops:
            raise ValueError("stop needs at least one character, got an empty string")
        if self.json_schema is not None and self.grammar is not None:
            raise ValueError("an answer can follow json_schema or a grammar, got both")
        if require.flag("score_prompt", self.score_prompt) and self.logprobs is None:
            raise ValueError("score_prompt needs logprobs")
        logprobs = None if self.logprobs is None else require.integer("logprobs", self.logprobs, minimum=0)
        if logprobs and logprobs > vocab_size:
            raise ValueError(f"logprobs needs to be at most {vocab_size}, the model's vocabulary, got {logprobs}")
        return self._replace(
            max_tokens=None if self.max_tokens is None else require.integer("max_tokens", self.max_tokens, minimum=0),
            speculate=None if self.speculate is None else require.flag("speculate", self.speculate),
            presence_penalty=require.number("presence_penalty", self.presence_penalty),
            frequency_penalty=require.number("frequency_penalty", self.frequency_penalty),
            logprobs=logprobs,
        )

    @property
    def stops(self) -> list[str]:
        return [] if self.stop is None else list(self.stop) if isinstance(self.stop, list | tuple) else [self.stop]

    def adjustments(self, prompts: int, vocab_size: int, grammars: Callable[[], Grammars]) -> list[Adjustments | None]:
        """Give each prompt its own, or None if the logits stay as they are."""
        ids, bias = _as_bias({} if self.logit_bias is None else self.logit_bias, vocab_size)
        grammar: Grammar | None = None
        if self.json_schema is not None:
            grammar = grammars().of_schema(self.json_schema)
        elif self.grammar is not None:
            grammar = grammars().of_lark(self.grammar)
        penalties = self.presence_penalty, self.frequency_penalty
        if not (len(ids) or any(penalties) or grammar):
            return [None] * prompts
        return [Adjustments(ids, bias, *penalties, grammar and grammar.copy()) for _ in range(prompts)]


def _as_bias(logit_bias: Any, vocab_size: int) -> tuple[HostArray, HostArray]:
    if not isinstance(logit_bias, Mapping):
        raise TypeError(f"logit_bias needs to be a dict from token ids to numbers, got {logit_bias!r:.60}")
    ids = [require.integer("a key of logit_bias", token) for token in logit_bias]
    if wrong := [token for token in ids if not 0 <= token < vocab_size]:
        raise ValueError(f"logit_bias needs ids from 0 to {vocab_size - 1}, the model's vocabulary, got {wrong[0]}")
    values = [v if _is_ban(v) else require.number("a value of logit_bias", v) for v in logit_bias.values()]
    if values.count(-math.inf) == vocab_size:
        raise ValueError("logit_bias needs to leave a token to draw, got -inf for all")
    return np.array(ids, int64), np.array(values, float32)


def _is_ban(bias: Any) -> bool:
    return isinstance(bias, numbers.Real) and bias == -math.inf
