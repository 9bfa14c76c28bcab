"""The ops of a mixture of experts: choose some for each token, multiply by those, and mix the results."""

from collections.abc import Collection
from typing import Any

import numpy as np

from wootz.core.arrays import Array, HostArray
from wootz.core.dtypes import INDICES, float32, int32
from wootz.core.op import Op
from wootz.core.operand import Input, Output
from wootz.core.spec import Spec
from wootz.core.weight import values
from wootz.dispatch.calls import run
from wootz.ops import formulas, require
from wootz.ops.formulas import wide
from wootz.ops.linear import check_activations
from wootz.ops.weights import Weight

ELSEWHERE = -1  # the id of an expert that another rank holds


def route(
    logits: Array,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    bias: Array | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    scale: float = 1.0,
    ids: Array | None = None,
    weights: Array | None = None,
    backend: Any = None,
) -> tuple[Array, Array]:
    """Returns the `top_k` best experts of `logits[..., E]`, as int32 `ids`, and their float32 `weights`.

    The scores are the "softmax" or the "sigmoid" of the logits, and experts are ranked by score plus `bias[E]`. With
    `groups`, they lie in that many equal runs. A run is ranked by the sum of its best two, and only the best
    `top_groups` runs can be chosen from. Ids come best first, with ties to the lowest, and are always distinct and in
    range. Weights are the scores without the bias, divided by their sum if `normalize`, times `scale`. A NaN among a
    row's logits makes all its weights NaN.
    """
    return run(ROUTE, (logits, bias, ids, weights), (top_k, score, normalize, groups, top_groups, scale), backend)


def expert_linear(
    x: Array,
    weight: Array | Weight,
    ids: Array,
    bias: Array | None = None,
    *,
    activations: str = "exact",
    out_dtype: Any = None,
    out: Array | None = None,
    backend: Any = None,
) -> Array:
    """Returns `[T, k, N]`: for each of `ids[T, k]`, the `linear` with that entry of `weight[E, N, K]` and `bias[E, N]`.

    `x` is `[T, K]`, shared by a token's experts, or `[T, k, K]`. Id -1 gives zeros, as for an expert on another rank.
    """
    return run(EXPERT_LINEAR, (x, weight, ids, bias, out), (activations,), backend, out_dtype)


def weighted_sum(
    x: Array, weights: Array, *, out_dtype: Any = None, out: Array | None = None, backend: Any = None
) -> Array:
    """Returns `[T, N]`: the sum of `x[T, k, N]` times `weights[T, k]`, in float32 and in order of k."""
    return run(WEIGHTED_SUM, (x, weights, out), (), backend, out_dtype)


def _check_route(
    logits: Spec, top_k: Any, score: Any, normalize: Any, groups: Any, top_groups: Any, scale: Any
) -> dict[str, Any]:
    experts, groups = logits.shape[-1], require.integer("groups", groups, minimum=1)
    if experts % groups:
        raise ValueError(f"groups needs to divide the {experts} experts of logits, got {groups}")
    kept = groups if top_groups is None else require.integer("top_groups", top_groups, minimum=1)
    if kept > groups:
        raise ValueError(f"top_groups needs to be at most groups, {groups}, got {top_groups}")
    if require.integer("top_k", top_k, minimum=1) > (eligible := experts // groups * kept):
        raise ValueError(f"top_k needs to be at most the {eligible} experts that can be chosen, got {top_k}")
    return {
        "top_k": int(top_k),
        "score": require.choice("score", score, ("softmax", "sigmoid")),
        "normalize": require.flag("normalize", normalize),
        "groups": groups,
        "top_groups": None if kept == groups else kept,
        "scale": require.number("scale", scale),
    }


def _check_ids(final: Collection[str], weight: HostArray | Weight, ids: HostArray) -> None:
    if "ids" in final:
        require.within("ids", ids, ELSEWHERE, weight.shape[0] - 1, "the experts of weight or -1 for none")


def scores_of(logits: HostArray, score: str) -> HostArray:
    """Returns every expert's score."""
    return formulas.softmax(logits) if score == "softmax" else 1 / (1 + np.exp(-logits))


def weights_of(scores: HostArray, ids: HostArray, normalize: bool, scale: float) -> HostArray:
    """Returns the weights of the chosen experts."""
    chosen = np.take_along_axis(scores, ids, -1)
    chosen = chosen / chosen.sum(-1, keepdims=True) if normalize else chosen
    return np.where(np.isnan(scores).any(-1, keepdims=True), np.nan, chosen * scale)


def _ranked(keys: HostArray) -> HostArray:
    """Returns the indices from the largest key down. NaN counts as -inf."""
    return np.argsort(np.where(np.isnan(keys), np.inf, -keys), axis=-1, kind="stable")


def _route(
    logits: HostArray,
    bias: HostArray | None,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int | None,
    scale: float,
) -> tuple[HostArray, HostArray]:
    scores = scores_of(wide(logits), score)
    keys = scores if bias is None else scores + wide(bias)
    # Both scores rise with the logit, which tells experts apart even where their scores round to 0 or 1.
    order = _ranked(wide(logits) if bias is None else keys)
    if top_groups is not None:
        size = keys.shape[-1] // groups
        runs = keys.reshape(*keys.shape[:-1], groups, size)
        places = np.argsort(_ranked(np.take_along_axis(runs, _ranked(runs)[..., :2], -1).sum(-1)), axis=-1)
        is_barred = np.take_along_axis(places, order // size, -1) >= top_groups
        order = np.take_along_axis(order, np.argsort(is_barred, axis=-1, kind="stable"), -1)
    return order[..., :top_k], weights_of(scores, order[..., :top_k], normalize, scale)


def _expert_linear(
    x: HostArray, weight: HostArray | Weight, ids: HostArray, bias: HostArray | None, activations: str
) -> HostArray:
    matrices = values(weight)
    rows = np.broadcast_to(wide(x if x.ndim == 3 else x[:, None]), (*ids.shape, x.shape[-1]))
    y = np.full((*ids.shape, weight.shape[1]), np.nan)  # for an id out of range, as it may be in a replay
    y[ids == ELSEWHERE] = 0
    for expert in np.unique(ids[(ids >= 0) & (ids < len(matrices))]):
        y[ids == expert] = rows[ids == expert] @ wide(matrices[expert]).T + (0 if bias is None else wide(bias[expert]))
    return y


def _weighted_sum(x: HostArray, weights: HostArray) -> HostArray:
    return (wide(x) * wide(weights)[..., None]).sum(1)


ROUTE = Op(
    route,
    {
        "logits": Input("..., E"),
        "bias": Input("E"),
        "ids": Output("..., top_k", dtype=int32),
        "weights": Output("..., top_k", dtype=float32, converts=False),
    },
    _route,
    check=_check_route,
)
EXPERT_LINEAR = Op(
    expert_linear,
    {
        "x": Input("T, K or T, k, K"),
        "weight": Input("E, N, K", may_be_weight=True),
        "ids": Input("T, k", INDICES, indexes="E"),
        "bias": Input("E, N"),
        "out": Output("T, k, N"),
    },
    _expert_linear,
    check=check_activations,
    check_values=_check_ids,
)
WEIGHTED_SUM = Op(weighted_sum, {"x": Input("T, k, N"), "weights": Input("T, k"), "out": Output("T, N")}, _weighted_sum)
