"""Paths of CUDA's attention that the checker's small cases do not reach: many steps, jobs and splits, wild inputs."""

import numpy as np
import pytest
from gpu.samples import assert_right, normal, run, there

import wootz as wz
from wootz.backends.cuda.kernels import attention_jobs
from wootz.core.device import open_device

DTYPES = ["float16", "bfloat16"]


@pytest.fixture(autouse=True)
def _tensor_cores(is_emulated):
    if not open_device("cuda").traits.has_tensor_cores:
        pytest.skip("this GPU has none")


@pytest.fixture(params=["flash", "hopper_flash"])
def flash(request):
    """The name of the kernel that takes many queries."""
    request.getfixturevalue("ampere" if request.param == "flash" else "hopper")
    return request.param


@pytest.fixture
def processors(monkeypatch):
    """Plans calls as for a GPU with so many."""
    device = open_device("cuda")
    return lambda count: monkeypatch.setattr(device, "traits", device.traits._replace(processors=count))


def names(kernels):
    return [kernel.name for kernel in kernels if kernel.file != "transfer"]


@pytest.mark.parametrize(("dim", "dtype"), [(64, "float16"), (80, "bfloat16"), (128, "bfloat16"), (256, "float16")])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "window": 70, "softcap": 4.0},
        {"causal": True, "kv_lens": np.array([10]), "scale": -0.1},
        {"mask": np.random.default_rng(0).random((3, 25, 150)) < 0.3},
        {"mask": np.arange(150) // 64 != 1},
    ],
    ids=" ".join,
)
def test_flash_attention(ampere, launched, dtype, dim, options):
    q, k, v = normal((1, 25, 3, dim), dtype), *normal((2, 1, 150, 1, dim), dtype, 1)
    assert_right(wz.attention, q, k, v, **options)
    assert names(launched) == ["flash"]


@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_a_block_takes_many_jobs_of_many_steps(flash, processors, launched, dim, value_dim):
    processors(2)
    q, k, v = (normal((2, *shape), "float16", len(shape)) for shape in ((50, 3, dim), (420, 1, dim), (420, 1, 256)))
    options = {"kv_lens": np.array([420, 3]), "window": 270, "sinks": normal(3), "return_lse": True}
    assert_right(wz.attention, q, k[:, ::-1], v[..., :value_dim], causal=True, **options)
    assert names(launched) == [flash]


def test_paged_flash_attention_skips_what_it_cannot_see(flash, launched):
    q, caches = normal((50, 4, 64), "float16"), normal((2, 9, 48, 2, 64), "float16", 1)
    table = np.array([[-1, 10**6, 4, 1, 7], [2, -1, -1, -1, -1]])
    assert_right(wz.paged_attention, q, *caches, table, np.array([230, 7]), np.array([40, 7]), window=90)
    assert names(launched) == [flash]
    lost = run(wz.paged_attention, q, *caches, table, np.array([230, 50]), np.array([40, 7]), window=90)
    assert np.flatnonzero(np.isnan(lost).any((1, 2))).tolist() == [45, 46]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wild", [np.nan, np.inf])
@pytest.mark.parametrize("queries", [14, 20])
def test_a_wild_value_reaches_only_the_queries_that_see_it(flash, queries, dtype, wild):
    q, k, v = normal((3, 1, queries, 1, 64), dtype)
    v[0, 12, 0, 37] = wild
    expected = np.zeros(q.shape, bool)
    expected[0, 12:, 0, 37] = True
    np.testing.assert_array_equal(~np.isfinite(run(wz.attention, q, k, v, causal=True)), expected)
    assert_right(wz.attention, q, k, v, causal=True)


@pytest.mark.parametrize("huge", [np.s_[:], np.s_[:128]], ids=["all", "the first"])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_in_the_billions(flash, sign, huge):
    q, k, v = normal((1, 20, 1, 64), "float16"), *normal((2, 1, 150, 1, 64), "float16", 1)
    q[..., 0], k[..., 0] = np.linspace(5e4, 6e4, 20)[:, None], 0
    k[0, huge, 0, 0] = sign * np.linspace(3e4, 6e4, 150)[huge]
    assert np.isfinite(run(wz.attention, q, k, v, scale=1.0)).all()
    assert_right(wz.attention, q, k, v, scale=1.0)


def _cache(kind, pages, dim):
    """The operands of a cache with pages of 24 tokens."""
    k, v = normal((2, pages, 24, 1, dim), "float32" if kind == "float32" else "float16", 1)
    if kind == "int8":
        scales = dict(zip(("k_scales", "v_scales"), np.exp(normal((2, pages, 24, 1, 2))) / 99, strict=True))
        return {"k_cache": (25 * k).astype(np.int8), "v_cache": (25 * v).astype(np.int8), **scales}
    return {"k_cache": k, "v_cache": v}


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("kind", "dim", "kernel"),
    [
        ("float16", 128, "tensor_decode"),
        ("float16", 256, "tensor_decode"),
        ("int8", 64, "tensor_decode"),
        ("int8", 256, "tensor_decode"),
        ("float32", 16, "decode"),
        ("float32", 264, "prefill"),
    ],
)
def test_a_graph_of_one_launch_follows_the_lengths(monkeypatch, processors, launched, kind, dim, kernel, steps):
    processors(24)
    monkeypatch.setattr(attention_jobs, "_MOST_JOINED", 0 if steps == 2 else 1 << 30)
    q, table = normal((4, 3, dim), "float32" if kind == "float32" else "float16"), np.arange(48).reshape(2, 24)[:, ::-1]
    lengths = {"kv_lens": np.array([1, 1]), "q_lens": np.array([1, 2])}
    fixed = {"q": q, "page_table": table.copy(), "sinks": normal(3), "return_lse": True, **_cache(kind, 48, dim)}
    operands = {name: there(value) for name, value in (fixed | lengths).items()}
    wz.paged_attention(**operands)
    assert names(launched) == [kernel]
    with wz.capture() as graph:
        results = wz.paged_attention(**operands)
    for keys in ([570, 2], [100, 193]):
        wz.copy(np.array(keys), out=operands["kv_lens"])
        replays = [(graph.replay(), [wz.to_numpy(part).tobytes() for part in results]) for _ in range(2)]
        assert replays[0] == replays[1]
        wz.testing.assert_matches("paged_attention", results, **fixed | lengths | {"kv_lens": np.array(keys)})


@pytest.mark.parametrize("kind", ["float16", "int8"])
def test_a_page_out_of_range_spoils_only_its_sequence(kind):
    q, table = normal((2, 3, 64), "float16"), np.array([[0, 1, 2], [3, 2**40, 1]])
    out = run(wz.paged_attention, q, page_table=table, kv_lens=np.array([70, 70]), **_cache(kind, 4, 64))
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1]).all()


@pytest.mark.parametrize("start", [0, 64])
def test_values_that_are_a_view_of_the_keys(launched, start):
    q, k = normal((1, 2, 20, 576), "float16"), normal((1, 70, 1, 576), "float16", 1)
    keys = there(k)
    out = wz.attention(there(q), keys, keys[..., start : start + 512], causal=True)
    wz.testing.assert_matches("attention", out, q, k, k[..., start : start + 512], causal=True)
    assert names(launched) == ["tensor_decode"]


def test_more_sequences_than_two_rounds_of_lanes():
    q_lens = np.zeros(1100, int)
    q_lens[[0, 34, 35, 700, 1099]] = 2, 1, 9, 3, 1
    q, caches = normal((18, 2, 64), "float16"), normal((2, 5, 16, 1, 64), "float16", 1)
    assert_right(wz.paged_attention, q, *caches, np.arange(1100)[:, None] % 5, q_lens + 4, q_lens)
