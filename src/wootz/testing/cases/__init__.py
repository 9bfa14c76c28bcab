"""One table of cases per op, the same for every backend."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache

from wootz.testing.cases import attention, elementwise, linear, norm, paged, rope, sampling
from wootz.testing.cases.case import Case

_TABLES: dict[str, Callable[[], Iterator[Case]]] = {
    "add": elementwise.add_or_mul,
    "add_rms_norm": norm.add_rms_norm,
    "argmax": sampling.argmax,
    "attention": attention.attention,
    "copy": elementwise.copy,
    "embedding": linear.embedding,
    "gelu": elementwise.gelu,
    "gelu_mul": elementwise.gelu_mul,
    "linear": linear.linear,
    "log_softmax": elementwise.softmax,
    "mul": elementwise.add_or_mul,
    "paged_attention": paged.paged_attention,
    "rms_norm": norm.rms_norm,
    "rope": rope.rope,
    "sample": sampling.sample,
    "silu": elementwise.silu,
    "silu_mul": elementwise.silu_mul,
    "softcap": elementwise.softcap,
    "softmax": elementwise.softmax,
    "write_kv": paged.write_kv,
}


@cache
def table(op_name: str) -> dict[str, Case]:
    """The op's cases by name. A name is the case's kind and its number within that kind: "widths/7"."""
    counts: Counter[str] = Counter()
    named = {}
    for case in _TABLES[op_name]():
        named[f"{case.kind}/{counts[case.kind]}"] = case
        counts[case.kind] += 1
    return named
