"""Which of the checker's small cases run on another vector path, where each kernel has to be compiled again."""

import numpy as np

from wootz.core.op import OPS
from wootz.testing import checker

# A format decides how a block is decoded, which one row of x reaches. More rows run the same tiles for every format.
_AT_EVERY_HEIGHT = ("q4_k", "q6_k", "float32", "float16", "bfloat16")


def small_trials(op, every):
    """By name, and None for a case that has to raise. `every` adds the other formats' cases with several rows."""
    cases = {name: case for name, case in checker.table(op).items() if case.small}
    rng = np.random.default_rng(0)
    trials = {name: None if case.raises else case.make(OPS[op], rng) for name, case in cases.items()}
    return {name: trial for name, trial in trials.items() if every or op != "linear" or _is_sampled(trial)}


def valid_trials(op, every=True):
    return list(filter(None, small_trials(op, every).values()))


def _is_sampled(trial):
    if trial is None:
        return True
    x, weight = trial.arguments["x"], trial.arguments["weight"]
    return getattr(weight, "format", "float32") in _AT_EVERY_HEIGHT or x.size == x.shape[-1]
