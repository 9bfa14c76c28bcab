"""Right float32 kernels of argmax and sample."""

import numpy as np
from testing.right.steps import F, Steps, f32


class Sampling(Steps):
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
