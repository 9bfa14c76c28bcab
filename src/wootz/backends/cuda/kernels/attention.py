"""Plans for flash.cu, prefill.cu, decode.cu and sequences.cu."""

from typing import Any, NamedTuple

from wootz.backends.cuda.arguments import Heads, Row, heads, row, tag
from wootz.backends.cuda.program import WARP, Kernel, Program, tile_bytes
from wootz.backends.sizes import divide_up, has_vectors, power_of_two
from wootz.core.dtypes import float32, int64
from wootz.core.spec import Spec

_TILE = 64
_FEW_QUERIES = 4  # of a sequence, on average
_DECODE_DIM = 8 * WARP
_WARPS, _LEAST_PART, _MOST_PARTS = 16, 32, 256  # for each processor; keys; of a query's keys


class Attention(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    out: Heads
    mask: Heads
    page_table: Heads
    kv_lens: Row
    starts: Spec | None
    sequences: int
    capacity: int
    queries: int
    pages: int
    page_size: int
    kv_heads: int
    group: int
    dim: int
    causal: bool
    window: int
    jobs: int
    per_query: int
    per_job: int


class Parts(NamedTuple):
    data: Spec | None
    splits: int


def attention(program: Program, q: Spec, k: Spec, mask: Spec | None, **rest: Any) -> None:
    batch, queries, count, _ = q.shape
    mask = mask and mask.broadcast_to((batch, count, queries, k.shape[1])).transpose([0, 2, 1, 3])
    _attend(program, q, k, sequences=batch, capacity=k.shape[1], mask=mask, **rest)


def paged_attention(
    program: Program,
    q: Spec,
    k_cache: Spec,
    v_cache: Spec,
    page_table: Spec,
    q_lens: Spec | None,
    out: Spec,
    **rest: Any,
) -> None:
    # Without q_lens, each token is a sequence. With them, all tokens lie along the axis of queries.
    q, out = (spec.with_axis(0 if q_lens else 1) for spec in (q, out))
    sizes: dict[str, Any] = {"sequences": page_table.shape[0], "capacity": page_table.shape[1] * k_cache.shape[1]}
    table = page_table.with_axis(1).with_axis(1)
    _attend(program, q, k_cache, v_cache, out, page_table=table, q_lens=q_lens, **sizes, **rest)


def _attend(
    program: Program,
    q: Spec,
    k: Spec,
    v: Spec,
    out: Spec,
    *,
    sequences: int,
    capacity: int,
    kv_lens: Spec | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    mask: Spec | None = None,
    page_table: Spec | None = None,
    q_lens: Spec | None = None,
) -> None:
    (batch, queries, count, dim), (pages, page_size, kv_heads, _) = q.shape, k.shape
    is_decode = dim <= _DECODE_DIM and queries <= _FEW_QUERIES * (sequences if q_lens else 1)
    per_query, per_job = (1, 1) if is_decode else (count // kv_heads, _TILE)
    jobs = batch * divide_up(queries * per_query, per_job) + (sequences if q_lens and not is_decode else 0)
    problem = Attention(
        *(heads(q), heads(k), heads(v), heads(out), heads(mask), heads(page_table), row(kv_lens)),
        program.scratch((sequences + 2, 3), int64) if q_lens else None,
        *(sequences, capacity, queries, pages, page_size, kv_heads, count // kv_heads, dim),
        *(causal, window or 2**62, jobs, per_query, per_job),
    )
    if q_lens:
        program.launch(Kernel("sequences", "list_starts"), 1, WARP, problem, row(q_lens))
    numbers = dim**-0.5 if scale is None else scale, softcap or 0.0
    cache_type = tag(k, k.dtype == v.dtype and has_vectors(8, k, v))
    query_type = tag(q, q.dtype == out.dtype and has_vectors(8, q, out))
    chunks = min(4, power_of_two(divide_up(dim, _TILE)))
    padded = _TILE * chunks
    if is_decode:
        _decode(program, problem, cache_type, numbers)
    elif program.traits.has_tensor_cores and query_type == cache_type in ("f16", "bf16") and dim <= padded:
        keys = 32 if padded == 256 else 64  # a step's scores share the registers with the sums
        kernel, shared = Kernel("flash", "flash", (query_type, padded, keys)), tile_bytes(_TILE + 2 * keys, 2 * padded)
        program.launch(kernel, jobs * kv_heads, 4 * WARP, problem, *numbers, shared=shared)
    else:
        kernel = Kernel("prefill", "prefill", (query_type, cache_type, chunks))
        program.launch(kernel, jobs * kv_heads * divide_up(dim, padded), 256, problem, *numbers)


def _decode(program: Program, problem: Attention, cache_type: str, numbers: tuple[float, float]) -> None:
    together, lanes = min(4, power_of_two(problem.group)), power_of_two(divide_up(problem.dim, 8))
    warps = problem.jobs * problem.kv_heads * divide_up(problem.group, together)
    # The lengths are not known here, so the number of parts follows from what the cache can hold.
    keys = min(problem.capacity, problem.window)
    count = max(1, min(_WARPS * program.traits.processors // warps, keys // _LEAST_PART, _MOST_PARTS))
    queries = problem.jobs * problem.kv_heads * problem.group
    parts = Parts(program.scratch((queries, count, problem.dim + 2), float32) if count > 1 else None, count)
    kernel = Kernel("decode", "decode", (cache_type, together))
    program.launch(kernel, divide_up(warps * count, 4), 4 * WARP, problem, parts, lanes, *numbers)
    if count > 1:
        program.launch_across(Kernel("decode", "merge"), queries * problem.dim, count, problem, parts)
