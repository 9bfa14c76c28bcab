"""The speeds that the project aims for, and whether a run reached them."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from wootz.bench import random_experts
from wootz.bench.models import cache, hybrids, loading, passes, patched, requests, serving, speculation, startup, strain
from wootz.bench.models.speed import ROUNDED, WORKS
from wootz.bench.models.subject import CHECKPOINT, FILE_TYPES, FURTHER_TYPES, PATCHED, QUANTIZED
from wootz.bench.ops import overhead
from wootz.bench.ops.attention import LATENT
from wootz.bench.ops.axes import AXES
from wootz.bench.ops.linear import Q4_K
from wootz.bench.ops.recurrent import RECURRENT
from wootz.bench.peers import LLAMA, OPENVINO, TORCH, TRANSFORMERS
from wootz.bench.results import OURS, Measurement, Run
from wootz.testing.cases.weights import FURTHER_FORMATS

_SMALL, _MEDIUM, _LARGE = "SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B"
_GRANITE = "granite-3.1-1b-a400m-instruct"
_FAMILIES = ("norms", "gated activations", "RoPE", "sampling")
RATIO, SHARE, SECONDS = "{:.2f}×", "{:.0%}", "{:.1f} s"


@dataclass(frozen=True)
class Target:
    text: str
    goal: float
    where: dict[str, tuple[object, ...]]  # the values that a measurement's fields need to have
    figure: Callable[[Measurement], float | None] = lambda measurement: measurement.lead
    style: str = RATIO
    at_most: bool = False
    of_mean: bool = False  # holds for the geometric mean, not for each case
    or_share: float | None = None  # a case that has this share of the machine's limit meets it too

    def covers(self, measurement: Measurement) -> bool:
        return all(getattr(measurement, name) in values for name, values in self.where.items())

    def reaches(self, figure: float) -> bool:
        return figure <= self.goal if self.at_most else figure >= self.goal


class Verdict(NamedTuple):
    target: Target
    outcome: str  # "met", "missed", "not measured", or "met so far" in a run that lacks cases or peers
    figure: float | None  # the worst case's, or the mean
    cases: int
    misses: list[tuple[str, float | None]]  # each case below the goal, worst first; None for a wrong result


def verdicts(run: Run) -> list[Verdict]:
    return [
        _judge(target, run)
        for target in (_gpu_targets(run.machine["device"]) if "device" in run.machine else _targets())
    ]


def _judge(target: Target, run: Run) -> Verdict:
    covered = [measurement for measurement in run.measurements if target.covers(measurement)]
    misses: list[tuple[str, float | None]] = [(case.title, None) for case in covered if case.fault]
    figures = [(case.title, figure) for case in covered if (figure := target.figure(case)) is not None]
    figures.sort(key=lambda item: item[1], reverse=target.at_most)
    cases = len(misses) + len(figures)
    if not figures:
        return Verdict(target, "missed" if misses else "not measured", None, cases, misses)
    if target.of_mean:
        overall = statistics.geometric_mean(figure for _, figure in figures)
    else:
        overall = figures[0][1]
        at_limit = {case.title for case in covered if target.or_share and (case.share or 0) >= target.or_share}
        misses += [(title, figure) for title, figure in figures if not target.reaches(figure) and title not in at_limit]
    # A peer that failed might have been the fastest.
    failed = any(reason.startswith("failed") for case in covered for reason in case.missing.values())
    met = "met" if run.is_whole and not failed else "met so far"
    is_missed = misses or (target.of_mean and not target.reaches(overall))
    return Verdict(target, "missed" if is_missed else met, overall, cases, misses)


def _of(peer: str) -> Callable[[Measurement], float | None]:
    """Compares with the fastest variant of one peer."""
    return lambda case: case.speedup(case.fastest_peer(peer))


def _model(text: str, goal: float, peer: str, work: str, types: tuple[str, ...], *sizes: str) -> Target:
    where = {"group": ("model",), "name": (WORKS[work].title,), "type": types, "shape": sizes or (_SMALL, _MEDIUM)}
    return Target(text, goal, {**where}, _of(peer))


def _large_model_targets() -> Iterator[Target]:
    def share(of: Target, text: str, goal: float) -> Target:
        return replace(of, text=text, goal=goal, figure=lambda case: case.share, style=SHARE)

    text = "Prefill of 512 tokens, 1.7B Q4_K_M"
    yield (prefill := _model(f"{text}, against llama.cpp", 2.8, LLAMA, "prefill", ("Q4_K_M",), _LARGE))
    yield _model(f"{text}, against OpenVINO", 1.3, OPENVINO, "prefill", ("Q4_K_M",), _LARGE)
    yield share(prefill, f"{text}, share of the int8 peak", 0.7)
    text = "Decode, 1.7B Q4_K_M and Q8_0"
    yield (decode := _model(f"{text}, against llama.cpp", 1.1, LLAMA, "decode", ("Q4_K_M", "Q8_0"), _LARGE))
    yield share(decode, f"{text}, share of read bandwidth", 0.9)
    file: dict[str, tuple[object, ...]] = {"shape": (_LARGE,), "type": ("Q4_K_M",)}
    for rows, goal in zip(passes.ROWS, (1.15, 1.7), strict=True):
        text = f"Time of a pass of {rows} rows over that of one, 1.7B Q4_K_M; or else 70% of the int8 peak"
        where = file | {"group": (passes.GROUP,), "rows": (rows,)}
        yield Target(text, goal, where, _slowing, at_most=True, or_share=0.7)
    text = f"Decode after {cache.CONTEXT:,} tokens, 1.7B Q4_K_M, with an int8 cache against a float16 one"
    yield Target(text, 1.3, file | {"group": (cache.GROUP,)})
    yield Target("Loading 1.7B Q4_K_M from the page cache, against llama.cpp", 1, file | {"name": (loading.LOADING,)})
    where = {"shape": (_LARGE,), "name": (loading.QUANTIZING,)}
    yield Target("`quantize=` while loading 1.7B, in source weights", 1, where, _rate, "{:.2f} GB/s")


def _format_targets() -> Iterator[Target]:
    def over_q4_k(case: Measurement) -> float | None:
        speedup = case.speedup(Q4_K)
        return speedup and 1 / speedup

    for work, goal in (("prefill", 2), ("decode", 1.1)):
        text = f"{WORKS[work].title.capitalize()}, 1.7B {' and '.join(FURTHER_TYPES)}, against llama.cpp"
        yield _model(text, goal, LLAMA, work, FURTHER_TYPES, _LARGE)
    types = tuple(format.lower() for format in FURTHER_FORMATS)
    for rows, words in ((512, "512 rows"), (1, "one row")):
        text = f"Time of `linear` in each further format over Q4_K's, 4096×4096 at {words}"
        yield Target(text, 1.3, {"group": ("linear",), "rows": (rows,), "type": types}, over_q4_k, at_most=True)


def _engine_targets() -> Iterator[Target]:
    file: dict[str, tuple[object, ...]] = {"shape": (_LARGE,), "type": ("Q4_K_M",)}
    for case, goal in zip(speculation.CASES, (1.3, 1.9, 2.2, 0.97), strict=True):
        text = f"Speculation, 1.7B Q4_K_M: {case.title}, against plain decoding"
        yield Target(text, goal, file | {"group": (speculation.GROUP,), "name": (case.title,)})
    for rival, goal in ((speculation.PLAIN, 4), (LLAMA, 2)):
        text = f"New tokens of {requests.REQUESTS} requests that arrive over time at 1.7B Q4_K_M, beside {rival}"
        yield Target(text, goal, file | {"group": (requests.ARRIVALS,)}, _of(rival))
    text = f"First token of a second turn after {requests.CONVERSATION:,} tokens, 1.7B Q4_K_M, against the first turn's"
    yield Target(text, 10, file | {"group": (requests.SECOND_TURN,)})


def _serving_targets() -> Iterator[Target]:
    file: dict[str, tuple[object, ...]] = {"group": (serving.GROUP,), "shape": (_LARGE,), "type": ("Q4_K_M",)}
    text = "One stream through HTTP, 1.7B Q4_K_M, share of `model.stream`'s speed"
    yield Target(text, 0.95, file | {"name": (serving.ONE,)}, style=SHARE)
    text = f"{serving.CLIENTS} clients at once, 1.7B Q4_K_M, against llama-cpp-python's server"
    yield Target(text, 2, file | {"name": (serving.MANY,)})


def _expert_targets() -> Iterator[Target]:
    for size, title, prefill, decode in (
        (_GRANITE, "Granite 1B-A400M Q4_K_M", 3, 1.3),
        (random_experts.NAME, "three layers of Qwen3-30B-A3B's shape with random weights", 2.5, 1.15),
    ):
        yield _model(f"Prefill of 512 tokens, {title}, against llama.cpp", prefill, LLAMA, "prefill", ("Q4_K_M",), size)
        yield _model(f"Decode, {title}, against llama.cpp", decode, LLAMA, "decode", ("Q4_K_M",), size)
    text = "Decode, Granite 1B-A400M Q4_K_M, share of read bandwidth, counting the chosen experts"
    yield replace(
        _model(text, 0.85, LLAMA, "decode", ("Q4_K_M",), _GRANITE), figure=lambda case: case.share, style=SHARE
    )


def _small_model_targets() -> Iterator[Target]:
    yield _model(
        "Decode of BF16, Q8_0 and Q4_K_M, 135M and 360M, against llama.cpp", 1.1, LLAMA, "decode", FILE_TYPES[:3]
    )
    yield _model("Decode of Q4_0, 135M and 360M, against llama.cpp", 1.2, LLAMA, "decode", ("Q4_0",))
    yield _model("Prefill of 512 tokens, quantized 135M and 360M, against llama.cpp", 1.3, LLAMA, "prefill", QUANTIZED)
    yield _model('Prefill of BF16 with `dtype="bfloat16"`, against llama.cpp', 1.3, LLAMA, "prefill", (ROUNDED,))
    yield _model("Prefill of 512 tokens, 360M Q4_0, against OpenVINO", 1.2, OPENVINO, "prefill", ("Q4_0",), _MEDIUM)
    yield _model("Decode after 2048 tokens, 135M Q8_0, against llama.cpp", 1.5, LLAMA, "long", ("Q8_0",), _SMALL)
    yield _model("Eight sequences at once, 360M Q4_0, against llama.cpp", 1.2, LLAMA, "batch", ("Q4_0",), _MEDIUM)
    yield _model("Prefill of 512 tokens, 135M, against transformers", 1, TRANSFORMERS, "prefill", (CHECKPOINT,), _SMALL)
    yield _model("Decode, 135M, against transformers", 3, TRANSFORMERS, "decode", (CHECKPOINT,), _SMALL)
    for (kind, options), goal in zip(PATCHED.items(), (1.5, 2), strict=True):
        text = f"Decode of a patched 135M in bfloat16{' with Q4_0' if options else ''}, against unpatched bfloat16"
        yield _model(text, goal, f"{TRANSFORMERS} bfloat16", "decode", (kind,), _SMALL)
    text = "Prefill of a patched 135M, against unpatched in its best type"
    yield _model(text, 1, TRANSFORMERS, "prefill", (*PATCHED,), _SMALL)


def _hybrid_targets() -> Iterator[Target]:
    for name, shape, goals in (
        (hybrids.QWEN, "Qwen3.5-4B", (3, 1.2)),
        (hybrids.GRANITE, "Granite 4 H Micro", (2.5, 1.15)),
    ):
        for work, goal in zip(("prefill", "decode"), goals, strict=True):
            text = (
                f"{WORKS[work].title.capitalize()}, eight random layers of {shape} in Q4_K_M with a vocabulary of 16k"
            )
            yield _model(f"{text}, against llama.cpp", goal, LLAMA, work, (hybrids.TYPE,), name)
    yield Target("Each recurrent op at 1 and 512 tokens, against transformers", 5, {"group": (RECURRENT,)})


def _patch_targets() -> Iterator[Target]:
    text = "Decode of a patched model, in bfloat16 and with Q4_0, share of the runner's speed on the same weights"
    yield Target(text, 0.7, {"group": (patched.GROUP,)}, lambda case: case.speedup(patched.RUNNER), SHARE)
    for size, title in ((_GRANITE, "Granite 1B-A400M"), (patched.QWEN, "random Qwen3.5 of eight layers")):
        for kind, options in PATCHED.items():
            text = f"Decode of a patched {title}{' with Q4_0' if options else ''}, against unpatched, in bfloat16"
            where: dict[str, tuple[object, ...]] = {"group": (patched.GROUP,), "shape": (size,), "type": (kind,)}
            yield Target(text, 3, where, _of(patched.UNPATCHED))
    text = "What an eager op takes longer on torch tensors than on NumPy arrays"
    yield Target(text, 5, {"group": (overhead.GROUP,)}, overhead.extra_microseconds, "{:.1f} µs", at_most=True)


def _targets() -> Iterator[Target]:
    yield from _large_model_targets()
    yield from _format_targets()
    yield from _engine_targets()
    yield from _small_model_targets()
    yield from _hybrid_targets()
    yield from _expert_targets()
    yield from _serving_targets()
    yield from _patch_targets()
    every_op = {"group": (*_FAMILIES, "attention", "linear")}
    yield Target("Each op, shape and type, against the fastest peer", 0.95, {**every_op})
    for family in _FAMILIES:
        text = f"Geometric mean of {family} at 512 rows, against the fastest peer"
        yield Target(text, 1.5, {"group": (family,), "rows": (512,)}, of_mean=True)
    for text, goal, group, rows in (
        ("`linear` in every format at 512 rows, share of float32 FMA peak", 0.75, "linear", 512),
        ("`linear` in every format at one row, share of read bandwidth", 0.85, "linear", 1),
        ("`add_rms_norm` on 512×4096 with `out` and `sum_out`, share of a copy's speed", 0.8, "traffic", 512),
        ("Latent attention of one token, share of float32 FMA peak", 0.7, LATENT, 1),
    ):
        yield Target(text, goal, {"group": (group,), "rows": (rows,)}, lambda case: case.share, SHARE)

    yield Target("Norms and softmax along another axis than the last, against torch", 1, {"group": (AXES,)}, _of(TORCH))

    def norm(text: str, goal: float, op: str, rows: int) -> Target:
        where = {"name": (op,), "shape": ("4096",), "rows": (rows,)}
        return Target(text, goal, {**where}, lambda case: case.speedup(TORCH))

    yield norm("`add_rms_norm` on 512×4096, against torch", 2, "add_rms_norm", 512)
    yield norm("One eager `rms_norm` of 1×4096, against torch", 3, "rms_norm", 1)
    for name, goal in ((startup.WARM, 3), (startup.COLD, 40)):
        text = f"`wootz generate`, 135M: {name}"
        yield Target(text, goal, {"name": (name,), "shape": (_SMALL,)}, _seconds, SECONDS, at_most=True)
    text = "Slowing of decode by twice as many threads as cores, or by a busy neighbour"
    yield Target(text, 3, {"name": strain.CROWDED}, _slowing, at_most=True)
    where: dict[str, tuple[object, ...]] = {"name": (strain.INTERRUPTED,)}
    yield Target("The slowest answer to Ctrl-C in a long prefill", 1, where, _slowest, "{:.2f} s", at_most=True)


def _gpu_targets(device: str) -> Iterator[Target]:
    def of_copy(text: str, goal: float, **where: tuple[object, ...]) -> Target:
        return Target(f"{text}, share of a copy's speed", goal, where, lambda case: case.share, SHARE)

    def of_torch(text: str, goal: float, **where: tuple[object, ...]) -> Target:
        return Target(text, goal, where, lambda case: case.speedup(TORCH))

    if device.startswith("webgpu"):
        norms = tuple(f"{op} 4× in a graph" for op in ("rms_norm", "add_rms_norm"))
        yield of_copy("Large norms", 0.7, group=("GPU traffic",), name=norms)
        yield of_copy("`linear` of one row", 0.7, group=("GPU GEMV", "GPU 4-bit linear"), rows=(1,))
        return
    families = tuple(f"GPU {family}" for family in (*_FAMILIES, "attention", "linear"))
    yield of_copy("Large norms and activations", 0.9, group=("GPU traffic",))
    yield of_torch("Each op, shape and type, against eager torch", 1, group=families)
    yield of_torch("4-bit `linear` of up to 16 rows, against cuBLAS in float16", 3, group=("GPU 4-bit linear",))
    yield of_copy("16-bit `linear` of up to 16 rows", 0.8, group=("GPU GEMV",))
    yield of_copy("`expert_linear` of one token, counting the chosen experts", 0.7, group=("GPU experts",), rows=(1,))
    yield of_torch("Our own dense GEMM, against cuBLAS", 0.7, group=("GPU own GEMM",))
    yield of_torch("Attention of a prompt in 16 bits, against torch", 0.9, group=("GPU prompt attention",))
    yield of_copy("Attention of one token over caches beyond L2", 0.8, group=("GPU decode attention",))


def _slowing(measurement: Measurement) -> float | None:
    return measurement.lead and 1 / measurement.lead


def _rate(measurement: Measurement) -> float | None:
    seconds = _seconds(measurement)
    return seconds and measurement.work / seconds


def _slowest(measurement: Measurement) -> float:
    return max(measurement.times[OURS].seconds)


def _seconds(measurement: Measurement) -> float | None:
    return measurement.times[OURS].median if OURS in measurement.times else None
