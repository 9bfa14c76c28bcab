"""The same ops and shapes on a GPU, beside torch, whose products are cuBLAS's."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench.ops import in_torch
from wootz.bench.ops.attention import HEADS, LENGTHS, Heads
from wootz.bench.ops.case import ROWS, Call, Case, Setup, bound, is_close, normal, some, torch_peers
from wootz.bench.ops.linear import SHAPES
from wootz.bench.ops.rowwise import FAMILIES
from wootz.bench.ops.sampling import VOCABULARIES, among_best
from wootz.bench.peers import TORCH
from wootz.bench.timing import Contender
from wootz.core.dtypes import STORAGE, DType, bfloat16, float16, float32
from wootz.core.quantized import Quantized
from wootz.core.sizes import ceil_div, round_up
from wootz.core.weight import shaped, unpacked
from wootz.dispatch.choice import CPU
from wootz.testing import assert_matches
from wootz.testing.cases.weights import coded, fitted
from wootz.testing.matrices import Matrix, rows_of, values_of

MANY_ROWS = 8192  # fewer would stay in the L2 cache
FORMATS = ("Q4_0", "Q4_K", "Q6_K", "Q8_0", "int4", "gptq")
_BEYOND_CACHE = 384 << 20
EXPERTS, _TOP_K = (32, 1536, 2048), 8  # E, N and K, with the last two as in Qwen3-30B-A3B
_STRIP = 251  # rows: a prime, so that a product with the wrong ones shows
_PROMPTS = (512, 2048, 8192)
_PAGE, _DISTINCT_PAGES = 64, 31
_DRAWS: dict[str, dict[str, Any]] = {
    "sample": {"temperature": in_torch.TEMPERATURE},
    "sample with top-k and top-p": {
        "temperature": in_torch.TEMPERATURE,
        "top_k": in_torch.TOP_K,
        "top_p": in_torch.TOP_P,
    },
}


def cases(device: str) -> Iterator[Case]:
    def case(family: str, name: str, shape: object, rows: int, kind: object, *build: Any) -> Case:
        return Case(f"GPU {family}", name, str(shape), rows, str(kind).lower(), partial(build[0], device, *build[1:]))

    def replayed(family: str, op: str, shape: object, rows: int, kind: object, count: int, *build: Any) -> Case:
        return case(family, f"{op} {count}× in a graph", shape, rows, kind, _replayed, count, *build)

    for family, (names, widths) in FAMILIES.items():
        for op, width, rows, dtype in itertools.product(names, widths, ROWS, STORAGE):
            yield case(family, op, width, rows, dtype, _rowwise, op, (rows, width), dtype)
    for heads, (rows, context), dtype in itertools.product(HEADS, LENGTHS, STORAGE):
        yield case("RoPE", "rope", heads.over(context), rows, dtype, _rope, heads, rows, context, dtype)
        yield case("attention", "attention", heads.over(context), rows, dtype, _attention, heads, rows, context, dtype)
    for name, size, rows, dtype in itertools.product(("argmax", *_DRAWS), VOCABULARIES, ROWS, STORAGE):
        yield case("sampling", name, size, rows, dtype, _sampling, name, (rows, size), dtype)
    for (n, k), kind, rows in itertools.product(SHAPES, (*STORAGE, *FORMATS), ROWS):
        if not isinstance(kind, str) or fitted(kind, n, k) == (n, k):
            yield case("linear", "linear", f"{n}×{k}", rows, kind, _linear, rows, (n, k), kind)
    # In a graph, Python's time does not hide a kernel's, and a dense product is ours and not cuBLAS's.
    for (names, widths), dtype in itertools.product(FAMILIES.values(), STORAGE):
        for op, width in itertools.product(names, widths):
            yield replayed("traffic", op, width, MANY_ROWS, dtype, 4, _rowwise, op, (MANY_ROWS, width), dtype)
    for heads in HEADS:
        for rows in _PROMPTS:
            count = 32 if rows < _PROMPTS[-1] else 4
            name, shape = f"attention {count}× in a graph", heads.over(rows)
            yield case("prompt attention", name, shape, rows, bfloat16, _prompt_in_graphs, count, heads, rows, bfloat16)
        for op, rows, context in (("attention", 1, 1 << 17), ("paged_attention", 32, 4096)):
            yield replayed(
                "decode attention", op, heads.over(context), rows, bfloat16, 4, _decode, op, heads, rows, context
            )
    for n, k in SHAPES[1:]:
        for dtype in (float16, bfloat16):
            yield replayed("own GEMM", "linear", f"{n}×{k}", ROWS[-1], dtype, 4, _linear, ROWS[-1], (n, k), dtype)
        for kind, rows in itertools.product((float16, "Q4_0", "Q4_K", "int4"), ROWS[:2]):
            family = "4-bit linear" if isinstance(kind, str) else "GEMV"
            yield replayed(family, "linear", f"{n}×{k}", rows, kind, 32, _linear, rows, (n, k), kind)
    for kind, rows in itertools.product((float16, "Q4_0"), (1, ROWS[-1])):
        shape, count = "×".join(map(str, EXPERTS)), 32 if rows == 1 else 4
        yield replayed("experts", "expert_linear", shape, rows, kind, count, _experts, rows, EXPERTS, kind)


def _copies(device: str, nbytes: int, *arrays: Any) -> list[list[Any]]:
    """Enough that each has left the cache before its next turn."""
    first = [wz.to_device(array, device) for array in arrays]
    return [first, *([_twin(array) for array in first] for _ in range(ceil_div(_BEYOND_CACHE, nbytes) - 1))]


def _twin(array: Any) -> Any:
    twin = array._device.empty(array.shape, array.dtype)
    array._device.copy_bytes(array, twin)
    return twin


def _rows(result: Any, picked: Any) -> Any:
    return tuple(_rows(part, picked) for part in result) if isinstance(result, tuple) else wz.to_numpy(result)[picked]


def _copy_limit(device: str, nbytes: int, rotates: bool = False) -> dict[str, Contender]:
    """The driver's own copy, of as many bytes read and written in all."""
    size = _BEYOND_CACHE if rotates else nbytes
    source, target = (wz.zeros(size // 8, float32, device) for _ in range(2))
    return {"device copy": Contender(partial(source._device.copy_bytes, source, target), nbytes / size)}


def _rowwise(device: str, op: str, shape: tuple[int, int], dtype: DType) -> Setup:
    wide = [normal(shape, dtype, seed) for seed in range(1 if op == "rms_norm" else 2)]
    weight = [normal(shape[1:], dtype, 2)] if "norm" in op else []
    there, picked = [wz.to_device(array, device) for array in (*wide, *weight)], some(shape[0])
    moved = wide[0].nbytes * (len(wide) + (2 if op == "add_rms_norm" else 1))
    return Setup(
        partial(getattr(wz, op), *there),
        lambda result: assert_matches(op, _rows(result, picked), *(array[picked] for array in wide), *weight),
        torch_peers(getattr(in_torch, op), there),
        limits=_copy_limit(device, moved) if shape[0] == MANY_ROWS else {},
    )


def _rope(device: str, heads: Heads, rows: int, context: int, dtype: DType) -> Setup:
    x, positions = normal((rows, heads.query + heads.kv, heads.size), dtype, 0), np.arange(context - rows, context)
    tables, picked = wz.rope_tables(heads.size, context), some(rows)
    ours = [wz.to_device(array, device) for array in (x, *tables, positions)]
    theirs = [wz.to_device(table[positions, None].astype(dtype), device) for table in tables]
    return Setup(
        partial(wz.rope, *ours),
        lambda y: assert_matches("rope", _rows(y, picked), x[picked], *tables, positions[picked]),
        torch_peers(in_torch.rope, [ours[0], *theirs]),
    )


def _attention(device: str, heads: Heads, rows: int, context: int, dtype: DType) -> Setup:
    q = normal((1, heads.query, rows, heads.size), dtype, 0)
    k, v = (normal((1, heads.kv, context, heads.size), dtype, seed) for seed in (1, 2))
    operands = _copies(device, 2 * k.nbytes if rows == 1 else _BEYOND_CACHE, q, k, v)

    def by_token(arrays: Any) -> list[Any]:
        return [array.transpose(0, 2, 1, 3) for array in arrays]

    def check(y: Any) -> None:
        for row in some(rows, 3):
            seen = (array[:, :, : context - rows + row + 1] for array in (k, v))
            assert_matches("attention", y[:, row : row + 1], *by_token([q[:, :, row : row + 1], *seen]))

    form = in_torch.token_attention if rows == 1 else in_torch.prompt_attention
    shape = (1, heads.kv, -1, heads.size) if rows == 1 else q.shape
    return Setup(
        bound(partial(wz.attention, causal=True), list(map(by_token, operands))),
        check,
        torch_peers(form, *([own.reshape(shape), *cache] for own, *cache in operands)),
        lambda ours, theirs: is_close(ours.swapaxes(1, 2), theirs),
    )


def _prompt_in_graphs(device: str, count: int, heads: Heads, rows: int, dtype: DType) -> Setup:
    """A short prompt takes less time than torch's call does in Python, so torch replays a graph too."""
    setup = _replayed(device, count, _attention, heads, rows, rows, dtype)

    def in_torch_graph() -> Call:
        import torch

        calls = setup.peers[TORCH]()
        calls()  # which chooses and loads its kernel
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = calls()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    return replace(setup, peers={TORCH: in_torch_graph})


def _decode(device: str, op: str, heads: Heads, rows: int, context: int) -> Setup:
    """One token of each of so many sequences, whose cache is far larger than L2. Its contents repeat."""
    pages, group = rows * context // _PAGE, heads.query // heads.kv
    q, numbers = normal((rows, heads.query, heads.size), bfloat16, 0), np.arange(pages)
    distinct = [normal((_DISTINCT_PAGES, _PAGE, heads.kv, heads.size), bfloat16, seed) for seed in (1, 2)]
    ids, query = wz.to_device(numbers % _DISTINCT_PAGES, device), wz.to_device(q, device)
    caches = [wz.embedding(wz.to_device(x.reshape(_DISTINCT_PAGES, -1), device), ids) for x in distinct]
    table = (numbers if op == "attention" else np.random.default_rng(0).permutation(pages)).reshape(rows, -1)
    if op == "attention":
        operands = [query[:, None], *(x.reshape(rows, context, heads.kv, heads.size) for x in caches)]
    else:
        indices = (wz.to_device(x, device) for x in (table, np.full(rows, context)))
        operands = [query, *(x.reshape(pages, _PAGE, heads.kv, heads.size) for x in caches), *indices]

    def check(y: Any) -> None:
        last = wz.to_numpy(y).reshape(q.shape)[-1:, -group:], q[-1:, -group:], *(x[:, :, -1:] for x in distinct)
        assert_matches("paged_attention", *last, table[-1:] % _DISTINCT_PAGES, np.array([context]))

    return Setup(partial(getattr(wz, op), *operands), check, {}, limits=_copy_limit(device, 2 * caches[0].nbytes))


def _sampling(device: str, name: str, shape: tuple[int, int], dtype: DType) -> Setup:
    logits, picked, op = normal(shape, dtype, 0, scale=3), some(shape[0]), name.split()[0]
    options, seeds = _DRAWS.get(name, {}), np.arange(shape[0])
    there = wz.to_device(logits, device)
    form = in_torch.sample_top if "top_k" in options else getattr(in_torch, op)
    return Setup(
        partial(getattr(wz, op), there, **options and options | {"seed": wz.to_device(seeds, device)}),
        lambda ids: assert_matches(op, _rows(ids, picked), logits[picked], **options and options | {"seed": picked}),
        torch_peers(form, [there]),
        among_best(logits, options.get("top_k", shape[1] * 9 // 10 if options else 1)),
    )


def _strip(kind: DType | str, columns: int) -> Matrix:
    """A weight repeats these rows, which is far quicker than drawing more."""
    if isinstance(kind, str):
        drawn = coded(kind, fitted(kind, _STRIP, columns)).make(np.random.default_rng(1))
        return rows_of(unpacked(drawn), np.s_[:_STRIP])
    return normal((_STRIP, columns), kind, 1, scale=columns**-0.5)


def _repeated(device: str, strip: Matrix, rows: int) -> Any:
    """Floats are repeated on the device, and quantized rows on the host."""
    if isinstance(strip, Quantized):
        return rows_of(strip, np.arange(rows) % _STRIP)
    whole, there = wz.zeros((round_up(rows, _STRIP), strip.shape[1]), strip.dtype, device), wz.to_device(strip, device)
    for first in range(0, rows, _STRIP):
        wz.copy(there, out=whole[first : first + _STRIP])
    return whole[:rows]


def _linear(device: str, rows: int, shape: tuple[int, int], kind: DType | str) -> Setup:
    """A quantized weight meets float16 activations, and its peer is the float16 product of the same values."""
    dtype, picked, columns = float16 if isinstance(kind, str) else kind, some(rows), some(shape[0], 64)
    x, strip = normal((rows, shape[1]), dtype, 0), _strip(kind, shape[1])
    there, values = wz.to_device(x, device), _repeated(device, values_of(strip).astype(dtype), shape[0])
    layout, data = there._device.pack(_repeated(device, strip, shape[0]) if isinstance(kind, str) else values)
    part = wz.Weight(*CPU.pack(rows_of(strip, columns % _STRIP)))
    return Setup(
        bound(wz.linear, [(there, wz.Weight(layout, own)) for [own] in _copies(device, data.nbytes, data)]),
        lambda y: assert_matches("linear", _rows(y, np.ix_(picked, columns)), x[picked], part),
        torch_peers(in_torch.linear, *([there, own] for [own] in _copies(device, values.nbytes, values))),
        limits=_copy_limit(device, data.nbytes, rotates=True) if rows <= ROWS[1] else {},
    )


def _experts(device: str, rows: int, shape: tuple[int, int, int], kind: DType | str) -> Setup:
    """Each call chooses other experts than the last. Its limit is a copy of as many as it reads."""
    (experts, n, k), columns = shape, some(shape[1], 16)
    x, strip, rng = normal((rows, k), float16, 0), _strip(kind, k), np.random.default_rng(2)
    ids = np.array([rng.permutation(experts)[:_TOP_K] for _ in range(rows)], np.int32)
    there = wz.to_device(x, device)
    layout, data = there._device.pack(_repeated(device, strip, experts * n))
    weights = [wz.Weight(*shaped(shape, layout, own)) for [own] in _copies(device, data.nbytes, data)]
    turns = [wz.to_device((ids + shift) % experts, device) for shift in range(0, experts, _TOP_K)]

    def check(y: Any) -> None:
        result = wz.to_numpy(y)
        for row, slot in zip(some(rows), itertools.cycle(range(_TOP_K))):
            part = wz.Weight(*CPU.pack(rows_of(strip, (ids[row, slot] * n + columns) % _STRIP)))
            assert_matches("linear", result[row, slot, columns], x[row], part)

    calls = bound(wz.expert_linear, [(there, weight, chosen) for chosen in turns for weight in weights])
    limits = _copy_limit(device, data.nbytes * len(np.unique(ids)) // experts, rotates=True)
    return Setup(calls, check, {}, limits=limits)


def _replayed(device: str, count: int, build: Callable[..., Setup], *arguments: Any) -> Setup:
    """So many of our calls as one graph, beside as many eager calls of each peer."""
    eager = build(device, *arguments)
    with wz.capture() as graph:
        first, *_ = (eager.ours() for _ in range(count))

    def ours() -> Any:
        graph.replay()
        return first

    def as_often(make: Callable[[], Call]) -> Call:
        call = make()
        return lambda: collections.deque((call() for _ in range(count)), maxlen=1)[0]

    peers: dict[str, Callable[[], Call]] = {name: partial(as_often, make) for name, make in eager.peers.items()}
    limits = {name: own._replace(scale=count * own.scale) for name, own in eager.limits.items()}
    return replace(eager, ours=ours, peers=peers, limits=limits)
