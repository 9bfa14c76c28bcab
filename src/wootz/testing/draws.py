"""Judges `sample`: by its support, by its distribution and, given the seed, by each draw."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from wootz.core import philox
from wootz.core.arrays import HostArray
from wootz.ops.sampling import weights
from wootz.testing.bounds import ELEMENTARY, U, roundings
from wootz.testing.problem import Outputs, Problem

FALSE_ALARM = 1e-9  # the chance that a right sampler fails the test of one distribution
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def find_fault(problem: Problem, outputs: Outputs, *, shared_generator: bool) -> str | None:
    """Says what is wrong with the drawn ids, if anything."""
    drawn = outputs["out"]
    shape = drawn.shape
    rows = {
        name: np.broadcast_to(value, shape + value.shape[-1:] if name in ("logits", "history") else shape)
        for name, value in problem.arguments.items()
        if value is not None
    }
    alike = defaultdict(list)
    for number, index in enumerate(np.ndindex(shape)):
        key = tuple(array[index].tobytes() for name, array in rows.items() if name not in ("seed", "step"))
        counter = None
        if "seed" in rows:
            step = int(rows["step"][index]) if "step" in rows else 0
            counter = int(rows["seed"][index]), step, 0 if problem["seed"].ndim else number
        alike[key].append((index, counter))

    for members in alike.values():
        first = members[0][0]
        settings = {name: rows[name][first].item() for name in _SETTINGS if name in rows}
        row = _Row(rows["logits"][first], rows["history"][first] if "history" in rows else None, settings)
        independent: dict[Any, int] = {}  # by what each draw is a function of
        for index, counter in members:
            token = int(drawn[index])
            uniform = philox.uniform(*counter) if counter and shared_generator else None
            fault = row.outside_support(token) or row.off_draw(token, uniform)
            if not fault and independent.setdefault(counter or index, token) != token:
                fault = f"but an equal row with the same seed and step drew {independent[counter]}"
            if fault:
                return f"out{list(index)} is {token}, {fault}"
        if fault := row.off_distribution(np.array(list(independent.values()))):
            return f"of {len(independent)} rows like row {list(first)}, {fault}"
    return None


class _Row:
    """One row's weights, with its cuts made as early (`sure`) and as late (`possible`) as rounding allows."""

    def __init__(self, logits: HostArray, history: HostArray | None, settings: dict[str, Any]) -> None:
        top_p, min_p = settings.pop("top_p", 1.0), settings.pop("min_p", 0.0)
        uncut = weights(logits, history=history, **settings)
        # A kernel may divide by the temperature before it subtracts the maximum. exp is 0 from -104 down.
        largest = np.abs(np.nan_to_num(logits[uncut > 0].astype(float), posinf=0, neginf=0)).max()
        exponent = min(largest / (settings.get("temperature", 1.0) or math.inf), 2**16) + 104
        of_weight = ELEMENTARY + 4 * U * exponent
        self.slack = 2 * (of_weight + roundings(np.count_nonzero(uncut)))  # of a ratio of two sums
        self.sure = self.possible = uncut
        if top_p < 1 or min_p > 0:
            self.sure, self.possible = (
                weights(
                    logits,
                    top_p=top_p * (1 + side * self.slack) if top_p < 1 else 1.0,
                    min_p=min_p * (1 - side * 2 * of_weight),
                    history=history,
                    **settings,
                )
                for side in (-1, 1)
            )
        # For each id, the least probability below it and the most up to and with it.
        sure, possible = (np.concatenate([[0], np.cumsum(w)]) for w in (self.sure, self.possible))
        self.starts = sure[:-1] / (sure[:-1] + possible[-1] - possible[:-1])
        self.ends = possible[1:] / (possible[1:] + sure[-1] - sure[1:])

    def outside_support(self, token: int) -> str | None:
        if 0 <= token < len(self.possible) and self.possible[token] > 0:
            return None
        support = np.flatnonzero(self.possible)
        return f"outside the support {np.array2string(support, separator=', ', threshold=12)}"

    def off_draw(self, token: int, uniform: float | None) -> str | None:
        if uniform is None or self.starts[token] - self.slack <= uniform <= self.ends[token] + self.slack:
            return None
        owned = f"{self.starts[token]:.7f} to {self.ends[token]:.7f}"
        return f"which owns {owned}, but the seed and step draw {uniform:.7f}"

    def off_distribution(self, tokens: HostArray) -> str | None:
        """Chernoff's bound on how often each id, and each set of the likeliest ids, may be drawn."""
        if len(tokens) < 2:
            return None
        order = np.argsort(-self.possible, kind="stable")[: np.count_nonzero(self.possible)]
        shares = np.bincount(tokens, minlength=len(self.possible))[order] / len(tokens)
        least, most = self.sure[order] / self.possible.sum(), self.possible[order] / self.sure.sum()
        seen, least, most = (np.concatenate([each, each.cumsum()]) for each in (shares, least, most))
        seen = seen.clip(0, 1)
        nearest = seen.clip(least * (1 - self.slack), most * (1 + self.slack)).clip(0, 1 - self.slack)
        divergence = sum(np.where(a > 0, a * np.log(a / b), 0) for a, b in ((seen, nearest), (1 - seen, 1 - nearest)))
        worst = int(np.argmax(divergence))
        if len(tokens) * np.max(divergence) <= math.log(2 * len(seen) / FALSE_ALARM):
            return None
        which = f"id {order[worst]}" if worst < len(order) else f"the {worst - len(order) + 1} likeliest ids"
        return f"{seen[worst]:.1%} drew {which}, against a probability of {nearest[worst]:.1%}"
