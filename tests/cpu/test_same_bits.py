"""A token's attention depends only on its query and the keys that it sees. `on_path` holds the other paths to it."""

import numpy as np
import pytest
from cpu.cuts import KINDS, assert_same_bits, bits, paged
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.backends.cpu.kernels.attention import jobs


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: f"{kind.heads}/{kind.kv_heads} {kind.dtype}")
def test_any_cut_page_size_batch_and_team(kind):
    assert_same_bits(kind, np.random.default_rng(0))


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(2, 12))
def test_more_cuts(seed):
    for kind in KINDS:
        assert_same_bits(kind, np.random.default_rng(seed), rounds=40)


@pytest.mark.parametrize("queries", [1, 40])
def test_hiding_keys_by_mask_length_or_position_is_the_same(queries):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, tokens, 2, 64), np.float32) for tokens in (queries, 500, 500))
    cache, table = paged(k[0], v[0], "float32", 16, rng)
    expected = wz.paged_attention(q[0], **cache, page_table=[table], kv_lens=[450], q_lens=[queries], window=300)
    age = np.arange(450 - queries, 450)[:, None] - np.arange(500)
    for options in ({"mask": (age >= 0) & (age < 300)}, {"causal": True, "window": 300, "kv_lens": [450]}):
        assert_array_equal(bits(wz.attention(q, k, v, **options)[0]), bits(expected))


def test_splits_that_find_no_room_to_be_shared_out_give_the_same_bits(monkeypatch):
    monkeypatch.setattr(jobs, "_PARTIAL_WORDS", 0)
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((1, tokens, 3, 64), np.float32) for tokens in (1, 901))
    copies = [np.broadcast_to(x, (5, *x.shape[1:])) for x in (q, k, k)]
    assert_array_equal(bits(wz.attention(*copies)), bits(wz.attention(q, k, k).repeat(5, 0)))
