"""Right float32 kernels of linear, embedding and the experts."""

import numpy as np
from testing.right.steps import F, Steps, f32, is_quantized

import wootz as wz


class Products(Steps):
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
