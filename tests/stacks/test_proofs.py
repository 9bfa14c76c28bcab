"""Code that has transformers' names, and computes something a little different, is not replaced."""

import pytest
import torch
import transformers
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from wootz.torch import forms, layers, rebinding, recurrent, rotary


def like(kind, forward):
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def normed(x, eps):
    return x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.weight * normed(x.float(), 1e-6).to(x.dtype), layers.llama_norm),
        (lambda m, x: (m.weight * normed(x.float(), 1e-6)).to(x.dtype), layers.plain_norm),
        (lambda m, x: ((1 + m.weight.float()) * normed(x.float(), 1e-6)).to(x.dtype), layers.gemma_norm),
        (lambda m, x: m.weight * normed(x, 2e-6), None),
        (lambda m, x: m.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6), None),
        (lambda m, x: m.weight * normed(x.clamp(-1e3, 1e3), 1e-6), None),
        (lambda m, x: m.weight * normed(x.unflatten(-1, (2, -1)), 1e-6).flatten(-2), None),
    ],
)
def test_a_norm(forward, expected):
    assert forms.norm_of(like(llama.LlamaRMSNorm, forward)(32)) is expected


@pytest.mark.parametrize(
    ("activation", "limit", "expected"),
    [
        ("silu", 1e30, layers.silu_mlp),
        ("gelu_new", 1e30, layers.gelu_mlp),
        ("gelu", 1e30, None),
        ("silu", 100, None),
    ],
)
def test_an_mlp(activation, limit, expected):
    kind = like(llama.LlamaMLP, lambda m, x: m.down_proj(m.act_fn(m.gate_proj(x)) * m.up_proj(x).clamp(max=limit)))
    mlp = kind(transformers.LlamaConfig(hidden_size=32, intermediate_size=32))
    mlp.act_fn = ACT2FN[activation]
    assert forms.mlp_of(mlp) is expected


def test_rope():
    original = rebinding._plain(llama.apply_rotary_pos_emb)

    def backwards(q, k, cos, sin, unsqueeze_dim=1):
        return original(q, k, cos, -sin, unsqueeze_dim)

    assert rotary.replacement(backwards) is None
    ours, x, (cos, sin) = rotary.replacement(original), torch.randn(1, 2, 3, 8), torch.randn(2, 1, 3, 8)
    torch.testing.assert_close(ours(x, x, cos, sin), original(x, x, cos, sin))  # these tables' halves differ


def test_a_recurrent_function_has_to_write_the_same_state():
    original = rebinding._plain(qwen.causal_conv1d_update)

    def forgetful(x, state, *others, **options):
        return original(x, state.clone(), *others, **options)

    assert recurrent.replacement("causal_conv1d_update", original) is not None
    assert recurrent.replacement("causal_conv1d_update", forgetful) is None
