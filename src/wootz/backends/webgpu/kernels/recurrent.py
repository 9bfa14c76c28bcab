"""This module plans convolution.wgsl, and recurrence.wgsl with the gates.wgsl that goes before it."""

from typing import Any

from wootz.backends.webgpu.program import Program, View, vectors_in
from wootz.core.dtypes import float32
from wootz.core.errors import UnsupportedError
from wootz.core.recurrent import NORM_EPS, count_sequences
from wootz.core.sizes import ceil_div
from wootz.core.spec import Spec

_THREADS = 64
# WGSL promises a thread 8 KiB of variables.
_MOST_TAPS = 240
_MOST_DEPTH = 2048


def causal_conv1d(
    program: Program,
    x: Spec,
    weight: Spec,
    state: Spec,
    bias: Spec | None,
    out: Spec,
    activation: str | None,
    **indices: Spec | None,
) -> None:
    (tokens, channels), taps, slices = x.shape, weight.shape[1], ceil_div(vectors_in(x), _THREADS)
    if taps > _MOST_TAPS:
        raise UnsupportedError(f"keeps the taps in a thread's variables, and so takes at most {_MOST_TAPS}")
    arguments = _spans(program, tokens, state, **indices)
    arguments |= {"x": program.vectors(x), "weight": program.numbers(weight), "bias": bias and program.vectors(bias)}
    arguments |= {"channels": channels, "vectors": vectors_in(x), "slices": slices}
    with program.writing(out) as result, program.writing(state, merges_axes=False, keeps=True) as kept:
        arguments |= {"out": result, "state": kept}
        groups, turns = arguments["spans"] * slices, (tokens + 2) * (taps + 1) + arguments["spans"] // _THREADS + 64
        program.dispatch("convolution", groups, _THREADS, arguments, turns, taps=taps, activation=activation)


def gated_delta_rule(
    program: Program, q: Spec, k: Spec, v: Spec, g: Spec, beta: Spec, scale: float | None, normalize: bool, **rest: Any
) -> None:
    shared = _shared(program, q, k, v)
    gates = {"g": program.numbers(g), "beta": program.numbers(beta), "eps": NORM_EPS if normalize else None}
    program.dispatch("gates", g.size, 32, shared | gates, vectors_in(k) // 32 + 64)
    shared["scale"] = k.shape[-1] ** -0.5 if scale is None else scale
    _recur(program, shared, v, {"is_delta": True}, **rest)


def ssm_scan(program: Program, x: Spec, dt: Spec, a: Spec, b: Spec, c: Spec, d: Spec | None, **rest: Any) -> None:
    shared = _shared(program, c, b, x)
    gates = {"dt": program.numbers(dt), "a": program.numbers(a), "d": program.numbers(d)}
    program.dispatch_threads("gates", dt.size, gates | {name: shared[name] for name in ("gates", "tokens", "heads")})
    _recur(program, shared, x, {"is_delta": False, "skips": d is not None}, **rest)


def _shared(program: Program, q: Spec, k: Spec, v: Spec) -> dict[str, Any]:
    """Returns the arguments that both shaders take."""
    if k.shape[-1] > _MOST_DEPTH:
        raise UnsupportedError(f"keeps a state in its threads' variables, and so sums at most {_MOST_DEPTH} channels")
    tokens, heads, _ = v.shape
    return {
        "q": program.vectors(q, merges_axes=False),
        "k": program.vectors(k, merges_axes=False),
        "gates": View("vectors", program.scratch((4 * tokens * heads,), float32)),
        "tokens": tokens,
        "heads": heads,
        "group": heads // k.shape[1],
        "depth_vectors": vectors_in(k),
    }


def _recur(
    program: Program,
    shared: dict[str, Any],
    v: Spec,
    options: dict[str, Any],
    state: Spec,
    out: Spec,
    **indices: Spec | None,
) -> None:
    (tokens, heads, _), slices = v.shape, ceil_div(vectors_in(v), 4)
    arguments = shared | _spans(program, tokens, state, **indices)
    arguments |= {"v": program.vectors(v, merges_axes=False), "vectors": vectors_in(v), "slices": slices}
    arguments |= {"state_rows": state.shape[2], "state_vectors": vectors_in(state)}
    with (
        program.writing(out, merges_axes=False) as result,
        program.writing(state, merges_axes=False, keeps=True) as kept,
    ):
        arguments |= {"out": result, "state": kept}
        groups, turns = arguments["spans"] * heads * slices, tokens + arguments["spans"] // _THREADS + 64
        blocks = ceil_div(shared["depth_vectors"], 16)
        program.dispatch("recurrence", groups, _THREADS, arguments, turns, blocks=blocks, **options)


def _spans(program: Program, tokens: int, state: Spec, q_lens: Spec | None, slots: Spec | None) -> dict[str, Any]:
    """Returns the arguments of spans.wgsl. The rows that no sequence has are one more span."""
    if (tokens + 2) * _THREADS >= 2**32:
        raise UnsupportedError("counts a call's tokens only to 2**26")
    sequences = count_sequences(tokens, q_lens, slots)
    return {
        "q_lens": program.numbers(q_lens),
        "slots": program.numbers(slots),
        "tokens": tokens,
        "sequences": sequences,
        "spans": sequences + 1 if q_lens or sequences < tokens else sequences,
        "states": state.shape[0],
    }
