"""The ops as `torch.ops.wootz.*`, which torch.compile keeps whole. They take neither `out` nor `backend`."""

import functools
import secrets
import weakref
from collections.abc import Callable
from typing import Any

import torch

import wootz as wz

_LIBRARY = torch.library.Library("wootz", "DEF")
# A graph's arguments cannot hold a Weight, so a patched model passes its number.
WEIGHTS: "weakref.WeakValueDictionary[int, wz.Weight]" = weakref.WeakValueDictionary()
_NUMBERS: "weakref.WeakKeyDictionary[wz.Weight, int]" = weakref.WeakKeyDictionary()

_NORM = (
    "Tensor? weight=None, *, float eps=1e-06, int axis=-1, float weight_offset=0., ScalarType? round_normed=None, "
    "ScalarType? out_dtype=None"
)
_ATTENTION = "float? scale=None, int? window=None, float? softcap=None"
_LINEAR = 'Tensor? bias=None, *, str activations="exact", ScalarType? out_dtype=None'
_PER_ROW = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "history", "seed", "step")


def number_of(weight: wz.Weight) -> int:
    """Random, as a graph may outlive its model and its process, and an address would pass to another Weight."""
    number = _NUMBERS.setdefault(weight, secrets.randbits(62))
    WEIGHTS[number] = weight
    return number


def _weight(number: int) -> wz.Weight:
    if (weight := WEIGHTS.get(number)) is None:
        raise ValueError("this graph needs the patched model that it was made from, which is gone")
    return weight


def _same(x: Any, *_: Any, out_dtype: Any = None, **__: Any) -> Any:
    return x.new_empty(x.shape, dtype=out_dtype)


def _pair(x: Any, residual: Any, *_: Any, **options: Any) -> Any:
    return _same(x, **options), _same(residual)


def _product(x: Any, weight: Any, *_: Any, out_dtype: Any = None, **__: Any) -> Any:
    rows = (_weight(weight) if isinstance(weight, int) else weight).shape[0]
    return x.new_empty((*x.shape[:-1], rows), dtype=out_dtype)


def _rows(table: Any, ids: Any, *, out_dtype: Any = None) -> Any:
    if isinstance(table, int):
        return ids.new_empty((*ids.shape, _weight(table).shape[1]), dtype=out_dtype)
    return table.new_empty((*ids.shape, table.shape[1]), dtype=out_dtype)


def _ids(logits: Any, **_: Any) -> Any:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


# Each overload's schema, and a function that gives its results without their values.
_OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "rms_norm": (f"(Tensor x, {_NORM}) -> Tensor", _same),
    "add_rms_norm": (f"(Tensor x, Tensor residual, {_NORM}) -> (Tensor, Tensor)", _pair),
    "linear": (f"(Tensor x, Tensor weight, {_LINEAR}) -> Tensor", _product),
    "linear.packed": (f"(Tensor x, int weight, {_LINEAR}) -> Tensor", _product),
    "embedding": ("(Tensor table, Tensor ids, *, ScalarType? out_dtype=None) -> Tensor", _rows),
    "embedding.packed": ("(int table, Tensor ids, *, ScalarType out_dtype) -> Tensor", _rows),
    "rope": ("(Tensor x, Tensor cos, Tensor sin, Tensor positions, *, bool interleaved=False) -> Tensor", _same),
    "attention": (
        f"(Tensor q, Tensor k, Tensor v, *, bool causal=False, {_ATTENTION}, Tensor? kv_lens=None, Tensor? mask=None)"
        " -> Tensor",
        _same,
    ),
    "paged_attention": (
        "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor page_table, Tensor kv_lens, Tensor? q_lens=None, *, "
        f"bool causal=True, {_ATTENTION}) -> Tensor",
        _same,
    ),
    "write_kv": ("(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots) -> ()", lambda *_: None),
    "silu": ("(Tensor x) -> Tensor", _same),
    "gelu": ('(Tensor x, *, str approximate="tanh") -> Tensor', _same),
    "silu_mul": ("(Tensor gate, Tensor up) -> Tensor", _same),
    "gelu_mul": ('(Tensor gate, Tensor up, *, str approximate="tanh") -> Tensor', _same),
    **dict.fromkeys(("add", "mul"), ("(Tensor a, Tensor b) -> Tensor", _same)),
    **dict.fromkeys(("add.scalar", "mul.scalar"), ("(Tensor a, float b) -> Tensor", _same)),
    "softcap": ("(Tensor x, float cap) -> Tensor", _same),
    **dict.fromkeys(("softmax", "log_softmax"), ("(Tensor x, *, int axis=-1) -> Tensor", _same)),
    "copy": ("(Tensor x, *, ScalarType? out_dtype=None) -> Tensor", _same),
    "argmax": ("(Tensor logits) -> Tensor", _ids),
    "sample": (
        "(Tensor logits, *, float temperature=1., int? top_k=None, float top_p=1., float min_p=0., "
        "float repetition_penalty=1., Tensor? history=None, int? seed=None, int step=0) -> Tensor",
        _ids,
    ),
    "sample.per_row": (f"(Tensor logits, *, {', '.join(f'Tensor? {name}=None' for name in _PER_ROW)}) -> Tensor", _ids),
}


def _with_weight(function: Callable[..., Any], place: int, *arguments: Any, **options: Any) -> Any:
    return function(*arguments[:place], _weight(arguments[place]), *arguments[place + 1 :], **options)


def _for_inference(name: str, fake: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (*arguments, *options.values())):
        raise ValueError(f"{name}: an input requires grad, and wootz computes none: call under torch.no_grad()")
    return fake(*arguments, **options)


def _register(overload: str, schema: str, fake: Callable[..., Any]) -> None:
    name = overload.partition(".")[0]
    function = getattr(wz, name)
    if overload.endswith(".packed"):
        function = functools.partial(_with_weight, function, int(name == "linear"))
    # Two draws without a seed are not one common subexpression.
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.nondeterministic_seeded] * (name == "sample")]
    _LIBRARY.define(overload + schema, tags=tags)
    for device in ("CPU", "CUDA"):  # `impl` costs a third of what `custom_op` does for each call
        _LIBRARY.impl(overload, function, device)
    torch.library.register_fake(f"wootz::{overload}", functools.partial(_for_inference, name, fake), lib=_LIBRARY)


for _overload, _entry in _OPS.items():
    _register(_overload, *_entry)
