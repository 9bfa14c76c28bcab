"""Right float32 kernels of the recurrent layers."""

import numpy as np
from testing.right.steps import F, Steps, f32


class Recurrent(Steps):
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
