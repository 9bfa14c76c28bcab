"""Three right float32 implementations of every op, which share no code with the reference.

They differ in the order of their sums and in their formulas. Each step is a method, so that a subclass can
get just that step wrong.
"""

import math

import numpy as np
import torch

import wootz as wz

F = np.float32


def f32(array):
    return np.asarray(array, F)


class Plain:
    """Textbook formulas, with NumPy's pairwise sums and BLAS."""

    def sum(self, x):
        return x.sum(-1, keepdims=True)

    def dot(self, a, b):
        """a[M, K] @ b[N, K].T"""
        return a @ b.T

    def exp(self, x):
        return np.exp(x)

    def round(self, y, dtype):
        return f32(y).astype(dtype)

    def emit(self, y, dtype, out):
        if out is None:
            return self.round(y, dtype)
        out[...] = self.round(y, out.dtype)
        return out

    # Norms

    def normalize(self, x, eps):
        return x / np.sqrt(self.sum(x * x) / F(x.shape[-1]) + F(eps))

    def weigh(self, y, weight, offset, round_normed):
        y = y if round_normed is None else f32(self.round(y, round_normed))
        return y * (weight + F(offset))

    def rms_norm(self, x, weight=None, *, eps, axis, weight_offset, round_normed=None, out_dtype=None, out=None):
        y = self.normalize(np.moveaxis(f32(x), axis, -1), eps)
        y = y if weight is None else self.weigh(y, f32(weight), weight_offset, round_normed)
        return self.emit(np.moveaxis(y, -1, axis), out_dtype or x.dtype, out)

    def stream(self, x, residual):
        """What is normalized, and what is stored as the sum."""
        summed = self.round(f32(x) + f32(residual), residual.dtype)
        return summed, summed

    def add_rms_norm(
        self,
        x,
        residual,
        weight=None,
        *,
        eps,
        axis,
        weight_offset,
        round_normed=None,
        out_dtype=None,
        sum_out=None,
        out=None,
    ):
        source, summed = self.stream(x, residual)
        options = {"eps": eps, "axis": axis, "weight_offset": weight_offset, "round_normed": round_normed}
        normed = self.rms_norm(source, weight, **options, out_dtype=out_dtype or x.dtype, out=out)
        return normed, self.emit(summed, residual.dtype, sum_out)

    def standardize(self, x, eps):
        return self.normalize(x - self.sum(x) / F(x.shape[-1]), eps)

    def layer_norm(self, x, weight=None, bias=None, *, eps, out_dtype=None, out=None):
        y = self.standardize(f32(x), eps) * f32(1 if weight is None else weight) + f32(0 if bias is None else bias)
        return self.emit(y, out_dtype or x.dtype, out)

    # Element-wise

    def swish(self, x):
        return x / (1 + self.exp(-x))

    def phi(self, x, approximate):
        """The normal distribution function."""
        if approximate == "tanh":
            return (1 + np.tanh(F(math.sqrt(2 / math.pi)) * (x + F(0.044715) * x * x * x))) / 2
        return (1 + torch.erf(torch.tensor(x * F(0.5**0.5))).numpy()) / 2

    def cap(self, x, cap):
        return F(cap) * np.tanh(x / F(cap))

    def gate(self, activated, up):
        return activated * f32(up)

    def silu(self, x, *, out=None):
        return self.emit(self.swish(f32(x)), x.dtype, out)

    def gelu(self, x, *, approximate, out=None):
        return self.emit(f32(x) * self.phi(f32(x), approximate), x.dtype, out)

    def clamp(self, gate, up, limit):
        return np.minimum(gate, F(limit)), np.clip(up, -F(limit), F(limit))

    def silu_mul(self, gate, up, *, alpha, limit=None, up_offset, out=None):
        g, up = (f32(gate), up) if limit is None else self.clamp(f32(gate), f32(up), limit)
        activated = self.swish(g) if alpha == 1 else g / (1 + self.exp(-F(alpha) * g))
        return self.emit(self.gate(activated, f32(up) + F(up_offset) if up_offset else up), gate.dtype, out)

    def gelu_mul(self, gate, up, *, approximate, out=None):
        return self.emit(self.gate(f32(gate) * self.phi(f32(gate), approximate), up), gate.dtype, out)

    def softcap(self, x, cap, *, out=None):
        return self.emit(self.cap(f32(x), cap), x.dtype, out)

    def logistic(self, x):
        return 1 / (1 + self.exp(-x))

    def sigmoid(self, x, *, out=None):
        return self.emit(self.logistic(f32(x)), x.dtype, out)

    def sigmoid_mul(self, gate, up, *, out=None):
        return self.emit(self.gate(self.logistic(f32(gate)), up), up.dtype, out)

    def softplus(self, x, *, out=None):
        return self.emit(np.maximum(f32(x), 0) + np.log1p(self.exp(-np.abs(f32(x)))), x.dtype, out)

    def relu(self, x, *, squared, out=None):
        return self.emit(np.maximum(f32(x), 0) ** (2 if squared else 1), x.dtype, out)

    def add(self, a, b, *, out=None):
        return self.emit(f32(a) + f32(b), a.dtype, out)

    def mul(self, a, b, *, out=None):
        return self.emit(f32(a) * f32(b), a.dtype, out)

    def copy(self, x, *, out_dtype=None, out=None):
        if x.dtype.kind != "i":
            return self.emit(x, out_dtype or x.dtype, out)
        out = np.empty_like(x) if out is None else out
        out[...] = x
        return out

    def peak(self, x):
        return x.max(-1, keepdims=True)

    def probabilities(self, x):
        e = self.exp(x - self.peak(x))
        return e / self.sum(e)

    def log_probabilities(self, x):
        shifted = x - self.peak(x)
        return shifted - np.log(self.sum(self.exp(shifted)))

    def softmax(self, x, *, axis, out=None):
        return self.emit(self.probabilities(f32(x).swapaxes(axis, -1)).swapaxes(axis, -1), x.dtype, out)

    def log_softmax(self, x, *, axis, out=None):
        return self.emit(self.log_probabilities(f32(x).swapaxes(axis, -1)).swapaxes(axis, -1), x.dtype, out)

    # Weights

    def matrix(self, weight):
        return wz.dequantize(weight) if isinstance(weight, wz.Weight) else f32(weight)

    def operands(self, x, weight, activations):
        """x[M, K] and the matrix, as they are multiplied."""
        return f32(x), self.matrix(weight)

    def add_bias(self, y, bias):
        return y + f32(bias)

    def linear(self, x, weight: wz.Weight, bias=None, *, activations, out_dtype=None, out=None):
        y = self.dot(*self.operands(x.reshape(-1, x.shape[-1]), weight, activations))
        y = y if bias is None else self.add_bias(y, bias)
        return self.emit(y.reshape(x.shape[:-1] + weight.shape[:1]), out_dtype or x.dtype, out)

    def embedding(self, table: wz.Weight, ids, *, out_dtype=None, out=None):
        own_type = table.dtype if isinstance(table, np.ndarray) else F if is_quantized(table) else table.format
        return self.emit(self.matrix(table)[ids], out_dtype or own_type, out)

    # Experts

    def best_first(self, keys):
        return np.argsort(-keys, axis=-1, kind="stable")

    def group_scores(self, runs):
        return np.sort(runs)[..., -2:].sum(-1)

    def chosen_scores(self, scores, keys, ids):
        return np.take_along_axis(scores, ids, -1)

    def route(
        self, logits, top_k, *, score, normalize, bias=None, groups, top_groups=None, scale, ids=None, weights=None
    ):
        scores = self.probabilities(f32(logits)) if score == "softmax" else 1 / (1 + self.exp(-f32(logits)))
        keys = scores if bias is None else scores + f32(bias)
        if top_groups is not None:
            places = self.best_first(self.group_scores(keys.reshape(*keys.shape[:-1], groups, -1))).argsort(-1)
            keys = np.where(places.repeat(keys.shape[-1] // groups, -1) < top_groups, keys, -np.inf)
        best = self.best_first(keys)[..., :top_k].astype(np.int32)
        y = self.chosen_scores(scores, keys, best)
        y = (y / self.sum(y) if normalize else y) * F(scale)
        y = np.where(np.isnan(f32(logits)).any(-1, keepdims=True), np.nan, y)
        return self.copy(best, out=ids), self.emit(y, F, weights)

    def rows_of_slots(self, rows, ids):
        return rows.repeat(ids.size // max(1, len(rows)), 0)

    def has_expert(self, ids, expert, experts):
        return ids == expert

    def expert_linear(self, x, weight: wz.Weight, ids, bias=None, *, activations, out_dtype=None, out=None):
        rows, matrices = self.operands(x.reshape(-1, x.shape[-1]), weight, activations)
        rows, y = self.rows_of_slots(rows, ids), np.zeros((ids.size, weight.shape[1]), F)
        for expert, matrix in enumerate(matrices):
            if (own := self.has_expert(ids.ravel(), expert, len(matrices))).any():
                y[own] = self.dot(rows[own], matrix)
                y[own] = y[own] if bias is None else self.add_bias(y[own], bias[expert])
        return self.emit(y.reshape(*ids.shape, weight.shape[1]), out_dtype or x.dtype, out)

    def term(self, x, weight):
        return f32(x) * f32(weight)

    def weighted_sum(self, x, weights, *, out_dtype=None, out=None):
        y = np.zeros((len(x), x.shape[2]), F)
        for j in range(x.shape[1]):
            y += self.term(x[:, j], weights[:, j, None])
        return self.emit(y, out_dtype or x.dtype, out)

    # Attention

    def angles(self, table, positions):
        return f32(table[positions])[..., None, :]

    def rope(self, x, cos, sin, positions, *, interleaved, out=None):
        pair = np.arange(cos.shape[1])
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + len(pair))
        y, c, s = np.array(x, F), self.angles(cos, positions), self.angles(sin, positions)
        a, b = y[..., first], y[..., second]
        y[..., first], y[..., second] = a * c - b * s, a * s + b * c
        return self.emit(y, x.dtype, out)

    def visible(self, queries, keys, causal, window):
        seen = np.tri(queries, keys, keys - queries, bool) if causal else np.ones((queries, keys), bool)
        return seen if window is None else seen & ~np.tri(queries, keys, keys - queries - window, bool)

    def kv_head(self, head, heads, kv_heads):
        return head * kv_heads // heads

    def mix(self, scores, v, dtype):
        """softmax(scores) @ v, for queries that see a key."""
        return self.dot(self.probabilities(scores), v.T)

    def with_sink(self, scores, v, sink):
        """A sink is one more key, whose value is zero."""
        return np.pad(scores, ((0, 0), (0, 1)), constant_values=sink), np.pad(v, ((0, 1), (0, 0)))

    def log_denominator(self, scores):
        return (self.peak(scores) + np.log(self.sum(self.exp(scores - self.peak(scores)))))[:, 0]

    def attend(self, q, k, v, mask, sinks, causal, scale, window, softcap):
        """The result and the lse of one sequence."""
        queries, heads, dim = q.shape
        (y, lse), (k, v) = self.unattended(q, v), (f32(k), f32(v))
        seen = np.broadcast_to(self.visible(queries, len(k), causal, window) & mask, (heads, queries, len(k)))
        for head in range(heads):
            kv, sink = self.kv_head(head, heads, k.shape[1]), F(-np.inf if sinks is None else sinks[head])
            if (rows := seen[head].any(-1) | (sink != -np.inf)).any():
                scores = self.dot(f32(q[rows, head]), k[:, kv]) * F(dim**-0.5 if scale is None else scale)
                scores = scores if softcap is None else self.cap(scores, softcap)
                spoiled = np.isnan(v[:, kv])  # a weight of 0 would not keep these out
                scores, values = np.where(seen[head, rows], scores, F(-np.inf)), np.where(spoiled, 0, v[:, kv])
                scores, values = (scores, values) if sink == -np.inf else self.with_sink(scores, values, sink)
                y[rows, head], lse[rows, head] = self.mix(scores, values, q.dtype), self.log_denominator(scores)
                if spoiled.any():
                    y[:, head][seen[head] @ spoiled] = np.nan
        return y, lse

    def unattended(self, q, v):
        return np.zeros((*q.shape[:-1], v.shape[-1]), F), np.full(q.shape[:-1], -np.inf, F)

    def attention(
        self,
        q,
        k,
        v,
        *,
        causal,
        scale=None,
        kv_lens=None,
        window=None,
        softcap=None,
        mask=None,
        sinks=None,
        return_lse=False,
        out=None,
        lse=None,
    ):
        batch, queries, heads, _ = q.shape
        mask = np.broadcast_to(True if mask is None else mask, (batch, heads, queries, k.shape[1]))
        (y, logs), options = self.unattended(q, v), (sinks, causal, scale, window, softcap)
        for b, n in enumerate([k.shape[1]] * batch if kv_lens is None else kv_lens):
            y[b], logs[b] = self.attend(q[b], k[b, :n], v[b, :n], mask[b, ..., :n], *options)
        return (self.emit(y, q.dtype, out), self.emit(logs, F, lse)) if return_lse else self.emit(y, q.dtype, out)

    def gather(self, cache, pages, start, stop):
        """Keys `start` to `stop` of the sequence on these pages."""
        page, offset = np.divmod(np.arange(start, stop), cache.shape[1])
        return cache[pages[page], offset]

    def dequantize(self, codes, scales):
        return f32(codes) * scales.repeat(codes.shape[-1] // scales.shape[-1], -1)

    def paged_attention(
        self,
        q,
        k_cache,
        v_cache,
        page_table,
        kv_lens,
        q_lens=None,
        *,
        causal,
        scale=None,
        window=None,
        softcap=None,
        sinks=None,
        return_lse=False,
        k_scales=None,
        v_scales=None,
        out=None,
        lse=None,
    ):
        (y, logs), end = self.unattended(q, v_cache), 0
        k_cache = k_cache if k_scales is None else self.dequantize(k_cache, k_scales)
        v_cache = v_cache if v_scales is None else self.dequantize(v_cache, v_scales)
        for pages, n, count in zip(page_table, kv_lens, [1] * len(kv_lens) if q_lens is None else q_lens, strict=True):
            start = n if count == 0 else 0 if window is None else max(0, n - count - window + 1)
            k, v = (self.gather(cache, pages, start, n) for cache in (k_cache, v_cache))
            rows, end = np.s_[end : end + count], end + count
            y[rows], logs[rows] = self.attend(q[rows], k, v, True, sinks, causal, scale, window, softcap)
        return (self.emit(y, q.dtype, out), self.emit(logs, F, lse)) if return_lse else self.emit(y, q.dtype, out)

    def merge_attention(self, out_a, lse_a, out_b, lse_b, *, out=None, lse=None):
        logs, outs = np.stack([f32(lse_a), f32(lse_b)], -1), np.stack([f32(out_a), f32(out_b)], -1)
        top = np.maximum(self.peak(logs), np.finfo(F).min)
        total = self.sum(weights := self.exp(logs - top))
        y = self.merge_terms(outs, (weights / total)[..., None, :], logs[..., None, :] == -np.inf).sum(-1)
        return self.emit(y, out_a.dtype, out), self.emit((top + np.log(total))[..., 0], F, lse)

    def merge_terms(self, outs, weights, is_empty):
        return np.where(is_empty, 0, outs * weights)

    def cache_scales(self, runs):
        return np.abs(runs).max(-1) * F(1 / 127)

    def cache_codes(self, runs, scales):
        return np.rint(np.nan_to_num(runs / scales[..., None], posinf=0, neginf=0)).clip(-127, 127)

    def write_kv(self, k, v, k_cache, v_cache, slots, *, k_scales=None, v_scales=None):
        places = np.divmod(slots[slots >= 0], k_cache.shape[1])
        for new, cache, scales in ((k[slots >= 0], k_cache, k_scales), (v[slots >= 0], v_cache, v_scales)):
            if scales is None:
                cache[places] = self.round(new, cache.dtype)
            else:
                runs = f32(new).reshape(*new.shape[:2], scales.shape[-1], new.shape[-1] // scales.shape[-1])
                scales[places] = steps = self.cache_scales(runs)
                cache[places] = self.cache_codes(runs, steps).reshape(new.shape)

    # Recurrent layers

    def tokens(self, rows, q_lens, slots):
        """Each token's row and slot."""
        lengths = np.ones(rows if slots is None else len(slots), int) if q_lens is None else q_lens
        return enumerate(np.repeat(np.arange(len(lengths)) if slots is None else slots, lengths))

    def share(self, x, heads):
        return f32(x).repeat(heads // x.shape[1], 1)

    def causal_conv1d(self, x, weight, state, bias=None, *, q_lens=None, slots=None, activation=None, out=None):
        y = np.zeros(x.shape, F)
        for t, slot in self.tokens(len(x), q_lens, slots):
            window = np.vstack([state[slot], f32(x[t])])
            y[t] = self.sum(window.T * f32(weight))[:, 0] + f32(0 if bias is None else bias)
            state[slot] = window[1:]
        return self.emit(self.swish(y) if activation else y, x.dtype, out)

    def unit(self, x):
        return x / np.sqrt(self.sum(x * x) + F(1e-6))

    def recall(self, s, x):
        return self.sum(s.swapaxes(1, 2) * x[:, None])[..., 0]

    def delta_step(self, s, decay, k, v, beta):
        s = s * decay
        return s + k[..., None] * (beta * (v - self.recall(s, k)))[:, None]

    def gated_delta_rule(self, q, k, v, g, beta, state, *, q_lens=None, slots=None, scale=None, normalize, out=None):
        q, k = (self.share(self.unit(f32(x)) if normalize else x, v.shape[1]) for x in (q, k))
        y, decay = np.zeros(v.shape, F), self.exp(f32(g))[..., None, None]
        for t, slot in self.tokens(len(v), q_lens, slots):
            state[slot] = self.delta_step(state[slot], decay[t], k[t], f32(v[t]), f32(beta[t, :, None]))
            y[t] = self.recall(state[slot], q[t]) * F(q.shape[2] ** -0.5 if scale is None else scale)
        return self.emit(y, v.dtype, out)

    def scan_step(self, s, decay, added):
        return decay * s + added

    def ssm_scan(self, x, dt, a, b, c, state, d=None, *, q_lens=None, slots=None, out=None):
        b, c, y = self.share(b, x.shape[1]), self.share(c, x.shape[1]), np.zeros(x.shape, F)
        decay, scaled = self.exp(f32(dt) * f32(a))[..., None, None], f32(dt)[..., None] * f32(x)
        for t, slot in self.tokens(len(x), q_lens, slots):
            state[slot] = self.scan_step(state[slot], decay[t], scaled[t, :, :, None] * b[t, :, None])
            y[t] = self.sum(state[slot] * c[t, :, None])[..., 0] + (0 if d is None else f32(d)[:, None] * f32(x[t]))
        return self.emit(y, x.dtype, out)

    # Sampling

    def ranked(self, logits):
        return np.where(np.isnan(f32(logits)), F(-np.inf), f32(logits))

    def argmax(self, logits):
        return np.asarray(self.ranked(logits).argmax(-1))

    def penalize(self, z, ids, penalty):
        ids = ids[ids >= 0]
        z[ids] = np.where(z[ids] > 0, z[ids] / F(penalty), z[ids] * F(penalty))

    def keep(self, z, temperature, top_k, top_p, min_p):
        """For logits in falling order, the weights of the ones that are kept."""
        w = np.where(z == z[0], F(1), self.exp((z - z[0]) / F(temperature)))[: top_k or None]
        if top_p < 1:
            w = w[: 1 + np.count_nonzero(np.cumsum(w) < F(top_p) * self.sum(w))]
        return w[w >= F(min_p)]

    def pick(self, w, rng):
        return np.searchsorted(np.cumsum(w)[:-1], rng.random(dtype=F) * w.sum(), side="right")

    def sample(self, logits, *, temperature, top_k=0, top_p, min_p, repetition_penalty, history=None, seed=None, step):
        rows, own_seeds = logits.shape[:-1], np.ndim(seed) > 0
        seed = 0 if seed is None else seed if own_seeds else seed % 2**63
        settings = np.broadcast_arrays(np.empty(rows), temperature, top_k, top_p, min_p, repetition_penalty, seed, step)
        out, ranked = np.empty(rows, np.int64), self.ranked(logits)
        for number, row in enumerate(np.ndindex(rows)):
            _, heat, k, p, least, penalty, key, count = (setting[row].item() for setting in settings)
            z = ranked[row]
            if history is not None:
                self.penalize(z, np.broadcast_to(history, rows + history.shape[-1:])[row], penalty)
            order = np.argsort(-z, kind="stable")
            w = self.keep(z[order], heat, k, p, least) if heat > 0 and z.max() > -np.inf else np.ones(1, F)
            out[row] = order[self.pick(w[w > 0], np.random.default_rng([abs(key), count, number * (not own_seeds)]))]
        return out


class Sequential(Plain):
    """One accumulator from first term to last, the order with the most error, and reciprocals for divisions."""

    def sum(self, x):
        return np.cumsum(x, -1)[..., -1:]

    def dot(self, a, b):
        if len(a) * len(b) < a.shape[1]:
            return np.array([self.sum(row * b)[:, 0] for row in a], F).reshape(len(a), len(b))
        total = np.zeros((len(a), len(b)), F)
        for column, row in zip(a.T, np.ascontiguousarray(b.T), strict=True):
            total += column[:, None] * row
        return total

    def normalize(self, x, eps):
        return x * (1 / np.sqrt(self.sum(x * x) * F(1 / x.shape[-1]) + F(eps)))

    def swish(self, x):
        return x * (1 / (1 + self.exp(-x)))

    def cap(self, x, cap):
        return np.tanh(x * F(1 / cap)) * F(cap)

    def probabilities(self, x):
        e = self.exp(x - self.peak(x))
        return e * (1 / self.sum(e))

    def log_probabilities(self, x):
        return x - (self.peak(x) + np.log(self.sum(self.exp(x - self.peak(x)))))


class Tiled(Plain):
    """As on a GPU: lanes, blocks from the last to the first, exp2, an online softmax, and every allowance."""

    def sum(self, x):
        padded = np.concatenate([x, np.zeros((*x.shape[:-1], -x.shape[-1] % 16), F)], -1)
        lanes = np.cumsum(padded.reshape(*x.shape[:-1], padded.shape[-1] // 16, 16), -2)[..., -1, :]
        return lanes.sum(-1, keepdims=True)

    def dot(self, a, b):
        total = np.zeros((len(a), len(b)), F)
        for start in reversed(range(0, a.shape[1], 64)):
            total += a[:, start : start + 64] @ b[:, start : start + 64].T
        return total

    def exp(self, x):
        return np.exp2(x * F(1 / math.log(2)))

    def phi(self, x, approximate):
        if approximate == "none":
            return torch.erfc(torch.tensor(x * F(-(0.5**0.5)))).numpy() / 2
        return 1 / (1 + self.exp(x * (F(-1.5957691216) - F(0.0713548163) * x * x)))

    def to_codes(self, steps):
        return np.rint(steps)

    def to_int8(self, x, block=32):
        """What is left of x[M, K] after rounding it to 8 bits."""
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % block)))
        blocks = padded.reshape(len(x), padded.shape[1] // block, block)
        scale = np.abs(blocks).max(-1, keepdims=True) / F(127)
        codes = self.to_codes(blocks * np.where(scale == 0, 0, 1 / scale))
        return (codes * scale).reshape(padded.shape)[:, : x.shape[1]]

    def power_of_two(self, scale):
        return 2 ** np.ceil(np.log2(scale))

    def to_mxint8(self, x):
        padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).astype(float)
        blocks = padded.reshape(len(x), padded.shape[1] // 32, 32)
        scale = self.power_of_two(np.maximum(np.abs(blocks).max(-1, keepdims=True) / 127, 2.0**-126))
        return f32(np.clip(self.to_codes(blocks / scale), -127, 127) * scale).reshape(padded.shape)[:, : x.shape[1]]

    def operands(self, x, weight, activations):
        if not is_quantized(weight):
            return f32(x), self.matrix(weight)
        round_x = {"exact": f32, "int8": self.to_int8, "mxint8": self.to_mxint8}[activations]
        return round_x(f32(x)), f32(self.matrix(weight).astype(x.dtype))

    def rescale(self, old_peak, peak):
        return self.exp(old_peak - peak)

    def mix(self, scores, v, dtype):
        peak = np.full((len(scores), 1), np.finfo(F).min)
        total, y = np.zeros_like(peak), np.zeros((len(scores), v.shape[1]), F)
        for start in range(0, len(v), 32):
            block = scores[:, start : start + 32]
            old_peak, peak = peak, np.maximum(peak, block.max(-1, keepdims=True))
            p, shrink = self.exp(block - peak), self.rescale(old_peak, peak)
            total = total * shrink + p.sum(-1, keepdims=True)
            y = y * shrink + f32(p.astype(dtype)) @ v[start : start + 32]
        return y / total

    def pick(self, w, rng):
        return np.argmax(w / rng.exponential(size=len(w)))


def is_quantized(weight):
    return isinstance(weight, wz.Weight) and "float" not in weight.format
