"""Other definitions of the ops that are in use. A wrong result that fits one of them is reported so."""

from collections.abc import Callable, Iterator

import numpy as np

from wootz.core.arrays import HostArray
from wootz.core.dtypes import INDICES, DType
from wootz.core.op import OPS
from wootz.core.quantized import Quantized
from wootz.core.weight import unpacked
from wootz.ops.formulas import rounded, wide
from wootz.testing.bounds import BOUNDS, rows
from wootz.testing.bounds.interval import Bound, last_place, stored
from wootz.testing.problem import Problem
from wootz.testing.verdict import Outputs, fits

# A description, and the problem or the bounds under that convention.
Alternatives = Iterator[tuple[str, Problem | list[Bound]]]


def identify(problem: Problem, outputs: Outputs) -> str | None:
    """The first other convention under which all outputs are right, if they are wrong under ours."""
    got = [outputs[name] for name in problem.outputs]
    specs = [(spec.shape, spec.dtype) for spec in problem.outputs.values()]
    if problem.op.name not in BOUNDS or [(array.shape, array.dtype) for array in got] != specs:
        return None
    bounds_of = BOUNDS[problem.op.name]
    with np.errstate(all="ignore"):
        ours = bounds_of(problem)
        if fits(got, ours):
            return None
        for family in (_FAMILIES.get(problem.op.name), _truncation):
            for description, other in family(problem, ours) if family else ():
                if fits(got, bounds_of(other) if isinstance(other, Problem) else other):
                    return description
    return None


def _norm(problem: Problem, ours: list[Bound]) -> Alternatives:
    x = ours[1].exact if len(ours) > 1 else wide(problem["x"])
    if problem["weight"] is not None:
        if problem["round_normed"] is not None:
            yield "one rounding at the end, without round_normed", problem.but(round_normed=None)
        elif (dtype := problem["x"].dtype).itemsize == 2:
            description = f"rounding to {dtype} before the weight, as round_normed={dtype} does"
            yield description, problem.but(round_normed=dtype)
        offset = 0.0 if problem["weight_offset"] else 1.0
        yield f"weight_offset={offset:g}", problem.but(weight_offset=offset)
    if len(ours) > 1:
        unrounded = wide(problem["x"]) + wide(problem["residual"])
        yield "normalizing the sum before it is rounded", [rows.normed(problem, unrounded), ours[1]]
    squares, eps = np.mean(x * x, problem["axis"], keepdims=True), problem["eps"]
    outside = ours[0].exact * np.sqrt(squares + eps) / (np.sqrt(squares) + eps)
    yield "eps added outside the root", [ours[0].moved_to(outside), *ours[1:]]
    for other in (1e-5, 1e-6):
        yield f"eps={other:g}", problem.but(eps=other)


def _activation(problem: Problem, ours: list[Bound]) -> Alternatives:
    options = {name: problem[name] for name in problem.op.options}
    if options.get("approximate") == "tanh":
        yield 'the erf form of GELU, approximate="none"', problem.but(approximate="none")
    elif options:
        yield 'the tanh form of GELU, approximate="tanh"', problem.but(approximate="tanh")
    if "gate" in problem.arguments:
        gate, up = problem["gate"], problem["up"]
        yield "gate and up exchanged", problem.but(gate=up, up=gate)
        alone = Problem(OPS[problem.op.name.removesuffix("_mul")], {"x": gate} | options, problem.outputs)
        (bound,) = BOUNDS[alone.op.name](alone)
        a, b = (rounded(end, gate.dtype) * wide(up) for end in (bound.low, bound.high))
        product = Bound(ours[0].exact, np.minimum(a, b), np.maximum(a, b))
        yield f"rounding the activation to {gate.dtype} before the product", [product]


def _rope(problem: Problem, ours: list[Bound]) -> Alternatives:
    pairing = "half-split pairs, interleaved=False" if problem["interleaved"] else "interleaved pairs, interleaved=True"
    yield pairing, problem.but(interleaved=not problem["interleaved"])
    yield "rotating the other way", problem.but(sin=-problem["sin"])


def _attention(problem: Problem, ours: list[Bound]) -> Alternatives:
    is_dense = problem.op.name == "attention"
    if is_dense and problem["causal"]:
        age = np.arange(problem["q"].shape[1])[:, None] - np.arange(problem["k"].shape[1])
        mask = (age >= 0) & (age < (problem["window"] or len(age)))
        mask = mask if problem["mask"] is None else mask & problem["mask"]
        yield "a causal mask aligned to the top left", problem.but(causal=False, window=None, mask=mask)
    if is_dense and problem["mask"] is not None:
        yield "a mask in which True hides a key", problem.but(mask=~problem["mask"])
    if problem["window"] is not None:
        yield (
            "a window that does not count the query's own position",
            problem.but(window=problem["window"] + 1),
        )
    names = ("k", "v") if is_dense else ("k_cache", "v_cache")
    heads = np.arange(problem["q"].shape[-2]) % problem[names[0]].shape[2]
    yield (
        "query head h reading KV head h % Hkv",
        problem.but(**{name: problem[name][:, :, heads] for name in names}),
    )
    yield "no scaling of the scores", problem.but(scale=1.0)


def _linear(problem: Problem, ours: list[Bound]) -> Alternatives:
    if problem["activations"] == "exact" and isinstance(unpacked(problem["weight"]), Quantized):
        yield 'rounding x to 8 bits, as activations="int8" allows', problem.but(activations="int8")
    if problem["bias"] is not None:
        (bound,) = BOUNDS["linear"](problem.but(bias=None))
        dtype, bias = problem.outputs["out"].dtype, wide(problem["bias"])
        low, high = (rounded(end, dtype) + bias for end in (bound.low, bound.high))
        yield f"rounding the product to {dtype} before the bias", [Bound(ours[0].exact, low, high)]


def _argmax(problem: Problem, ours: list[Bound]) -> Alternatives:
    logits = wide(problem["logits"])
    last = logits.shape[-1] - 1 - problem.but(logits=logits[..., ::-1]).exact()
    yield "ties going to the highest id", [Bound.exactly(last)]
    yield "NaN ranking above every number", [Bound.exactly(logits.argmax(-1))]


def _truncation(problem: Problem, ours: list[Bound]) -> Alternatives:
    dtypes = [spec.dtype for spec in problem.outputs.values()]
    if dtypes[0] not in INDICES and dtypes[0].itemsize == 2:
        cut = [
            Bound(bound.exact, _toward_zero(bound.low, dtype), _toward_zero(bound.high, dtype))
            for bound, dtype in zip(ours, dtypes, strict=True)
        ]
        yield "truncation instead of rounding to nearest", cut


def _toward_zero(values: HostArray, dtype: DType) -> HostArray:
    step = last_place(values, dtype)
    return wide(stored(np.trunc(values / step) * step, dtype))


_FAMILIES: dict[str, Callable[[Problem, list[Bound]], Alternatives]] = {
    **dict.fromkeys(("rms_norm", "add_rms_norm"), _norm),
    **dict.fromkeys(("gelu", "gelu_mul", "silu_mul"), _activation),
    **dict.fromkeys(("attention", "paged_attention"), _attention),
    "argmax": _argmax,
    "linear": _linear,
    "rope": _rope,
}
