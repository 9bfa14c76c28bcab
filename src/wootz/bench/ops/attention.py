"""Causal attention of a prompt, and of one token over a long context; latent attention, int8 caches, and merging.

Everyone reads the same arrays, in which each head is contiguous, as it is in a model's cache.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import wootz as wz
from wootz.bench import limits
from wootz.bench.ops import in_torch, onnx_graph
from wootz.bench.ops.case import Call, Case, Setup, bound, duplicate, is_close, normal, rotating, some, wide, written_in
from wootz.bench.peers import ONNX
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType, float16, float32, int8, int32
from wootz.testing import assert_matches

_QUERY_BLOCK, _PAGE = 256, 64
LATENT = "latent attention"
_LATENT, _LATENT_VALUES, _LATENT_CONTEXT = 576, 512, 4096


class Heads(NamedTuple):
    query: int
    kv: int
    size: int

    def over(self, context: int) -> str:
        return f"{self.query}/{self.kv}/{self.size} over {context}"


HEADS = (Heads(15, 5, 64), Heads(32, 8, 128))
LENGTHS = ((1, 2048), (1, 16384), (512, 512), (2048, 2048))  # new tokens, and the context that they end


def cases() -> Iterator[Case]:
    for heads, (rows, context), dtype in itertools.product(HEADS, LENGTHS, STORAGE):
        build = partial(_attention, rows=rows, context=context, dtype=dtype)
        preview = (partial(build, Heads(2, 1, heads.size)), heads.query / 2) if rows > 512 else None
        shape = heads.over(context)
        yield Case("attention", "attention", shape, rows, dtype.name, partial(build, heads), preview)
    for count in (16, 128):  # as in DeepSeek-V2-Lite and V3
        shape = Heads(count, 1, _LATENT).over(_LATENT_CONTEXT)
        yield Case(LATENT, "attention latent", shape, 1, float16.name, partial(_latent, count))
    for heads in HEADS:
        yield Case(
            "int8 cache", "paged_attention int8", heads.over(16384), 1, float16.name, partial(_int8, heads, 16384)
        )
    for rows, dtype in itertools.product((1, 512), STORAGE):
        yield Case("attention", "merge_attention", "32/128", rows, dtype.name, partial(_merge, (rows, 32, 128), dtype))


def _latent(heads: int) -> Setup:
    """Each byte of the cache takes as many FLOPs as there are heads, and more, so the FMA peak binds."""
    q, k = normal((1, 1, heads, _LATENT), float32, 0), normal((1, _LATENT_CONTEXT, 1, _LATENT), float16, 1)
    caches = [k, *(duplicate(k) for _ in range(limits.copies_beyond_cache(k.nbytes) - 1))]
    operands = [(q, keys, keys[..., :_LATENT_VALUES]) for keys in caches]
    flops = 2 * heads * _LATENT_CONTEXT * (_LATENT + _LATENT_VALUES)

    def check(y: HostArray) -> None:
        assert_matches("attention", y[:, :, some(heads)], q[:, :, some(heads)], *operands[0][1:])

    return Setup(bound(wz.attention, operands), check, {}, limits=limits.fma(flops))


def _int8(heads: Heads, context: int) -> Setup:
    q, new = normal((1, heads.query, heads.size), float16, 0), normal((context, heads.kv, heads.size), float32, 1)
    pages, nbytes = context // _PAGE, 2 * context * heads.kv * (heads.size + float32.itemsize)

    def cache() -> dict[str, Any]:
        kinds = {"cache": (heads.size, int8), "scales": (1, float32)}
        arrays = {
            f"{side}_{name}": _by_token(wz.zeros((pages, heads.kv, _PAGE, width), dtype))
            for side, (name, (width, dtype)) in itertools.product("kv", kinds.items())
        }
        wz.write_kv(new, new[::-1], slots=np.arange(context), **arrays)
        return arrays | {"page_table": np.arange(pages)[None], "kv_lens": np.array([context])}

    caches = [cache() for _ in range(limits.copies_beyond_cache(nbytes))]
    ours = rotating([partial(wz.paged_attention, q, **each) for each in caches])
    return Setup(ours, lambda y: assert_matches("paged_attention", y, q, **caches[0]), {}, limits=limits.read(nbytes))


def _merge(shape: tuple[int, ...], dtype: DType) -> Setup:
    parts = [array for seed in (0, 2) for array in (normal(shape, dtype, seed), normal(shape[:-1], float32, seed + 1))]
    return Setup(
        partial(wz.merge_attention, *parts),
        lambda results: assert_matches("merge_attention", results, *parts),
        written_in(_merge_with, partial(_merge_with, np), parts),
    )


def _merge_with(library: Any, out_a: Any, lse_a: Any, out_b: Any, lse_b: Any) -> tuple[Any, Any]:
    lse = library.logaddexp(lse_a, lse_b)
    out = out_a * library.exp(lse_a - lse)[..., None] + out_b * library.exp(lse_b - lse)[..., None]
    return library.asarray(out, dtype=out_a.dtype), lse


def _attention(heads: Heads, rows: int, context: int, dtype: DType) -> Setup:
    q = normal((1, heads.query, rows, heads.size), dtype, 0)
    k, v = (normal((1, heads.kv, context, heads.size), dtype, seed) for seed in (1, 2))
    is_prompt, group = rows > 1, heads.query // heads.kv
    copies = 1 if is_prompt else limits.copies_beyond_cache(k.nbytes + v.nbytes)
    caches = [(k, v), *((duplicate(k), duplicate(v)) for _ in range(copies - 1))]
    attend = in_torch.prompt_attention if is_prompt else in_torch.token_attention
    theirs = q if is_prompt else q.reshape(1, heads.kv, group, heads.size)

    def check(y: HostArray) -> None:
        for row, head in itertools.product(some(rows, 4), some(heads.kv, 2)):
            queries = np.s_[:, row : row + 1, head * group : (head + 1) * group]
            seen = (_by_token(x)[:, : context - rows + row + 1, head : head + 1] for x in (k, v))
            assert_matches("attention", y[queries], _by_token(q)[queries], *seen)

    def in_onnx() -> Call:
        nodes = [onnx_graph.node("Attention", "q,k,v", is_causal=int(is_prompt))]
        return onnx_graph.call(nodes, *({"q": theirs, "k": k, "v": v} for k, v in caches))

    # Neither of its two ops is always the faster.
    both: dict[str, Callable[[], Call]] = {ONNX: in_onnx, f"{ONNX} GQA": partial(_in_onnx_gqa, q, caches)}
    operands = [(theirs, *cache) for cache in caches]
    return Setup(
        bound(partial(wz.attention, causal=True), [list(map(_by_token, (q, *cache))) for cache in caches]),
        check,
        written_in(attend, partial(_in_numpy, causal=is_prompt), *operands) | both,
        lambda ours, other: is_close(_by_token(ours) if other.ndim == 4 else ours, other),
    )


def _by_token(x: HostArray) -> HostArray:
    return x.swapaxes(1, 2)


def _in_onnx_gqa(q: HostArray, caches: list[tuple[HostArray, HostArray]]) -> Call:
    """GroupQueryAttention, which exported models use. It takes the new tokens' keys, and stores them itself."""
    (_, heads, rows, _), (k, v) = q.shape, caches[0]
    _, kv_heads, context, _ = k.shape
    new = {"q": q, "k": k[:, :, -rows:], "v": v[:, :, -rows:]}
    feed = {name: np.ascontiguousarray(_by_token(x)).reshape(1, rows, -1) for name, x in new.items()}
    feed |= {"last": np.array([context - 1], int32), "length": np.array([context], int32)}
    operands = "q,k,v,keys,values,last,length", "y,new_keys,new_values"
    sizes = {"num_heads": heads, "kv_num_heads": kv_heads}
    nodes = [onnx_graph.node("GroupQueryAttention", *operands, domain=onnx_graph.MICROSOFT, **sizes)]
    return onnx_graph.updating_call(nodes, *(feed | {"keys": k, "values": v} for k, v in caches))


def _in_numpy(q: HostArray, k: HostArray, v: HostArray, causal: bool) -> HostArray:
    """In blocks of queries, which skips most of what the mask hides."""
    _, heads, rows, size = q.shape
    out, group = np.empty_like(q), heads // k.shape[1]
    mask = np.triu(np.full((_QUERY_BLOCK, _QUERY_BLOCK), -np.inf, float32), 1) if causal else None
    for head in range(k.shape[1]):
        keys, values = wide(k[0, head]), wide(v[0, head])
        for start in range(0, rows, _QUERY_BLOCK):
            block = np.s_[0, head * group : (head + 1) * group, start : start + _QUERY_BLOCK]
            seen = start + _QUERY_BLOCK if causal else len(keys)
            scores = wide(q[block]) * size**-0.5 @ keys[:seen].T
            if mask is not None:
                scores[..., start:] += mask
            scores -= scores.max(-1, keepdims=True)
            np.exp(scores, out=scores)
            out[block] = scores @ values[:seen] / scores.sum(-1, keepdims=True)
    return out
