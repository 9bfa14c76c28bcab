"""The ops' definitions, which judge every backend, against torch and transformers in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from ops import oracles
from torch.testing import assert_close
from transformers.generation import logits_process
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.models.gemma2 import modeling_gemma2 as gemma
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.llama import modeling_llama as llama

import wootz as wz
from wootz.core import philox
from wootz.core.arrays import as_numpy, to_torch, torch_type
from wootz.core.op import OPS
from wootz.ops import sampling
from wootz.testing.checker import table
from wootz.testing.verdict import judge


@pytest.fixture(autouse=True)
def on_reference():
    torch.manual_seed(0)
    with wz.use_backend("reference"), torch.no_grad():
        yield


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same(ours, theirs):
    assert_close(ours, theirs, rtol=1e-11, atol=1e-13)


def for_torch(value):
    if isinstance(value, wz.Weight):
        value = wz.dequantize(value)  # test_weights.py holds that to the formats' own libraries
    if isinstance(value, np.dtype):
        return torch_type(value)
    return to_torch(value.copy()) if isinstance(value, np.ndarray) else value


def as_stored(tensor, dtype):
    """Rounds through float32, as the ops are defined to."""
    narrowed = tensor.float() if tensor.is_floating_point() else tensor
    return as_numpy("the oracle's result", narrowed.to(torch_type(dtype)))


# No library draws from our generator, so `sample` has the two tests at the end instead.
@pytest.mark.parametrize("op", sorted(OPS.keys() - {"sample"}))
def test_the_oracle_lies_within_the_bound_of_every_small_case(op):
    faults, compared = {}, 0
    for name, case in table(op).items():
        if case.small and not case.raises:
            problem = case.make(OPS[op], np.random.default_rng(0)).problem
            theirs = getattr(oracles, op)(**{key: for_torch(value) for key, value in problem.arguments.items()})
            named = zip(problem.outputs.items(), theirs if isinstance(theirs, tuple) else [theirs], strict=True)
            verdict = judge(problem, {key: as_stored(tensor, spec.dtype) for (key, spec), tensor in named})
            compared += verdict.elements
            if verdict.fault:
                faults[name] = verdict.fault
    assert faults == {}
    assert compared


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_norms(axis):
    x, residual = randn(3, 5, 7), randn(3, 5, 7)
    weight = randn(x.shape[axis])

    def theirs(x):
        return F.rms_norm(x.movedim(axis, -1), weight.shape, weight, 1e-3).movedim(-1, axis)

    assert_same(wz.rms_norm(x, weight, axis=axis, eps=1e-3), theirs(x))
    assert_same(wz.add_rms_norm(x, residual, weight, axis=axis, eps=1e-3), (theirs(x + residual), x + residual))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_norms_round_as_llama_and_gemma_do(dtype):
    x, weight = randn(64, 256).to(dtype), randn(256).to(dtype)
    for module, right, wrong in [
        (llama.LlamaRMSNorm(256), {"round_normed": dtype}, {}),
        (gemma.Gemma2RMSNorm(256), {"weight_offset": 1}, {"weight_offset": 1, "round_normed": dtype}),
    ]:
        module.weight.data = weight
        # Their float32 and our float64 part only where a value is next to a tie.
        assert (wz.rms_norm(x, weight, **right) != module(x)).float().mean() < 0.001
        assert (wz.rms_norm(x, weight, **wrong) != module(x)).float().mean() > 0.1


def test_elementwise_and_softmax():
    x, y = 4 * randn(5, 33), randn(5, 33)
    assert_same(wz.silu(x), F.silu(x))
    assert_same(wz.silu_mul(x, y), F.silu(x) * y)
    for form in ("tanh", "none"):
        assert_same(wz.gelu(x, approximate=form), F.gelu(x, approximate=form))
        assert_same(wz.gelu_mul(x, y, approximate=form), F.gelu(x, approximate=form) * y)
    assert_same(wz.add(x, y[0]), x + y[0])
    assert_same(wz.mul(x, 0.1), x * 0.1)
    assert_same(wz.softcap(x, 3.0), 3 * torch.tanh(x / 3))
    for axis in (0, 1):
        assert_same(wz.softmax(x, axis=axis), x.softmax(axis))
        assert_same(wz.log_softmax(x, axis=axis), x.log_softmax(axis))
    for dtype in (torch.float16, torch.bfloat16):
        assert torch.equal(wz.copy(x.float(), out_dtype=dtype), x.float().to(dtype))
    assert torch.equal(wz.argmax(x), x.argmax(-1))


def test_linear_and_embedding():
    x, weight, bias, ids = randn(2, 3, 9), randn(7, 9), randn(7), torch.randint(7, (4, 2))
    assert_same(wz.linear(x, weight, bias), F.linear(x, weight, bias))
    assert_same(wz.embedding(weight, ids), F.embedding(ids, weight))


def test_rope_pairs_as_llama_and_gptj_do():
    x, cos, sin, positions = randn(2, 5, 3, 8), randn(20, 4), randn(20, 4), torch.randint(20, (2, 5))
    halves, _ = llama.apply_rotary_pos_emb(x, x, cos[positions].tile(2), sin[positions].tile(2), unsqueeze_dim=2)
    assert_same(wz.rope(x, cos, sin, positions), halves)
    interleaved = gptj.apply_rotary_pos_emb(x, sin[positions], cos[positions])
    assert_same(wz.rope(x, cos, sin, positions, interleaved=True), interleaved)


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5] * 16, "long_factor": [2.0, 7.0] * 16}
ORIGINAL = {"original_max_position_embeddings": 256, "factor": 8.0}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", **ORIGINAL},
        {"rope_type": "yarn", "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, **ORIGINAL},
        {"rope_type": "yarn", "mscale": 0.7, "mscale_all_dim": 1.0, **ORIGINAL},
        {"rope_type": "yarn", "attention_factor": 1.5, **ORIGINAL},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
        LONGROPE | ORIGINAL,
        LONGROPE | {"factor": 16.0, "original_max_position_embeddings": 128},  # the 200 positions are past it
        LONGROPE | ORIGINAL | {"attention_factor": 1.5},
    ],
)
def test_rope_tables(scaling):
    scaling = scaling | {"rope_theta": 50000.0}
    config = transformers.LlamaConfig(head_dim=64, max_position_embeddings=2048, rope_parameters=dict(scaling))
    assert scaling["rope_type"] in {"default", *ROPE_INIT_FUNCTIONS}
    theirs = llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(200)[None])
    for ours, wanted in zip(wz.rope_tables(64, 200, scaling=scaling), theirs, strict=True):
        # Their angles are float32.
        assert_close(torch.from_numpy(ours), wanted[0, :, :32], rtol=0, atol=5e-5)


def sdpa(q, k, v, visible, **options):
    heads_first = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True, **options).transpose(1, 2)


def test_attention():
    q, k, v = randn(2, 4, 6, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8)
    everything, mask = torch.ones(4, 9, dtype=torch.bool), torch.rand(2, 6, 4, 9) < 0.6
    assert_same(wz.attention(q, k, v, scale=0.3), sdpa(q, k, v, None, scale=0.3))
    assert_same(wz.attention(q, k, v, mask=mask), sdpa(q, k, v, mask))
    assert_same(wz.attention(q, k, v, causal=True), sdpa(q, k, v, everything.tril(5)))
    assert_same(wz.attention(q, k, v, causal=True, window=3), sdpa(q, k, v, everything.tril(5).triu(3)))
    shorter = torch.stack([everything.tril(5), everything.tril(2)])[:, None]
    assert_same(wz.attention(q, k, v, causal=True, kv_lens=[9, 6]), sdpa(q, k, v, shorter))


def test_attention_caps_scores_as_gemma_does():
    q, k, v = 3 * randn(2, 4, 6, 8), randn(2, 9, 2, 8), randn(2, 9, 2, 8)
    module = torch.nn.Module().eval()
    module.num_key_value_groups, module.head_dim = 3, 8
    theirs, _ = gemma.eager_attention_forward(module, *(t.transpose(1, 2) for t in (q, k, v)), None, softcap=2.0)
    assert_close(wz.attention(q, k, v, softcap=2.0), theirs, rtol=0, atol=1e-6)  # their softmax is float32


def test_paged_attention_is_attention_over_what_was_written():
    k, v, q = randn(12, 2, 8), randn(12, 2, 8), randn(4, 4, 8)
    caches, pages = torch.full((2, 5, 4, 2, 8), torch.nan, dtype=torch.float64), [[3, 0], [4, 1]]
    wz.write_kv(k, v, *caches, [12, 13, 14, 15, 0, 1, 2, 16, 17, 18, 19, 4])
    first = sdpa(q[None, :3], k[None, :7], v[None, :7], torch.ones(3, 7, dtype=torch.bool).tril(4))
    second = sdpa(q[None, 3:], k[None, 7:], v[None, 7:], None)
    assert_same(wz.paged_attention(q, *caches, pages, [7, 5], [3, 1]), torch.cat([first[0], second[0]]))


def test_sampling_weights_are_those_of_transformers_processors():
    logits, history = 2 * randn(1, 500), torch.randint(500, (1, 300))
    steps = [
        ("repetition_penalty", 1.3, logits_process.RepetitionPenaltyLogitsProcessor),
        ("temperature", 0.8, logits_process.TemperatureLogitsWarper),
        ("top_k", 100, logits_process.TopKLogitsWarper),
        ("top_p", 0.9, logits_process.TopPLogitsWarper),
        ("min_p", 0.1, logits_process.MinPLogitsWarper),
    ]
    theirs, settings = logits.clone(), {}
    for name, value, processor in steps:
        before, theirs, settings[name] = theirs, processor(value)(history, theirs.clone()), value
        assert not torch.equal(theirs, before)
        ours = sampling.weights(logits[0].numpy(), history=history[0].numpy(), **settings)
        np.testing.assert_allclose(ours / ours.sum(), theirs[0].softmax(0), rtol=1e-11)


def test_philox_gives_its_published_answers():
    """The first words of the known-answer vectors of Random123."""
    assert philox.uniform(0, 0, 0) * 2**32 == 0x6627E8D5
    assert philox.uniform(-1, -1, -1) * 2**32 == 0x408F276D
    assert philox.uniform(0x299F31D0_A4093822, 0x85A308D3_243F6A88, 0x03707344_13198A2E) * 2**32 == 0xD16CFE09
