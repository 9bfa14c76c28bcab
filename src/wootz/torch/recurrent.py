"""Takes the place of the functions of transformers' recurrent layers: the convolution, the delta rule and the scan.

Each takes the original's arguments. For a call that it leaves to that, it writes nothing and returns NotImplemented.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

import wootz as wz
from wootz.torch.proofs import Draws, Function, Tensor, agree, outcome

Example = tuple[tuple[Any, ...], dict[str, Any]]
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_PACKING = ("cu_seqlens", "seq_idx")  # the options that put several sequences in one row


def _lengths(x: Tensor) -> list[int] | None:
    return None if x.shape[1] == 1 else [x.shape[1]] * x.shape[0]


def _state(initial: Tensor, x: Tensor, *shape: int) -> Tensor:
    if initial is None:
        return x.new_zeros(len(x), *shape, dtype=torch.float32)
    return initial.to(torch.float32, copy=True)


def _convolve(
    hidden_states: Tensor, weight: Tensor, bias: Tensor = None, activation: Any = None, dilation: int = 1, **_: Any
) -> Any:
    if dilation != 1 or activation not in _ACTIVATIONS:
        return NotImplemented
    x = hidden_states.transpose(1, 2)
    state = _state(None, x, weight.shape[1] - 1, len(weight))
    out = wz.causal_conv1d(
        x.flatten(0, 1), weight, state, bias, q_lens=_lengths(x), activation=_ACTIVATIONS[activation]
    )
    return out.view(x.shape).transpose(1, 2)


def _convolve_one(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor = None, activation: Any = None
) -> Any:
    if hidden_states.shape[2] != 1 or not 1 < conv_state.shape[2] == weight.shape[1] or activation not in _ACTIVATIONS:
        return NotImplemented
    inputs = conv_state.transpose(1, 2)  # it keeps one more than the next step needs
    state = wz.copy(inputs[:, 1:], out_dtype="float32")
    wz.copy(state[:, 0], out=inputs[:, 0])
    out = wz.causal_conv1d(hidden_states[..., 0], weight, state, bias, activation=_ACTIVATIONS[activation])
    wz.copy(state, out=inputs[:, 1:])
    return out[..., None]


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Any:
    state = _state(initial_state, value, value.shape[2], key.shape[3], value.shape[3])
    q, k, v, g, beta = (x.flatten(0, 1) for x in (query, key, value, g, beta))
    out = wz.gated_delta_rule(q, k, v, g, beta, state, q_lens=_lengths(value), normalize=use_qk_l2norm_in_kernel)
    return out.view(value.shape).to(query.dtype), state if output_final_state else None


def _time_steps(dt: Tensor, bias: Tensor, softplus: bool) -> Tensor:
    dt = dt if bias is None else dt + bias.to(dt.dtype)
    return torch.nn.functional.softplus(dt) if softplus else dt


def _scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor = None,
    *,
    dt_bias: Tensor = None,
    initial_states: Tensor = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    z: Tensor = None,
    **_: Any,
) -> Any:
    if z is not None:
        return NotImplemented
    state = _state(initial_states, hidden_states, *hidden_states.shape[2:], B.shape[3])
    dt = _time_steps(dt, dt_bias, dt_softplus).clamp(*dt_limit)
    x, dt, b, c = (each.flatten(0, 1) for each in (hidden_states.float(), dt, B, C))
    out = wz.ssm_scan(x, dt, A, b, c, state, D, q_lens=_lengths(hidden_states)).view(hidden_states.shape)
    return (out, state) if return_final_states else out


def _scan_one(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor = None,
    *,
    dt_bias: Tensor = None,
    dt_softplus: bool = False,
    z: Tensor = None,
    **_: Any,
) -> Any:
    # Mamba-2 has one of each for a head, which its callers expand over the head's channels.
    if z is not None or D is None or dt_bias is None or state.dtype != torch.float32 or A.ndim != 3:
        return NotImplemented
    if any((dt.stride(-1), *A.stride()[1:], D.stride(-1), dt_bias.stride(-1))):
        return NotImplemented
    dt = _time_steps(dt[..., 0], dt_bias[:, 0], dt_softplus)
    return wz.ssm_scan(hidden_states, dt, A[:, 0, 0], B, C, state, D[:, 0])


def _convolve_examples(draw: Draws) -> list[Example]:
    return [
        ((draw(2, 6, 5), draw(6, 4), draw(6)), {"activation": "silu"}),
        ((draw(2, 6, 1), draw(6, 3), None), {"activation": None}),
    ]


def _convolve_one_examples(draw: Draws) -> list[Example]:
    return [
        ((draw(2, 6, 1), draw(2, 6, 4), draw(6, 4), draw(6)), {"activation": "silu"}),
        ((draw(2, 6, 1), draw(2, 6, 3), draw(6, 3), None), {"activation": None}),
    ]


def _delta_rule_examples(draw: Draws) -> list[Example]:
    def example(**options: Any) -> Example:
        gates = {"g": -draw(2, 3, 2).abs(), "beta": draw(2, 3, 2).sigmoid()}
        return (draw(2, 3, 2, 4), draw(2, 3, 2, 4), draw(2, 3, 2, 6)), gates | options

    return [example(), example(initial_state=draw(2, 2, 4, 6), output_final_state=True, use_qk_l2norm_in_kernel=True)]


def _scan_examples(draw: Draws) -> list[Example]:
    inputs = draw(2, 5, 4, 3), draw(2, 5, 4), -draw(4).abs(), draw(2, 5, 2, 6), draw(2, 5, 2, 6)
    options = {"D": draw(4), "dt_bias": draw(4), "dt_softplus": True, "dt_limit": (0.3, 1.0), "chunk_size": 4}
    return [(inputs, options), (inputs, options | {"initial_states": draw(2, 4, 3, 6), "return_final_states": True})]


def _scan_one_examples(draw: Draws) -> list[Example]:
    dt, a = draw(2, 4, 1).expand(2, 4, 3), -draw(4, 1, 1).abs()
    inputs = draw(2, 4, 3, 6), draw(2, 4, 3), dt, a.expand(4, 3, 6), draw(2, 2, 6), draw(2, 2, 6)
    return [((*inputs, draw(4, 1).expand(4, 3)), {"dt_bias": draw(4, 1).expand(4, 3), "dt_softplus": True})]


# By the name that the function has in transformers' files.
FUNCTIONS: dict[str, tuple[Function, Callable[[Draws], list[Example]]]] = {
    "causal_conv1d_fn": (_convolve, _convolve_examples),
    "causal_conv1d_update": (_convolve_one, _convolve_one_examples),
    "torch_chunk_gated_delta_rule": (_delta_rule, _delta_rule_examples),
    "torch_recurrent_gated_delta_rule": (_delta_rule, _delta_rule_examples),
    "mamba2_chunk_scan": (_scan, _scan_examples),
    "mamba2_selective_state_update": (_scan_one, _scan_one_examples),
}


def replacement(name: str, original: Function) -> Function | None:
    """Returns a function that is shown to equal the original, in its results and in what it writes, if there is one."""
    ours, examples = FUNCTIONS[name]

    def effects(function: Function) -> Any:
        return outcome(lambda: tuple((function(*inputs, **options), inputs) for inputs, options in examples(Draws())))

    if not agree(effects(inspect.unwrap(original)), effects(ours)):
        return None

    @functools.wraps(original)
    def call(*inputs: Any, **options: Any) -> Any:
        is_packed = any(options.get(name) is not None for name in _PACKING)
        is_ours = not is_packed and inputs and inputs[0].is_cpu and inputs[0].numel()
        result = ours(*inputs, **options) if is_ours else NotImplemented
        return original(*inputs, **options) if result is NotImplemented else result

    return call
