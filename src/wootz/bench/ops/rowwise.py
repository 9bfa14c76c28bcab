"""Norms, gated activations and RoPE."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench import limits
from wootz.bench.ops import in_torch, onnx_graph
from wootz.bench.ops.attention import HEADS, LENGTHS, Heads
from wootz.bench.ops.case import ROWS, Call, Case, Setup, duplicate, normal, some, wide, written_in
from wootz.bench.ops.in_torch import EPS
from wootz.bench.ops.onnx_graph import MICROSOFT, node
from wootz.bench.peers import ONNX
from wootz.core.arrays import HostArray
from wootz.core.dtypes import STORAGE, DType
from wootz.testing import assert_matches

FAMILIES = {  # their ops and widths
    "norms": (("rms_norm", "add_rms_norm"), (960, 4096)),
    "gated activations": (("silu_mul", "gelu_mul"), (2560, 14336)),
}


def cases() -> Iterator[Case]:
    builders = {"rms_norm": _rms_norm, "add_rms_norm": _add_rms_norm, "silu_mul": _silu_mul, "gelu_mul": _gelu_mul}
    for family, (names, widths) in FAMILIES.items():
        for op, width, rows, dtype in itertools.product(names, widths, ROWS, STORAGE):
            yield Case(family, op, str(width), rows, dtype.name, partial(builders[op], (rows, width), dtype))
    for dtype in STORAGE:
        build = partial(_add_rms_norm_into, (512, 4096), dtype)
        yield Case("traffic", "add_rms_norm with out and sum_out", "4096", 512, dtype.name, build)
    for heads, (rows, context), dtype in itertools.product(HEADS, sorted([*LENGTHS, (16, 16)]), STORAGE):
        build = partial(_rope, heads, rows, context, dtype)
        yield Case("RoPE", "rope", heads.over(context), rows, dtype.name, build)


def _numpy_norm(x: HostArray, weight: HostArray) -> HostArray:
    values = wide(x)
    y = values * (np.vecdot(values, values)[:, None] / x.shape[1] + EPS) ** -0.5
    y *= wide(weight)
    return y.astype(x.dtype, copy=False)


def _rms_norm(shape: tuple[int, int], dtype: DType) -> Setup:
    x, weight, picked = normal(shape, dtype, 0), normal(shape[1:], dtype, 1), some(shape[0])

    def in_onnx() -> Call:
        nodes = [node("RMSNormalization", "x,w", epsilon=EPS)]
        return onnx_graph.call(nodes, {"x": x}, constants={"w": weight})

    return Setup(
        partial(wz.rms_norm, x, weight, eps=EPS),
        lambda y: assert_matches("rms_norm", y[picked], x[picked], weight, eps=EPS),
        written_in(in_torch.rms_norm, _numpy_norm, (x, weight)) | {ONNX: in_onnx},
    )


def _add_rms_norm(shape: tuple[int, int], dtype: DType, **outputs: Any) -> Setup:
    x, residual, weight = normal(shape, dtype, 0), normal(shape, dtype, 1), normal(shape[1:], dtype, 2)
    picked = some(shape[0])

    def check(pair: tuple[HostArray, HostArray]) -> None:
        rows = tuple(result[picked] for result in pair)
        assert_matches("add_rms_norm", rows, x[picked], residual[picked], weight, eps=EPS)

    def in_numpy(x: HostArray, residual: HostArray, weight: HostArray) -> Any:
        summed = wide(x) + wide(residual)
        return _numpy_norm(summed, weight).astype(dtype, copy=False), summed.astype(dtype, copy=False)

    def in_onnx() -> Call:
        fused = node("SkipSimplifiedLayerNormalization", "x,r,w", "y,,,sum", domain=MICROSOFT, epsilon=EPS)
        return onnx_graph.call([fused], {"x": x[None], "r": residual[None]}, constants={"w": weight})

    ours = partial(wz.add_rms_norm, x, residual, weight, eps=EPS, **outputs)
    return Setup(ours, check, written_in(in_torch.add_rms_norm, in_numpy, (x, residual, weight)) | {ONNX: in_onnx})


def _add_rms_norm_into(shape: tuple[int, int], dtype: DType) -> Setup:
    """Reads two arrays and writes two others, as a copy of twice the size does."""
    out = normal(shape, dtype, 3)
    setup = _add_rms_norm(shape, dtype, out=out, sum_out=duplicate(out))
    return Setup(setup.ours, setup.check, {}, limits=limits.copy(2 * out.nbytes))


def _silu_mul(shape: tuple[int, int], dtype: DType) -> Setup:
    def argument(gate: HostArray) -> HostArray:
        return gate * 0.5

    def nodes() -> list[Any]:
        return [node("Sigmoid", "gate", "s"), node("Mul", "gate,s", "a")]  # which the runtime fuses

    return _gated("silu_mul", shape, dtype, in_torch.silu_mul, argument, nodes)


def _gelu_mul(shape: tuple[int, int], dtype: DType) -> Setup:
    def argument(gate: HostArray) -> HostArray:
        y = gate * gate
        y *= 0.044715 * math.sqrt(2 / math.pi)
        y += math.sqrt(2 / math.pi)
        y *= gate
        return y

    return _gated(
        "gelu_mul", shape, dtype, in_torch.gelu_mul, argument, lambda: [node("Gelu", "gate", "a", approximate="tanh")]
    )


def _gated(op: str, shape: tuple[int, int], dtype: DType, torch_form: Any, argument: Any, nodes: Any) -> Setup:
    """Both activations are `gate * (1 + tanh(argument(gate))) / 2`. `nodes()` compute that as "a"."""
    gate, up, picked = normal(shape, dtype, 0), normal(shape, dtype, 1), some(shape[0])

    def in_numpy(gate: HostArray, up: HostArray) -> HostArray:
        gate = wide(gate)
        y = argument(gate)
        np.tanh(y, out=y)
        y += 1
        y *= 0.5
        y *= gate
        y *= wide(up)
        return y.astype(dtype, copy=False)

    def in_onnx() -> Call:
        return onnx_graph.call([*nodes(), node("Mul", "a,up")], {"gate": gate, "up": up})

    return Setup(
        partial(getattr(wz, op), gate, up),
        lambda y: assert_matches(op, y[picked], gate[picked], up[picked]),
        written_in(torch_form, in_numpy, (gate, up)) | {ONNX: in_onnx},
    )


def _rope(heads: Heads, rows: int, context: int, dtype: DType) -> Setup:
    """Turns the query and key heads of the last `rows` tokens of a context."""
    count, half = heads.query + heads.kv, heads.size // 2
    x, positions = normal((rows, count, heads.size), dtype, 0), np.arange(context - rows, context)
    cos, sin = wz.rope_tables(heads.size, context)
    # Models look up these rows once for all layers, so the peers get them for nothing.
    own_cos, own_sin = (table[positions, None].astype(dtype) for table in (cos, sin))
    picked = some(rows)

    def in_numpy(x: HostArray, cos: HostArray, sin: HostArray) -> HostArray:
        x, cos, sin = wide(x), wide(cos), wide(sin)
        a, b = x[..., :half], x[..., half:]
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(dtype, copy=False)

    def in_onnx() -> Call:
        tables = {"cos": own_cos.reshape(1, rows, half), "sin": own_sin.reshape(1, rows, half)}
        nodes = [node("RotaryEmbedding", "x,cos,sin", num_heads=count)]
        return onnx_graph.call(nodes, {"x": x.reshape(1, rows, -1)}, constants=tables)

    return Setup(
        partial(wz.rope, x, cos, sin, positions),
        lambda y: assert_matches("rope", y[picked], x[picked], cos, sin, positions[picked]),
        written_in(in_torch.rope, in_numpy, (x, own_cos, own_sin)) | {ONNX: in_onnx},
    )
