"""The options of `sample` for a batch of prompts, kept in arrays that a graph reads afresh."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

import wootz as wz
from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import float32, float64, int32, int64, one_of


class Sampling(TypedDict, total=False):
    """The options of `wootz.sample`, with its defaults. Each is one value, or one for each prompt."""

    temperature: float | Sequence[float]
    top_k: int | Sequence[int] | None
    top_p: float | Sequence[float]
    min_p: float | Sequence[float]
    repetition_penalty: float | Sequence[float]
    seed: int | Sequence[int] | None


def per_prompt(options: Sampling, prompts: int) -> dict[str, HostArray]:
    """Check the options, and give each prompt its own value of each.

    That includes the seed: `sample` would mix a shared one with the prompt's place in the batch.
    """
    if unknown := options.keys() - Sampling.__annotations__.keys():
        raise TypeError(f"a sampling option is {one_of(list(Sampling.__annotations__))}, got {min(unknown)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    wz.sample(np.zeros((prompts, 1), float32), **given, backend="reference")  # a graph checks no values
    given.setdefault("seed", np.random.default_rng().integers(2**63, size=prompts))
    return {
        name: np.broadcast_to(value, prompts).astype(int64 if name in ("top_k", "seed") else float64)
        for name, value in given.items()
    }


class Sampler:
    """Draws new token number n of a prompt as `sample(logits, seed=[its seed], step=n)` does."""

    def __init__(self, options: dict[str, HostArray], prompts: Sequence[list[int]], capacity: int) -> None:
        self._options = dict(options)
        self._step = np.zeros((), int64)
        if np.any(options.get("repetition_penalty", 1) != 1):
            self._options["history"] = history = np.full((len(prompts), capacity), -1, int32)
            for row, prompt in enumerate(prompts):
                history[row, : len(prompt)] = prompt

    def __call__(self, logits: Array) -> Array:
        return wz.sample(logits, step=self._step, **self._options)

    def advance(self, tokens: list[int], positions: list[int], step: int) -> None:
        """Note the tokens that were drawn last, before draw number `step`."""
        self._step[()] = step
        if "history" in self._options:
            self._options["history"][range(len(tokens)), positions] = tokens

    def keep(self, rows: list[int]) -> None:
        self._options = {name: values[rows] for name, values in self._options.items()}
