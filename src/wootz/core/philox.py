"""Philox-4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).

The generator behind `sample`. Having no state, it gives every backend and thread the same draw.
"""

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
WORD = 0xFFFFFFFF


def uniform(seed: int, step: int, row: int) -> float:
    """A number in [0, 1): the first word for key `seed` and counter `(step, row)`, low words first.

    Correct on Python's integers and on wrapping 64-bit ones, so the CPU kernels compile this very function.
    """
    k0, k1 = seed & WORD, seed >> 32 & WORD
    c0, c1, c2, c3 = step & WORD, step >> 32 & WORD, row & WORD, row >> 32 & WORD
    for _ in range(10):
        p0, p1 = MULTIPLIERS[0] * c0, MULTIPLIERS[1] * c2
        c0, c1, c2, c3 = (p1 >> 32 & WORD) ^ c1 ^ k0, p1 & WORD, (p0 >> 32 & WORD) ^ c3 ^ k1, p0 & WORD
        k0, k1 = (k0 + KEY_STEPS[0]) & WORD, (k1 + KEY_STEPS[1]) & WORD
    return c0 / 2.0**32
