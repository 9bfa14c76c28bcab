"""Draws a token from each row of a pass's logits, on their device, with options that a graph reads afresh."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

import wootz as wz
from wootz.core.arrays import Array
from wootz.core.dtypes import float32, float64, int32, int64, one_of

_INTEGERS = ("top_k", "seed", "step")


class Sampling(TypedDict, total=False):
    """The options of `wootz.sample`, with its defaults. Each is one value, or one for each prompt."""

    temperature: float | Sequence[float]
    top_k: int | Sequence[int] | None
    top_p: float | Sequence[float]
    min_p: float | Sequence[float]
    repetition_penalty: float | Sequence[float]
    seed: int | Sequence[int] | None


class Drawing(NamedTuple):
    """Those options for one request."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0


GREEDY = Drawing(temperature=0)


def per_prompt(options: Sampling, prompts: int) -> list[Drawing]:
    """Check the options, and give each prompt its own value of each.

    That includes the seed: `sample` would mix a shared one with the prompt's place in the batch.
    """
    if unknown := options.keys() - set(Drawing._fields):
        raise TypeError(f"a sampling option is {one_of(Drawing._fields)}, got {min(unknown)}")
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    wz.sample(np.zeros((prompts, 1), float32), **given, backend="reference")  # a graph checks no values
    given.setdefault("seed", np.random.default_rng().integers(2**63, size=prompts))
    values = {name: np.broadcast_to(value, prompts).astype(_type_of(name)).tolist() for name, value in given.items()}
    return [Drawing(**{name: own[prompt] for name, own in values.items()}) for prompt in range(prompts)]


def _type_of(option: str) -> np.dtype[Any]:
    return int64 if option in _INTEGERS else float64


class Draw(NamedTuple):
    """One row's draw. It gives the token of `sample(logits, seed=[its seed], step=step)`."""

    drawing: Drawing
    step: int = 0
    history: Sequence[int] = ()  # only a repetition penalty needs it


def options_of(draws: Sequence[Draw]) -> tuple[str, ...]:
    """Name the options that these draws need of `sample`. With none, `argmax` does."""
    drawings = {draw.drawing for draw in draws}
    if all(drawing.temperature == 0 and drawing.repetition_penalty == 1 for drawing in drawings):
        return ()
    defaults = Drawing._field_defaults.items()
    return tuple(n for n, default in defaults if n == "seed" or any(getattr(d, n) != default for d in drawings))


class Sampler:
    def __init__(self, options: tuple[str, ...], rows: int, longest_history: int) -> None:
        self._options = {name: np.full(rows, Drawing._field_defaults[name], _type_of(name)) for name in options}
        self._steps = np.zeros(rows, int64)
        self._history = np.full((rows, longest_history), -1, int32) if "repetition_penalty" in options else None

    def fill(self, draws: Sequence[Draw]) -> None:
        if not self._options:
            return
        for row, (drawing, step, history) in enumerate(draws):
            self._steps[row] = step
            for name, values in self._options.items():
                values[row] = getattr(drawing, name)
            if self._history is not None:
                self._history[row, : len(history)], self._history[row, len(history) :] = history, -1

    def __call__(self, logits: Array) -> Array:
        if not self._options:
            return wz.argmax(logits)
        options: dict[str, Any] = self._options
        return wz.sample(logits, history=self._history, step=self._steps, **options)


def draw_one(logits: Array, draw: Draw) -> int:
    """Draw from a single row, in host memory."""
    sampler = Sampler(options_of([draw]), 1, len(draw.history))
    sampler.fill([draw])
    return int(sampler(logits[None])[0])
