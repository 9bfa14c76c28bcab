"""This module plans routing.cu."""

from typing import NamedTuple

from wootz.backends.cuda.arguments import heads, row, rows, tag, vector_width
from wootz.backends.cuda.program import WARP, Kernel, Program
from wootz.backends.sizes import count_rows
from wootz.core.dtypes import int64
from wootz.core.spec import Spec


class Routing(NamedTuple):
    experts: int
    top_k: int
    groups: int
    top_groups: int
    is_sigmoid: bool
    normalize: bool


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
    count, experts = count_rows(logits), logits.shape[-1]
    routing = Routing(experts, top_k, groups, top_groups or groups, score == "sigmoid", normalize)
    arrays = rows(logits), row(bias), rows(ids), rows(weights), program.scratch((count, experts + groups), int64)
    program.launch(Kernel("routing", "route"), count, WARP, *arrays, routing, count, scale)


def weighted_sum(program: Program, x: Spec, weights: Spec, out: Spec) -> None:
    width = vector_width(x, out)
    kernel = Kernel("routing", "weighted_sum", (tag(x, width > 1), tag(out, width > 1), width))
    program.launch_threads(kernel, out.size // width, heads(x), rows(weights), rows(out), *x.shape)
