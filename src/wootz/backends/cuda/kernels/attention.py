"""This module chooses among the kernels of attention, and plans the one launch that a call takes."""

from typing import Any, NamedTuple

from wootz.backends.attention import AttentionCall
from wootz.backends.cuda.arguments import tag
from wootz.backends.cuda.kernels.attention_jobs import count_jobs, describe, describe_split, most_keys
from wootz.backends.cuda.kernels.cache import run_of
from wootz.backends.cuda.program import MAX_SHARED, WARP, Kernel, Program, tile_bytes
from wootz.backends.sizes import has_vectors, power_of_two
from wootz.core.sizes import ceil_div, round_up

_FEW_QUERIES = 4  # of a sequence, on average
_LONG_CONTEXT = 1024  # keys
_DECODE_PAIRS = 16  # of a query and a head, in a job of tensor_decode.cu
_JOB_BYTES = 256  # of shared memory, for a block's description of its job
_HOPPER_SHARED = 227 << 10  # bytes for a block


def attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.dense(**arguments))


def paged_attention(program: Program, **arguments: Any) -> None:
    _plan(program, AttentionCall.paged(**arguments))


def _plan(program: Program, call: AttentionCall) -> None:
    traits, widest = program.traits, max(call.dim, call.value_dim)
    queries = call.queries / max(1, call.sequences) if call.q_lens else call.queries
    # Flash attention does not split the keys, so a few queries of a long context would leave the GPU idle.
    is_idle = 4 * count_jobs(call, 64) * call.kv_heads <= traits.processors and most_keys(call) >= _LONG_CONTEXT
    if not (traits.has_tensor_cores and _suits_tensor_cores(call)):
        kernel = _decode if widest <= 8 * WARP and queries <= _FEW_QUERIES else _prefill
    elif call.k_scales or widest > 256 or queries <= max(1, _DECODE_PAIRS / call.group) or is_idle:
        kernel = _tensor_decode
    elif traits.has_warpgroups and not (call.mask or call.softcap) and call.scale > 2**-100:
        kernel = _hopper_flash
    else:
        kernel = _flash
    kernel(program, call)


def _suits_tensor_cores(call: AttentionCall) -> bool:
    q, k, v = call.q, call.k, call.v
    if not (q.dtype == call.out.dtype and q.dtype.itemsize == 2 and has_vectors(8, q, call.out)):
        return False
    if call.capacity >= 2**30 or call.queries >= 2**30 or not 0 < call.value_dim <= 512:
        return False
    if call.k_scales and call.v_scales:
        # A warp's 128 channels of values have to start a run, or lie within one.
        run = run_of(k, call.k_scales)
        has_runs = run == run_of(v, call.v_scales) and run % 16 == 0 and (call.value_dim <= 128 or run.bit_count() == 1)
        is_readable = has_runs and has_vectors(16, k, v)
    else:
        is_readable = q.dtype == k.dtype == v.dtype and has_vectors(8, k, v)
    return is_readable and _DecodeTiles.of(call).shared(2) <= MAX_SHARED


def _padded_dims(call: AttentionCall) -> tuple[int, int]:
    return round_up(call.dim, 64), max(64, power_of_two(call.value_dim))


class _DecodeTiles(NamedTuple):
    """These are the sizes of what tensor_decode.cu keeps in shared memory."""

    dim: int
    value_dim: int
    run: int

    @classmethod
    def of(cls, call: AttentionCall) -> "_DecodeTiles":
        return cls(*_padded_dims(call), run_of(call.k, call.k_scales))

    @property
    def keys(self) -> int:
        return 64 * 128 // max(128, self.value_dim)

    def shared(self, stages: int) -> int:
        dims = self.dim, self.value_dim
        if self.run:
            buffer = sum(tile_bytes(self.keys, dim) + 4 * self.keys * ceil_div(dim, self.run) for dim in dims)
        else:
            is_latent = self.dim > self.value_dim > 128
            buffer = sum(tile_bytes(self.keys, 2 * (self.dim if is_latent else dim)) for dim in dims)
        meeting = 4 * self.keys * (self.value_dim + 10)
        return _JOB_BYTES + max(tile_bytes(_DECODE_PAIRS, 2 * self.dim) + stages * buffer, meeting)


def _tensor_decode(program: Program, call: AttentionCall) -> None:
    tiles = _DecodeTiles.of(call)
    stages = next((count for count in (4, 3) if tiles.shared(count) <= 75 << 10), 2)
    problem = describe_split(program, call, _DECODE_PAIRS, blocks=2, tile=tiles.keys, unsplit=2 * tiles.keys)
    kernel = Kernel("tensor_decode", "tensor_decode", (tag(call.q, True), *tiles, stages))
    program.launch(kernel, problem.blocks(), 4 * WARP, problem, call.scale, call.softcap, shared=tiles.shared(stages))


def _flash(program: Program, call: AttentionCall) -> None:
    dims = _padded_dims(call)
    keys = 64 if max(dims) <= 128 else 32  # a step's scores share the registers with the queries and the sums
    warps = 8 if count_jobs(call, 128) * call.kv_heads >= program.traits.processors else 4
    problem, shared = describe(call, 16 * warps), _JOB_BYTES + 2 * sum(tile_bytes(keys, 2 * dim) for dim in dims)
    kernel = Kernel("flash", "flash", (tag(call.q, True), *dims, keys, warps))
    program.launch(kernel, problem.blocks(), warps * WARP, problem, call.scale, call.softcap, shared=shared)


class _HopperTiles(NamedTuple):
    """These are the sizes of what hopper_flash.cu keeps in shared memory."""

    dim: int
    value_dim: int
    keys: int
    consumers: int
    key_stages: int
    value_stages: int
    query_stages: int

    def shared(self) -> int:
        rows_of_dim = self.query_stages * 64 * self.consumers + self.key_stages * self.keys
        plans_and_barriers = 1024 * (1 + self.consumers)
        return 2 * (rows_of_dim * self.dim + self.value_stages * self.keys * self.value_dim) + plans_and_barriers


def _hopper_flash(program: Program, call: AttentionCall) -> None:
    (dim, value_dim), processors = _padded_dims(call), program.traits.processors
    keys = 128 if dim <= 192 and value_dim <= 128 else 64
    consumers = 2 if count_jobs(call, 64) * call.kv_heads > processors else 1
    choices = (_HopperTiles(dim, value_dim, keys, consumers, *stages) for stages in ((2, 3, 2), (2, 2, 2), (2, 2, 1)))
    tiles = next(tiles for tiles in choices if tiles.shared() <= _HOPPER_SHARED)
    kernel = Kernel("hopper_flash", "hopper_flash", (tag(call.q, True), *tiles))
    problem, threads = describe(call, 64 * tiles.consumers), (1 + tiles.consumers) * 4 * WARP
    program.launch(kernel, min(problem.blocks(), processors), threads, problem, call.scale, shared=tiles.shared())


def _cache_type(call: AttentionCall) -> str:
    return tag(call.k, not call.k_scales and call.k.dtype == call.v.dtype and has_vectors(8, call.k, call.v))


def _prefill(program: Program, call: AttentionCall) -> None:
    query_type = tag(call.q, call.q.dtype == call.out.dtype and has_vectors(8, call.q, call.out))
    chunks = min(4, power_of_two(ceil_div(call.value_dim, 64)))
    problem = describe_split(program, call, 64, blocks=1, tile=64, unsplit=128)
    kernel = Kernel("prefill", "prefill", (query_type, _cache_type(call), chunks))
    slices = max(1, ceil_div(call.value_dim, 64 * chunks))
    program.launch(kernel, problem.blocks() * slices, 256, problem, call.scale, call.softcap)


def _decode(program: Program, call: AttentionCall) -> None:
    pairs, lanes = min(4, power_of_two(call.group)), power_of_two(ceil_div(max(call.dim, call.value_dim), 8))
    problem = describe_split(program, call, pairs, blocks=8, tile=32, unsplit=32)  # as many as the registers hold
    kernel = Kernel("decode", "decode", (_cache_type(call), pairs))
    program.launch(kernel, problem.blocks(), WARP, problem, lanes, call.scale, call.softcap)
