"""Right float32 kernels of RoPE, attention and its caches."""

import numpy as np
from testing.right.steps import F, Steps, f32


class Attention(Steps):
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
