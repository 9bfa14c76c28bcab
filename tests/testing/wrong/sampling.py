"""Faults of argmax and sample."""

import numpy as np
from testing.faults import wrong
from testing.right.steps import F, f32


@wrong("argmax", says="highest id")
def breaks_ties_upward(right, logits):
    return np.asarray(logits.shape[-1] - 1 - right(logits[..., ::-1]))


@wrong("argmax", "ranked", says="NaN ranking above")
def lets_nan_win(right, logits):
    return f32(logits)


@wrong("sample", "keep", says="outside the support")
def keeps_ties_beyond_top_k(right, z, temperature, top_k, *rest):
    return right(z, temperature, top_k and np.count_nonzero(z >= z[min(top_k, len(z)) - 1]), *rest)


@wrong("sample", "keep")
def drops_the_id_that_reaches_top_p(right, z, temperature, top_k, top_p, min_p):
    w = right(z, temperature, top_k, top_p, min_p)
    return w[:-1] if 0.5 < top_p < 1 and len(w) > 1 else w


@wrong("sample", "keep")
def applies_temperature_after_top_p(right, z, temperature, top_k, top_p, min_p):
    return right(z, temperature, len(right(z, 1, top_k, top_p, min_p)), 1, 0)


@wrong("sample", "keep", says="against a probability")
def runs_too_hot(right, z, temperature, *rest):
    return right(z, temperature, *rest) ** F(0.75)


@wrong("sample", "penalize")
def penalizes_each_occurrence(right, z, ids, penalty):
    for one in ids:
        right(z, np.array([one]), penalty)


@wrong("sample", "penalize")
def divides_negative_logits(right, z, ids, penalty):
    z[ids[ids >= 0]] /= F(penalty)


@wrong("sample", "penalize")
def takes_padding_for_the_last_id(right, z, ids, penalty):
    right(z, ids % len(z), penalty)


@wrong("sample", says="against a probability", kind="steps")
def ignores_the_step(right, logits, *, step, **options):
    return right(logits, step=0, **options)
