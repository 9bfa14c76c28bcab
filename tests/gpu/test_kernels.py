"""Paths of the kernels that the checker's small cases do not reach, and indices that nothing can check first."""

import numpy as np
import pytest
from gpu.samples import assert_right, normal, run, there

import wootz as wz
from wootz.backends.cuda import program as cuda_program
from wootz.backends.webgpu import program as webgpu_program
from wootz.dispatch.state import plans

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(("shape", "axis"), [((2, 20_000), -1), ((3, 4099), -1), ((150, 40), 0), ((300, 64), -1)])
def test_rows_of_any_length(shape, axis):
    x, weight = normal(shape, "float16"), normal(shape[axis], "float16", 1)
    assert_right(wz.rms_norm, x, weight, axis=axis)
    assert_right(wz.add_rms_norm, x, normal(shape, seed=2), weight, axis=axis)
    assert_right(wz.softmax, x, axis=axis)
    assert_right(wz.layer_norm, x, normal(shape[-1], "float16", 1))


@pytest.mark.parametrize("rows", [2, 4, 19, 40, 130])
@pytest.mark.parametrize("format", ["bfloat16", "q4_0"])
def test_every_shape_of_product(turing, rows, format):
    weight = normal((300, 96), seed=1)
    weight = wz.pack(weight.astype(format)) if format == "bfloat16" else wz.quantize(weight, format)
    assert_right(wz.linear, normal((rows, 96), "bfloat16"), weight, normal(300, seed=2))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("variant", ["plain", "packed", "bias", "other type", "strided"])
def test_large_dense_products(device, dtype, variant):
    x, weight = normal((2, 17, 136), dtype), normal((130, 136), dtype, 1)
    if variant == "strided":
        out = wz.zeros((2, 17, 150), dtype, device)
        wz.linear(there(x)[..., :128], there(weight)[:, 8:], out=out[..., 20:])
        wz.testing.assert_matches("linear", out[..., 20:], x[..., :128], weight[:, 8:])
        assert not wz.to_numpy(out[..., :20]).any()
        return
    options = {"bias": {"bias": normal(130, dtype, 2)}, "other type": {"out_dtype": "bfloat16"}}.get(variant, {})
    assert_right(wz.linear, x, wz.pack(weight) if variant == "packed" else weight, **options)


@pytest.mark.parametrize(("queries", "keys", "dim"), [(1, 700, 64), (3, 200, 128), (70, 150, 128), (5, 70, 300)])
def test_attention_in_parts_and_tiles(turing, queries, keys, dim):
    q, k, v = normal((1, queries, 6, dim), "float16"), *normal((2, 1, keys, 1, dim), "float16", 1)
    assert_right(wz.attention, q, k, v, causal=True, window=keys - 9)


@pytest.mark.parametrize("longest", [2, 14])
def test_more_sequences_than_lanes(longest):
    rng = np.random.default_rng(0)
    q_lens = rng.integers(0, longest + 1, 70)
    q, caches = normal((q_lens.sum() + 3, 2, 8)), normal((2, 70, 16, 1, 8), seed=1)
    assert_right(wz.paged_attention, q, *caches, rng.permutation(70)[:, None], q_lens + 2, q_lens)


def test_sampling_a_real_vocabulary():
    logits = 3 * normal((5, 20_000))
    assert_right(wz.sample, logits, top_k=np.array([0, 40, 40, 0, 1]), top_p=np.array([1, 1, 0.9, 0.9, 1]), seed=5)
    assert_right(wz.argmax, logits)


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 40, "top_p": 0.9}, {"top_p": 0.5}, {"min_p": 0.01}, {"top_k": 900}], ids=str
)
def test_one_row_of_logits_is_shared_among_blocks(options):
    logits = 3 * normal(9_001)
    history = np.argsort(-logits)[:20]
    for seed in range(3):
        assert_right(wz.sample, logits, **options, repetition_penalty=1.5, history=history, seed=seed)
        assert_right(wz.argmax, np.roll(logits, 3000 * seed))


def test_grids_fold(monkeypatch):
    monkeypatch.setattr(cuda_program, "MAX_GRID_X", 3)
    monkeypatch.setattr(webgpu_program, "MAX_GRID", 3)
    plans.clear()
    x, q = normal((70, 40)), normal((7, 5, 2, 8))
    assert_right(wz.rms_norm, x)
    assert_right(wz.softmax, normal((3, 200)), axis=0)
    assert_right(wz.silu, normal(3400).astype("float16")[1:])
    assert_right(wz.linear, x[:3], x)
    assert_right(wz.linear, x, normal((250, 40)))
    assert_right(wz.attention, q, q, q)
    assert_right(wz.attention, q[:, :1], q, q)
    assert_right(wz.sample, x[:7], top_k=9, seed=1)
    plans.clear()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_squares_that_overflow_or_underflow(device, dtype):
    x = (np.array([[1e20], [3e38], [1e-25], [1]]) * np.resize([1, -1], 200)).astype(dtype)
    for place in ("cpu", device):
        y = wz.to_numpy(wz.rms_norm(wz.to_device(x, place), eps=0.0))
        np.testing.assert_allclose(y.astype(np.float32), np.sign(x.astype(np.float32)), rtol=1e-5)


def test_many_axes():
    x = normal((2,) * 12)
    assert_right(wz.rms_norm, x, axis=5)
    reordered = there(x[0, 0, 0, 0, 0]).transpose()
    wz.testing.assert_matches("rms_norm", wz.rms_norm(reordered), reordered)


WRONG = [-2, 4, 2**40]


@pytest.mark.parametrize("wrong", WRONG)
def test_an_index_out_of_range_gives_a_row_of_nan(wrong):
    table, indices = normal((4, 32)), np.array([1, wrong, 3])
    x = normal((3, 2, 70))
    for rows in (
        run(wz.embedding, table, indices),
        run(wz.embedding, wz.quantize(table, "q4_0"), indices),
        run(wz.rope, x, table, table, indices),
    ):
        assert np.isnan(rows[1]).all()
        assert np.isfinite(rows[[0, 2]]).all()


@pytest.mark.parametrize("queries", [1, 6])
@pytest.mark.parametrize("wrong", WRONG)
def test_attention_stays_in_bounds(queries, wrong):
    q, caches = normal((3 * queries, 2, 8)), normal((2, 4, 40, 1, 8), seed=1)
    table, kv_lens, q_lens = np.array([[0, 1], [2, 3], [1, 0]]), np.array([70, 75, 80]), np.full(3, queries)

    def lost(*indices):
        out = run(wz.paged_attention, q, *caches, *indices)
        assert (np.isnan(out) == np.isnan(out[:, :1, :1])).all()
        return np.isnan(out[:, 0, 0]).reshape(3, queries).sum(1).tolist()

    assert lost(np.where(table == 3, wrong, table), kv_lens, q_lens) == [0, queries, 0]
    assert lost(table, np.where(kv_lens == 75, 41 * wrong, kv_lens), q_lens) == [0, queries, 0]
    assert lost(table, kv_lens, np.array([queries, wrong * queries, queries])) == [queries] * 3
    dense = run(wz.attention, q.reshape(3, -1, 2, 8), *caches[:, :3], kv_lens=np.array([40, 41 * wrong, 0]))
    assert np.isnan(dense).all((1, 2, 3)).tolist() == np.isnan(dense).any((1, 2, 3)).tolist() == [False, True, False]


@pytest.mark.parametrize("op", [wz.causal_conv1d, wz.gated_delta_rule, wz.ssm_scan], ids=lambda op: op.__name__)
def test_recurrent_layers_stay_in_bounds(op):
    x, gates = normal((5, 2, 8)), -np.abs(normal((5, 2), seed=1))
    arrays = {
        wz.causal_conv1d: (x[:, 0], normal((8, 4)), normal((3, 3, 8))),
        wz.gated_delta_rule: (x, x, x, gates, -gates, normal((3, 2, 8, 8))),
        wz.ssm_scan: (x, -gates, gates[0], x, x, normal((3, 2, 8, 8))),
    }[op]

    def lost(q_lens, slots):
        out = run(op, *arrays, q_lens=np.array(q_lens), slots=np.array(slots)).reshape(5, -1)
        assert (np.isnan(out).all(1) == np.isnan(out).any(1)).all()
        return np.flatnonzero(np.isnan(out[:, 0])).tolist()

    for wrong in WRONG:
        assert lost([1, 2, 1], [0, wrong, 1]) == [1, 2]
        assert lost([1, wrong, 1], [0, 1, 2]) == [0, 1, 2, 3, 4]
    assert lost([1, 2, 1], [2, 1, 2]) == [0, 3]


@pytest.mark.parametrize("wrong", WRONG)
def test_other_indices_out_of_range_are_skipped(device, wrong):
    k, caches = normal((2, 1, 8)), wz.zeros((2, 2, 2, 1, 8), "float32", device)
    wz.write_kv(there(k), there(k), caches[0], caches[1], there(np.array([wrong, 1])))
    expected = np.zeros((2, 4, 1, 8), np.float32)
    expected[:, 1] = k[1]
    np.testing.assert_array_equal(wz.to_numpy(caches).reshape(expected.shape), expected)
    logits, history = np.array([1, 4, 3, 2], np.float32), np.array([wrong, 1])
    assert run(wz.sample, logits, temperature=0, repetition_penalty=2.0, history=history) == 2
