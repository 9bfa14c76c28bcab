"""The recurrent ops at the sizes of Qwen3.5-4B and Granite 4 H Micro, and the element-wise ops around them."""

import importlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench.ops.case import Call, Case, Setup, duplicate, normal, some, torch_peers
from wootz.bench.peers import TORCH, TRANSFORMERS
from wootz.core.arrays import HostArray, to_torch
from wootz.core.dtypes import float32
from wootz.testing import assert_matches

RECURRENT, GATES = "recurrent layers", "gates and LayerNorm"
_ROWS, _WIDTH = (1, 512), 4096
_CHECKED = 8  # tokens, since the float64 reference takes them one by one
_IN_TORCH: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda torch, x: x.sigmoid(),
    "softplus": lambda torch, x: torch.nn.functional.softplus(x),
    "relu": lambda torch, x: x.relu(),
    "sigmoid_mul": lambda torch, gate, up: gate.sigmoid().mul_(up),
    "layer_norm": lambda torch, x, weight, bias: torch.layer_norm(x, weight.shape, weight, bias),
}


def cases() -> Iterator[Case]:
    builders = {"causal_conv1d": ("8192×4", _conv), "gated_delta_rule": ("32×128×128", _delta)}
    builders |= {"ssm_scan": ("64×64×128", _scan)}
    for (op, (shape, build)), rows in itertools.product(builders.items(), _ROWS):
        yield Case(RECURRENT, op, shape, rows, "float32", partial(build, rows))
    for op, rows in itertools.product(_IN_TORCH, _ROWS):
        yield Case(GATES, op, str(_WIDTH), rows, "float32", partial(_gate, op, rows))


def _gate(op: str, rows: int) -> Setup:
    shapes = [(rows, _WIDTH)] * (2 if op == "sigmoid_mul" else 1) + [(_WIDTH,)] * (2 if op == "layer_norm" else 0)
    arrays, picked = [normal(shape, float32, seed) for seed, shape in enumerate(shapes)], some(rows)
    return Setup(
        partial(getattr(wz, op), *arrays),
        lambda y: assert_matches(op, y[picked], *(x[picked] if x.ndim == 2 else x for x in arrays)),
        {TORCH: torch_peers(_IN_TORCH[op], arrays)[TORCH]},
    )


def _setup(
    op: str, by_token: dict[str, HostArray], others: dict[str, Any], state: HostArray, peer: Callable[..., Call]
) -> Setup:
    """`peer` takes transformers' module, the state and then each array by name, as tensors with a batch of one."""
    rows, function = len(next(iter(by_token.values()))), getattr(wz, op)

    def check(y: HostArray) -> None:
        first, after = {name: x[:_CHECKED] for name, x in by_token.items()}, duplicate(state)
        q_lens = [min(rows, _CHECKED)]
        function(**first, **others, state=after, q_lens=q_lens)
        assert_matches(op, (y[:_CHECKED], after), **first, **others, state=state, q_lens=q_lens)

    def theirs() -> Call:
        family = "granitemoehybrid" if op == "ssm_scan" else "qwen3_5"
        module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
        tensors = {name: to_torch(x)[None] for name, x in by_token.items()}
        tensors |= {name: to_torch(x) for name, x in others.items() if isinstance(x, np.ndarray)}
        return peer(module, to_torch(duplicate(state)), **tensors)

    lengths = {} if rows == 1 else {"q_lens": np.array([rows])}
    return Setup(
        partial(function, **by_token, **others, state=duplicate(state), **lengths), check, {TRANSFORMERS: theirs}
    )


def _shares(shape: tuple[int, ...], seed: int) -> HostArray:
    return np.random.default_rng(seed).random(shape, np.float32)


def _conv(rows: int) -> Setup:
    def peer(module: Any, state: Any, x: Any, weight: Any) -> Call:
        x, state = x.transpose(1, 2), state.transpose(1, 2).contiguous()  # as its models hold them
        if rows == 1:
            return lambda: module.causal_conv1d_update(x, state, weight, None, "silu").transpose(1, 2)
        return lambda: module.causal_conv1d_fn(x, weight, None, "silu").transpose(1, 2)

    others = {"weight": normal((8192, 4), float32, 1), "activation": "silu"}
    return _setup(
        "causal_conv1d", {"x": normal((rows, 8192), float32, 0)}, others, wz.zeros((1, 3, 8192), float32), peer
    )


def _delta(rows: int) -> Setup:
    def peer(module: Any, state: Any, q: Any, k: Any, v: Any, g: Any, beta: Any) -> Call:
        rule = module.torch_recurrent_gated_delta_rule if rows == 1 else module.torch_chunk_gated_delta_rule
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return lambda: rule(q, k, v, g=g, beta=beta, **options)[0]

    arrays = {name: normal((rows, 32 if name == "v" else 16, 128), float32, seed) for seed, name in enumerate("qkv")}
    arrays |= {"g": -_shares((rows, 32), 0) / 4, "beta": _shares((rows, 32), 1)}
    return _setup("gated_delta_rule", arrays, {}, normal((1, 32, 128, 128), float32, 3), peer)


def _scan(rows: int) -> Setup:
    def peer(module: Any, state: Any, x: Any, dt: Any, b: Any, c: Any, a: Any, d: Any) -> Call:
        if rows == 1:
            by_channel = dt[0, :, :, None].expand(1, 64, 64), a[:, None, None].expand(64, 64, 128)
            return partial(module.mamba2_selective_state_update, state, x[0], *by_channel, b[0], c[0], d[:, None])
        options = {"chunk_size": 256, "D": d, "initial_states": state, "return_final_states": True}
        return lambda: module.mamba2_chunk_scan(x, dt, a, b, c, **options)[0]

    arrays = {"x": normal((rows, 64, 64), float32, 0), "dt": _shares((rows, 64), 0) / 4}
    arrays |= {name: normal((rows, 1, 128), float32, seed) for seed, name in enumerate("bc", 1)}
    others = {"a": -_shares((64,), 1), "d": _shares((64,), 2)}
    return _setup("ssm_scan", arrays, others, normal((1, 64, 64, 128), float32, 3), peer)
