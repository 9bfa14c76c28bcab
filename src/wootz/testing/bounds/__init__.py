"""What a right kernel may give for each element. docs/checking.md has the reasoning."""

from collections.abc import Callable

from wootz.testing.bounds import attention, linear, rows
from wootz.testing.bounds.interval import Bound
from wootz.testing.problem import Problem


def _exactly(problem: Problem) -> list[Bound]:
    return [Bound.exactly(problem.exact())]


# Each gives a Bound per output. `sample` has none: see `draws`.
BOUNDS: dict[str, Callable[[Problem], list[Bound]]] = {
    "add": _exactly,
    "add_rms_norm": rows.add_rms_norm,
    "argmax": _exactly,
    "attention": attention.attention,
    "copy": _exactly,
    "embedding": linear.embedding,
    "gelu": rows.gelu,
    "gelu_mul": rows.gelu,
    "linear": linear.linear,
    "log_softmax": rows.log_softmax,
    "mul": _exactly,
    "paged_attention": attention.attention,
    "rms_norm": rows.rms_norm,
    "rope": rows.rope,
    "silu": rows.silu,
    "silu_mul": rows.silu,
    "softcap": rows.softcap,
    "softmax": rows.softmax,
    "write_kv": attention.write_kv,
}
