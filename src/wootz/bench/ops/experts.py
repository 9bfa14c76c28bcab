"""The ops of a mixture of experts, at the shapes of Granite's 1B model, beside torch as transformers writes them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import wootz as wz
from wootz.bench import peers
from wootz.bench.ops.case import ROWS, Case, Setup, normal, some, torch_peers
from wootz.core.dtypes import float32
from wootz.testing import assert_matches

FAMILY = "experts"
_EXPERTS, _CHOSEN, _WIDTH, _INNER = 32, 8, 1024, 512


def cases() -> Iterator[Case]:
    for rows in ROWS:
        yield Case(FAMILY, "route", f"{_CHOSEN} of {_EXPERTS}", rows, "float32", partial(_route, rows))
        shape = f"{_EXPERTS}×{_INNER}×{_WIDTH}"
        yield Case(FAMILY, "expert_linear", shape, rows, "float32", partial(_expert_linear, rows))
        yield Case(FAMILY, "weighted_sum", f"{_CHOSEN}×{_WIDTH}", rows, "float32", partial(_weighted_sum, rows))


def _eager_torch(torch_form: Any, *operands: Any) -> dict[str, Any]:
    """torch.compile cannot follow shapes that depend on the ids."""
    return {peers.TORCH: torch_peers(torch_form, operands)[peers.TORCH]}


def _route(rows: int) -> Setup:
    logits = normal((rows, _EXPERTS), float32, 0)

    def in_torch(torch: Any, logits: Any) -> Any:
        best, ids = logits.topk(_CHOSEN)
        return ids, best.softmax(-1)

    ours = partial(wz.route, logits, _CHOSEN)
    return Setup(ours, lambda pair: assert_matches("route", pair, logits, _CHOSEN), _eager_torch(in_torch, logits))


def _expert_linear(rows: int) -> Setup:
    x, stack = normal((rows, _WIDTH), float32, 0), normal((_EXPERTS, _INNER, _WIDTH), float32, 1)
    ids, picked = wz.route(normal((rows, _EXPERTS), float32, 2), _CHOSEN)[0], some(rows, 2)

    def in_torch(torch: Any, x: Any, stack: Any, ids: Any) -> Any:
        y = x.new_empty(*ids.shape, _INNER)
        for expert in ids.unique().tolist():
            tokens, places = torch.where(ids == expert)
            y[tokens, places] = x[tokens] @ stack[expert].T
        return y

    return Setup(
        partial(wz.expert_linear, x, wz.pack(stack), ids),
        lambda y: assert_matches("expert_linear", y[picked], x[picked], stack, ids[picked]),
        _eager_torch(in_torch, x, stack, ids),
    )


def _weighted_sum(rows: int) -> Setup:
    x, weights, picked = normal((rows, _CHOSEN, _WIDTH), float32, 0), normal((rows, _CHOSEN), float32, 1), some(rows)
    return Setup(
        partial(wz.weighted_sum, x, weights),
        lambda y: assert_matches("weighted_sum", y[picked], x[picked], weights[picked]),
        _eager_torch(lambda torch, x, weights: torch.bmm(weights[:, None], x)[:, 0], x, weights),
    )
