"""Checks one case's contenders, and then times them."""

import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

import wootz as wz
from wootz.bench import peers
from wootz.bench.ops import onnx_graph
from wootz.bench.ops.case import Call, Case, Setup, torch_peers
from wootz.bench.results import ABSENT, OURS, Measurement, Timing
from wootz.bench.timing import ROUNDS, Contender, Timer
from wootz.core import arrays

# An estimate from a part overstates fixed costs, so it excludes only a peer that is slow and far behind.
_SLOW_SECONDS, _FAR_BEHIND = 1.5, 4


def measure(case: Case, chosen: Collection[str], timer: Timer) -> Measurement:
    measurement = Measurement(case.family, case.name, case.shape, case.rows, case.type)
    setup = case.build()
    ours = setup.ours()
    try:
        setup.check(ours)
    except AssertionError as error:
        measurement.fault = str(error)
        return measurement

    wanted = [peer for peer in setup.peers if peer.split()[0] in chosen]
    measurement.missing = {peer: ABSENT for peer in wanted if not peers.is_installed(peer.split()[0])}
    estimates = _estimates(case, [peer for peer in wanted if peer not in measurement.missing], timer)
    rivals: dict[str, Contender] = {}
    estimated, best = {}, math.inf
    for peer, estimate in sorted(estimates.items(), key=lambda item: (item[1], item[0] == peers.COMPILED)):
        if estimate > _SLOW_SECONDS:
            if rivals and best == math.inf:
                best = min(timer.turn(rival.call) for rival in rivals.values())
            if estimate > _FAR_BEHIND * best:
                estimated[peer] = Timing([estimate], "estimated from a part of the work: far behind the best peer")
                continue
        if peer == peers.COMPILED and _is_too_short_to_compile(ours, setup, rivals, timer):
            measurement.missing[peer] = "not compiled: another peer needs less time than its call on one element"
            continue
        try:
            # Two targets compare the norms with torch itself, so there it runs every round.
            is_needed = (peer, case.family) == (peers.TORCH, "norms")
            rivals[peer] = Contender(_checked(setup, peer, ours), optional=not is_needed)
        except Exception as error:  # one peer's failure should not cost the whole run
            measurement.missing[peer] = peers.reason(error)

    baselines = {name: Contender(call) for name, call in setup.baselines.items()}
    for baseline in baselines.values():
        baseline.call()  # it may have to compile
    timings = timer.race({OURS: Contender(setup.ours), **baselines, **rivals, **setup.limits}, list(rivals))
    measurement.limits = {name: timings.pop(name) for name in setup.limits}
    measurement.times = timings | estimated
    return measurement


def _is_too_short_to_compile(ours: Any, setup: Setup, rivals: dict[str, Contender], timer: Timer) -> bool:
    """Tells whether `torch.compile` cannot be the fastest, whatever code it makes. Each compile takes seconds."""
    first = ours[0] if isinstance(ours, tuple) else ours
    if not rivals or not isinstance(first, np.ndarray) or not (floor := _least_compiled_call(timer)):
        return False
    return timer.turn(setup.ours) < floor and any(timer.turn(rival.call) < floor for rival in rivals.values())


@functools.cache
def _least_compiled_call(timer: Timer) -> float:
    try:
        call = torch_peers(lambda _, x: x + 1, [np.ones(1, np.float32)])[peers.COMPILED]()
        call()
    except Exception:
        return 0  # each case will fail too, and give the reason
    return min(timer.turn(call) for _ in range(ROUNDS))


def _estimates(case: Case, names: list[str], timer: Timer) -> dict[str, float]:
    """Each peer's seconds for the case, judging by its preview; 0 where that tells nothing."""
    estimates = dict.fromkeys(names, 0.0)
    if case.preview is not None and len(names) > 1:
        build, parts = case.preview
        small = build()
        for peer in names:
            try:
                call = small.peers[peer]()
                call()
                estimates[peer] = parts * timer.turn(call)
            except Exception:
                continue  # the case itself will fail too, and give the reason
    return estimates


def _checked(setup: Setup, peer: str, ours: Any) -> Call:
    call = setup.peers[peer]()
    for own, theirs in zip(_as_arrays(ours), _as_arrays(call()), strict=True):
        if not setup.agrees(own, theirs):
            raise ValueError("its result is wrong")
    return call


def _as_arrays(result: Any) -> list[arrays.HostArray]:
    return [
        onnx_graph.bfloat16_array(part) if type(part).__name__ == "OrtValue" else wz.to_numpy(part)
        for part in (result if isinstance(result, tuple | list) else [result])
    ]
