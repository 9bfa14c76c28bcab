"""Attends to random sequences whole, and then cut at random, on other pages, in a batch and with other threads."""

from typing import NamedTuple

import numpy as np
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.core.sizes import ceil_div


class Kind(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    dtype: str
    length: int
    options: tuple = ()
    runs: int = 2  # the scales in a row of int8


KINDS = [
    Kind(2, 2, 64, 64, "float16", 1700),  # past the first doubling of the splits
    Kind(6, 2, 64, 64, "int8", 420, (("softcap", 4.0),)),
    Kind(4, 1, 19, 40, "float32", 520, (("window", 250),)),
    Kind(2, 1, 64, 64, "bfloat16", 420, (("scale", 8.0),)),  # most weights underflow
    Kind(40, 1, 96, 64, "float16", 250),
    Kind(2, 2, 64, 64, "int8", 420, (("window", 250),), runs=1),  # scales that multiply the scores and weights
    Kind(2, 2, 19, 40, "int8", 250, (("softcap", 4.0),), runs=1),
]


def paged(k, v, dtype, page_size, rng, runs=2):
    """Writes the keys and values to shuffled pages. Gives the arguments that name the cache, and its page table."""
    pages = ceil_div(len(k), page_size)
    table, cache = rng.permutation(pages), {}
    for name, new in (("k", k), ("v", v)):
        cache[f"{name}_cache"] = np.zeros((pages, page_size, *new.shape[1:]), dtype)
        if dtype == "int8":
            cache[f"{name}_scales"] = np.zeros((pages, page_size, new.shape[1], runs), np.float32)
    index, offset = np.divmod(np.arange(len(k)), page_size)
    wz.write_kv(k, v, slots=table[index] * page_size + offset, **cache)
    return cache, table


def assert_same_bits(kind, rng, rounds=12):
    length = kind.length
    q = rng.standard_normal((length, kind.heads, kind.dim), np.float32)
    k, v = (rng.standard_normal((length, kind.kv_heads, dim), np.float32) for dim in (kind.dim, kind.value_dim))
    v[length - 30, 0, 1], v[:, 0, 2] = np.inf, -0.0  # the rows before the former must not feel it
    options = {"sinks": rng.standard_normal(kind.heads, np.float32), "return_lse": True, **dict(kind.options)}
    cache, table = paged(k, v, kind.dtype, length, rng, kind.runs)
    whole = wz.paged_attention(q, **cache, page_table=[table], kv_lens=[length], q_lens=[length], **options)
    assert np.isfinite(whole[0][: length - 30]).all()

    threads = wz.get_num_threads()
    try:
        for _ in range(rounds):
            wz.set_num_threads(int(rng.integers(1, 4)))
            cache, table = paged(k, v, kind.dtype, int(rng.choice([1, 7, 16, 64, 300])), rng, kind.runs)
            counts = rng.permutation([1, 1, 1, 2, rng.integers(3, 17), rng.integers(17, 40), rng.integers(40, 240)])
            ends = np.append(rng.integers(counts[1:], length + 1), length - rng.integers(30))
            counts = np.roll(counts, -1)
            tokens = np.concatenate([np.arange(end - count, end) for count, end in zip(counts, ends, strict=True)])
            batch = {"page_table": np.tile(table, (len(ends), 1)), "kv_lens": ends}
            for rows, q_lens in ((tokens, counts), (ends - 1, None)):
                results = wz.paged_attention(q[rows], **cache, **batch, q_lens=q_lens, **options)
                for result, expected in zip(results, whole, strict=True):
                    assert_array_equal(bits(result), bits(expected[rows]))
    finally:
        wz.set_num_threads(threads)


def bits(values):
    return np.where(np.isnan(values), np.nan, values).view(np.uint32)


def assert_same_bits_on_a_sample():
    for kind in KINDS:
        assert_same_bits(kind, np.random.default_rng(1), rounds=4)
