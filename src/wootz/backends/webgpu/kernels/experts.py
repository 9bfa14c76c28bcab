"""This module plans route.wgsl and mixing.wgsl. `expert_linear` is planned with the other products."""

from wootz.backends.sizes import count_rows
from wootz.backends.webgpu.program import Program, vectors_in
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_THREADS = 64


def route(
    program: Program,
    logits: Spec,
    bias: Spec | None,
    ids: Spec,
    weights: Spec,
    top_k: int,
    score: str,
    normalize: bool,
    groups: int,
    top_groups: int | None,
    scale: float,
) -> None:
    rows, experts = count_rows(logits), logits.shape[-1]
    arguments = {
        "logits": program.numbers(logits),
        "bias": program.numbers(bias),
        "keys": program.words(rows * (experts + groups)),
        "rows": rows,
        "experts": experts,
        "top_k": top_k,
        "normalize": normalize,
        "groups": groups,
        "top_groups": top_groups,
        "scale": scale,
    }
    turns = (top_k + (top_groups or 0) + 8) * (ceil_div(experts, _THREADS) + 32) + (experts if top_groups else 0)
    with program.writing_numbers(ids) as chosen, program.writing_numbers(weights) as shares:
        program.dispatch("route", rows, _THREADS, arguments | {"ids": chosen, "weights": shares}, turns, score=score)


def weighted_sum(program: Program, x: Spec, weights: Spec, out: Spec) -> None:
    (tokens, top_k, _), vectors = x.shape, vectors_in(x)
    arrays = {"x": program.vectors(x, merges_axes=False), "weights": program.numbers(weights)}
    with program.writing(out) as result:
        arguments = arrays | {"out": result, "tokens": tokens, "top_k": top_k, "vectors": vectors}
        program.dispatch("mixing", ceil_div(tokens * vectors, _THREADS), _THREADS, arguments, turns=top_k)
