"""Each op as torch and transformers compute it, in float64. Nothing here imports wootz.

An oracle has its op's name, and takes every input as a tensor and every option by name. It returns what the op
writes: its outputs, and then the inputs that it updates.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers import masking_utils
from transformers.models.gemma2 import modeling_gemma2 as gemma
from transformers.models.gptj import modeling_gptj as gptj
from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen


def rms_norm(x, weight, eps, axis, weight_offset, round_normed):
    rows = x.double().movedim(axis, -1)
    normed = F.rms_norm(rows, rows.shape[-1:], eps=eps)
    if round_normed is not None:
        normed = normed.float().to(round_normed).double()
    if weight is not None:
        normed = normed * (weight.double() + weight_offset)
    return normed.movedim(-1, axis)


def add_rms_norm(x, residual, **rest):
    summed = (x.float() + residual.float()).to(residual.dtype)
    return rms_norm(summed, **rest), summed


def silu(x):
    return F.silu(x.double())


def gelu(x, approximate):
    return F.gelu(x.double(), approximate=approximate)


def silu_mul(gate, up, alpha, limit, up_offset):
    if limit is not None:
        gate, up = gate.double().clamp(max=limit), up.double().clamp(-limit, limit)
    return silu(alpha * gate.double()) / alpha * (up.double() + up_offset)


def gelu_mul(gate, up, approximate):
    return gelu(gate, approximate) * up.double()


def sigmoid(x):
    return x.double().sigmoid()


def sigmoid_mul(gate, up):
    return sigmoid(gate) * up.double()


def softplus(x):
    return F.softplus(x.double(), threshold=100)


def relu(x, squared):
    return F.relu(x.double()) ** (2 if squared else 1)


def layer_norm(x, weight, bias, eps):
    return F.layer_norm(
        x.double(), x.shape[-1:], *(each if each is None else each.double() for each in (weight, bias)), eps
    )


def add(a, b):
    return a.float() + b.float()


def mul(a, b):
    return a.float() * b.float()


def softcap(x, cap):
    return torch.tanh(x.double() / cap) * cap


def copy(x):
    return x


def softmax(x, axis):
    return x.double().softmax(axis)


def log_softmax(x, axis):
    return x.double().log_softmax(axis)


def argmax(logits):
    return logits.double().masked_fill(logits.isnan(), -torch.inf).argmax(-1)


def linear(x, weight, bias, activations):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double())


def route(logits, bias, top_k, score, normalize, groups, top_groups, scale):
    scores = logits.double().softmax(-1) if score == "softmax" else logits.double().sigmoid()
    keys = scores if bias is None else scores + bias.double()
    if top_groups is not None:
        runs = keys.unflatten(-1, (groups, -1))
        best = runs.topk(2).values.sum(-1).argsort(descending=True, stable=True)[..., :top_groups]
        is_kept = torch.zeros(runs.shape[:-1], dtype=torch.bool).scatter(-1, best, True)
        keys = runs.masked_fill(~is_kept[..., None], -torch.inf).flatten(-2)
    ids = keys.argsort(descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, ids)
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    return ids, (weights * scale).masked_fill(logits.isnan().any(-1, keepdim=True), torch.nan)


def expert_linear(x, weight, ids, bias, activations):
    rows = x if x.ndim == 3 else x[:, None].expand(-1, ids.shape[1], -1)
    y = torch.einsum("tkc,tknc->tkn", rows.double(), weight.double()[ids])
    return (y if bias is None else y + bias.double()[ids]).masked_fill(ids[..., None] < 0, 0)


def weighted_sum(x, weights):
    return torch.einsum("tkn,tk->tn", x.double(), weights.double())


def embedding(table, ids):
    return F.embedding(ids, table)


def rope(x, cos, sin, positions, interleaved):
    # transformers wants [batch, tokens, heads, channels], and leaves it to the model to set other channels aside.
    tokens, rotary_dim = x.double().unsqueeze(0).flatten(0, -3)[None], 2 * cos.shape[1]
    cos, sin = (table.double()[positions.expand(x.shape[:-2]).flatten()][None] for table in (cos, sin))
    turning, passing = tokens[..., :rotary_dim], tokens[..., rotary_dim:]
    if interleaved:
        turned = gptj.apply_rotary_pos_emb(turning, sin, cos)
    else:
        turned, _ = llama.apply_rotary_pos_emb(turning, turning, cos.tile(2), sin.tile(2), unsqueeze_dim=2)
    return torch.cat([turned, passing], -1).reshape(x.shape)


def _by_sequence(like, state, q_lens, slots, advance):
    """Calls `advance(rows, state[1, ...])`, which updates that state and returns the rows' outputs."""
    count = len(next(each for each in (q_lens, slots, like) if each is not None))
    out, state, start = torch.zeros(like.shape, dtype=torch.float64), state.double(), 0
    for i in range(count):
        length, slot = 1 if q_lens is None else int(q_lens[i]), i if slots is None else int(slots[i])
        if length:
            out[start : start + length] = advance(slice(start, start + length), state[slot : slot + 1])
        start += length
    return out, state


def causal_conv1d(x, weight, state, bias, q_lens, slots, activation):
    def advance(rows, own):
        arguments = weight.double(), None if bias is None else bias.double(), activation
        if weight.shape[1] == 1:  # which leaves no state
            return qwen.causal_conv1d_fn(x[rows].double().T[None], *arguments)[0].T
        return qwen.causal_conv1d_update(x[rows].double().T[None], own.transpose(1, 2), *arguments)[0].T

    return _by_sequence(x, state, q_lens, slots, advance)


def gated_delta_rule(q, k, v, g, beta, state, q_lens, slots, scale, normalize):
    def advance(rows, own):  # transformers computes this one in float32, whatever it is given
        inputs = (each[None, rows].float() for each in (q, k, v, g, beta))
        out, own[...] = qwen.torch_recurrent_gated_delta_rule(*inputs, own, True, normalize)
        return out[0].double() * (1 if scale is None else scale * q.shape[-1] ** 0.5)

    return _by_sequence(v, state, q_lens, slots, advance)


def ssm_scan(x, dt, a, b, c, state, d, q_lens, slots):
    def step(t, own):
        x_t, dt_t, b_t, c_t = (each[None, t].double() for each in (x, dt, b, c))
        skip = None if d is None else d.double()[:, None]
        return granite.mamba2_selective_state_update(own, x_t, dt_t[..., None], a[:, None, None], b_t, c_t, skip)

    return _by_sequence(
        x, state, q_lens, slots, lambda rows, own: torch.cat([step(t, own) for t in range(len(x))[rows]])
    )


def _attend(q, k, v, mask, sinks, causal, scale, window, softcap):
    """Computes the result and the lse of one sequence, of q[Tq, Hq, D] over k and v[Tk, Hkv, D or Dv]."""
    visible = torch.ones(q.shape[1], len(q), len(k), dtype=torch.bool)
    if mask is not None:
        visible &= mask[..., : len(k)]
    if causal:
        rule = masking_utils.causal_mask_function
        if window is not None:
            rule = masking_utils.sliding_window_causal_mask_function(window)
        visible &= rule(None, None, torch.arange(len(k) - len(q), len(k))[:, None], torch.arange(len(k)))
    keys = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = torch.einsum("qhd,khd->hqk", q.double(), keys) * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
    lse = scores.masked_fill(~visible, -torch.inf).logsumexp(-1).T
    out = _softmax_times_values(q, k, v, visible, scale, softcap)
    if sinks is None:
        return out, lse
    with_sink = torch.logaddexp(lse, sinks.double())
    return out * torch.where(with_sink == -torch.inf, 0, (lse - with_sink).exp())[..., None], with_sink


def _softmax_times_values(q, k, v, visible, scale, softcap):
    if len(q) > 1 and not all(x[visible.flatten(0, 1).any(0)].isfinite().all() for x in (k, v)):
        alone = (_softmax_times_values(q[[t]], k, v, visible[:, [t]], scale, softcap) for t in range(len(q)))
        return torch.cat(list(alone))
    # torch multiplies even a hidden value by its weight of 0, so a NaN there has to go first.
    seen = visible.flatten(0, 1).any(0)
    if not seen.any():
        return torch.zeros(*q.shape[:2], v.shape[-1], dtype=torch.float64)
    q, k, v = (tensor.double().transpose(0, 1)[None] for tensor in (q, k[seen], v[seen]))
    visible = visible[..., seen]
    if softcap is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)
    layer = SimpleNamespace(num_key_value_groups=q.shape[1] // k.shape[1], head_dim=q.shape[-1], training=False)
    bias = torch.where(visible, 0.0, -torch.inf)[None]
    out, _ = gemma.eager_attention_forward(layer, q, k, v, bias, scaling=scale, softcap=softcap)
    return out[0].masked_fill(~visible.any(-1).T[..., None], 0)


def _empty(q, v):
    out = torch.zeros(*q.shape[:-1], v.shape[-1], dtype=torch.float64)
    return out, torch.full(q.shape[:-1], -torch.inf, dtype=torch.float64)


def attention(q, k, v, kv_lens, mask, return_lse, **options):
    out, lse = _empty(q, v)
    for b in range(len(q)):
        keys = k.shape[1] if kv_lens is None else kv_lens[b]
        own_mask = None if mask is None else mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1])[b]
        out[b], lse[b] = _attend(q[b], k[b, :keys], v[b, :keys], own_mask, **options)
    return (out, lse) if return_lse else out


def _dequantized(cache, scales):
    if scales is None:
        return cache
    return (cache.unflatten(-1, (scales.shape[-1], -1)) * scales.double()[..., None]).flatten(-2)


def paged_attention(q, k_cache, v_cache, page_table, kv_lens, q_lens, k_scales, v_scales, return_lse, **options):
    (out, lse), start = _empty(q, v_cache), 0
    caches = _dequantized(k_cache, k_scales), _dequantized(v_cache, v_scales)
    for b, pages in enumerate(page_table.clamp(0, len(k_cache) - 1)):  # an entry that no query sees may be invalid
        k, v = (cache[pages].flatten(0, 1)[: kv_lens[b]] for cache in caches)
        stop = start + (1 if q_lens is None else int(q_lens[b]))
        out[start:stop], lse[start:stop] = _attend(q[start:stop], k, v, None, **options)
        start = stop
    return (out, lse) if return_lse else out


def merge_attention(out_a, lse_a, out_b, lse_b):
    logs, outs = torch.stack([lse_a.double(), lse_b.double()]), torch.stack([out_a.double(), out_b.double()])
    terms = (logs.softmax(0)[..., None] * outs).masked_fill(logs[..., None] == -torch.inf, 0)
    return terms.sum(0), logs.logsumexp(0)


def write_kv(k, v, k_cache, v_cache, slots, k_scales, v_scales):
    def written(array, new):
        flat = array.flatten(0, 1).clone()
        for slot, row in zip(slots.tolist(), new, strict=True):
            if slot >= 0:
                flat[slot] = row
        return flat.view_as(array)

    caches, all_scales = [], []
    for new, cache, scales in ((k, k_cache, k_scales), (v, v_cache, v_scales)):
        if scales is not None:
            runs = new.float().unflatten(-1, (scales.shape[-1], -1))
            step = runs.abs().amax(-1) / 127
            new = (runs / step[..., None]).nan_to_num(0, 0, 0).round().clamp(-127, 127).flatten(-2)
            all_scales.append(written(scales, step))
        caches.append(written(cache, new))
    return (*caches, *all_scales)
