"""What a request may need done with a row of logits on the host: log-probabilities, and changes before the draw."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import float64


class Score(NamedTuple):
    """A token's log-probability in the model's own distribution, and those of the likeliest ids, best first."""

    logprob: float
    top: dict[int, float]


def score(logits: HostArray, token: int, best: int) -> Score:
    """Ids rank as in `argmax`: ties go to the lowest, and NaN counts as -inf."""
    values = np.fmax(logits, -np.inf).astype(float64)
    with np.errstate(invalid="ignore"):  # a row without a finite largest value has no distribution
        values -= values.max()
    values -= np.log(np.exp(values).sum())
    candidates = np.flatnonzero(values >= np.partition(values, -best)[-best]) if best else np.arange(0)
    ids = candidates[np.argsort(-values[candidates], kind="stable")[:best]]
    return Score(float(values[token]), dict(zip(ids.tolist(), values[ids].tolist(), strict=True)))


class Constraint(Protocol):
    def allowed(self, drawn: Sequence[int]) -> HostArray:
        """Tell for each id whether it may follow these new tokens, which continue those of the last call."""


class Adjustments(NamedTuple):
    """Changes to the logits that come before all options of `sample`."""

    bias_ids: HostArray
    bias: HostArray
    presence_penalty: float
    frequency_penalty: float
    constraint: Constraint | None

    def applied(self, logits: HostArray, drawn: Sequence[int]) -> HostArray:
        """Give a changed copy of the logits that follow these new tokens."""
        logits = logits.copy()
        with np.errstate(over="ignore", invalid="ignore"):
            logits[self.bias_ids] += self.bias
            if drawn and (self.presence_penalty or self.frequency_penalty):
                ids, counts = np.unique(drawn, return_counts=True)
                logits[ids] -= self.presence_penalty + self.frequency_penalty * counts
        if self.constraint:
            logits = np.where(self.constraint.allowed(drawn), logits, -np.inf)
        if not (logits > -np.inf).any():
            raise ValueError(f"after {len(drawn)} new tokens, logit_bias and the grammar leave none to draw")
        return logits
