"""What happens before an op is timed, and that the cases and limits do the work that they claim."""

import numpy as np
import pytest

import wootz as wz
from wootz.backends.cpu.kernels import limits as kernels
from wootz.bench import limits, ops, peers
from wootz.bench.ops.case import Case, Setup, bound
from wootz.bench.ops.measure import measure
from wootz.bench.results import ABSENT, OURS
from wootz.bench.timing import Timer

ONCE = Timer(rounds=1, turn_seconds=0, pause=lambda: None)
ONES = np.ones(4, np.float32)


@pytest.fixture
def all_installed(monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda peer: True)


def case_of(rivals, preview=None):
    return Case("norms", "op", "4", 1, "float32", lambda: Setup(ONES.copy, lambda y: None, rivals), preview)


def smallest(name, type="float32"):
    return min((case for case in ops.CASES if (case.name, case.type) == (name, type)), key=lambda c: c.rows)


def test_our_wrong_result_is_refused_before_any_timing(monkeypatch):
    rms_norm = wz.rms_norm
    monkeypatch.setattr(wz, "rms_norm", lambda *args, **kwargs: rms_norm(*args, **kwargs) * 1.001)
    measurement = measure(smallest("rms_norm"), peers.ALL, Timer(clock=lambda: pytest.fail("timed")))
    assert measurement.fault.startswith("rms_norm:")
    assert not measurement.times


def test_a_baseline_of_ours_is_timed_and_is_no_peer():
    setup = Setup(ONES.copy, lambda y: None, {}, baselines={"wootz otherwise": ONES.copy})
    measurement = measure(Case("norms", "op", "4", 1, "float32", lambda: setup), (), ONCE)
    assert set(measurement.times) == {OURS, "wootz otherwise"}
    assert measurement.fastest_peer() is None


@pytest.mark.usefixtures("all_installed")
def test_a_peer_that_is_wrong_fails_or_lacks_the_op_is_named_and_not_timed():
    def lacks():
        raise peers.Lacks("no such op")

    rivals = {
        "right": lambda: ONES.copy,
        "wrong": lambda: lambda: 2 * ONES,
        "nan": lambda: lambda: np.nan * ONES,
        "broken": lambda: 1 / 0,
        "lacking": lacks,
    }
    measurement = measure(case_of(rivals), rivals, ONCE)
    assert set(measurement.times) == {OURS, "right"}
    assert measurement.missing == {
        "wrong": "failed: its result is wrong",
        "nan": "failed: its result is wrong",
        "broken": "failed: division by zero",
        "lacking": "no such op",
    }


def test_an_absent_peer_is_named(monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda peer: peer == peers.NUMPY)
    measurement = measure(smallest("rms_norm"), [peers.NUMPY, peers.ONNX], ONCE)
    assert set(measurement.times) == {OURS, peers.NUMPY}
    assert measurement.missing == {peers.ONNX: ABSENT}


@pytest.mark.usefixtures("all_installed")
def test_a_preview_spares_the_full_call_of_a_hopeless_peer_only():
    now = [0.0]

    def taking(seconds):
        def call():
            now[0] += seconds
            return ONES

        return lambda: call

    # Fixed costs make the estimate of "overstated" too high.
    small = Setup(ONES.copy, None, {"hopeless": taking(1), "fast": taking(0.01), "overstated": taking(0.03)})
    rivals = {"hopeless": lambda: pytest.fail("built"), "fast": taking(1), "overstated": taking(0.5)}
    timer = Timer(rounds=1, turn_seconds=0, clock=lambda: now[0], pause=lambda: None)
    measurement = measure(case_of(rivals, (lambda: small, 100)), rivals, timer)
    assert measurement.times["hopeless"].seconds == [pytest.approx(100)]
    assert measurement.times["hopeless"].note.startswith("estimated")
    assert measurement.fastest_peer() == "overstated"


# Each op in float16, or else in the one type that it is measured in.
TYPES = {case.name: case.type for case in sorted(ops.CASES, key=lambda case: case.type == "float16")}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "type"), [*TYPES.items(), ("linear", "q4_0")])
def test_the_peers_of_each_op_compute_the_same(name, type, monkeypatch):
    if absent := [peer for peer in (peers.NUMPY, peers.ONNX) if not peers.is_installed(peer)]:
        pytest.skip(f"needs the extra wootz[bench], for the peer {absent[0]}")
    monkeypatch.setattr(limits, "copies_beyond_cache", lambda nbytes: 2)
    monkeypatch.setattr(limits, "read", lambda nbytes: {})
    case = smallest(name, type)
    measurement = measure(case, [peers.TORCH, peers.NUMPY, peers.ONNX, peers.TRANSFORMERS], ONCE)
    assert not measurement.fault
    assert OURS in measurement.times
    assert not [reason for reason in measurement.missing.values() if reason.startswith("failed")]


def test_calls_rotate_through_more_than_the_cache_holds():
    call = bound(str.upper, ["a", "b", "c"])
    assert [call() for _ in range(4)] == ["A", "B", "C", "A"]
    assert limits.copies_beyond_cache(1000) * 1000 >= 4 * (limits.cache_bytes() or 1)


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("streams", [1, 4])
def test_the_read_kernel_reads_every_element_of_every_stream(streams, level):
    x = np.random.default_rng(0).integers(0, 9, (streams, 3 * kernels.CHUNK + 16)).astype(np.float32)
    sums = np.zeros(3, np.float32)
    kernels.reader(x, sums, level, ahead=4096)()
    np.testing.assert_array_equal(sums, x[:, :-16].reshape(streams, 3, -1).sum((0, 2)))


def test_the_copy_kernel_copies():
    x = np.arange(3 * kernels.CHUNK, dtype=np.float32)
    out = np.zeros_like(x)
    kernels.copier(x, out)()
    np.testing.assert_array_equal(out, x)


def test_the_fma_kernel_makes_every_step_of_every_chain():
    sums = np.zeros((3, kernels.CHAINS.rows, kernels.CHAINS.width), np.float32)
    kernels.multiplier(sums, 2.0)()
    assert (sums == 4 * kernels.FMA_STEPS).all()


def test_the_int8_kernel_makes_every_step_of_every_chain():
    sums = 256 + np.arange(3 * kernels.BYTE_CHAINS.rows * kernels.BYTE_CHAINS.width, dtype=np.int32) % 200
    expected = sums.copy()
    for _ in range(300):
        expected += 2 * (expected >> 8)  # the second byte of each sum, times that of the quad
    kernels.byte_multiplier(sums.reshape(3, -1), 0x200, 300)()
    np.testing.assert_array_equal(sums, expected)


@pytest.mark.usefixtures("all_installed")
@pytest.mark.parametrize(("seconds", "is_compiled"), [(1, False), (3, True)])
def test_torch_compile_is_spared_only_where_its_call_alone_would_lose(monkeypatch, seconds, is_compiled):
    now = [0.0]

    def eager():
        now[0] += seconds
        return ONES

    monkeypatch.setattr("wootz.bench.ops.measure._least_compiled_call", lambda timer: 2)
    rivals = {peers.COMPILED: lambda: ONES.copy, peers.TORCH: lambda: eager}
    measurement = measure(case_of(rivals), rivals, Timer(1, 0, lambda: now[0], lambda: None))
    assert (peers.COMPILED in measurement.times, peers.COMPILED in measurement.missing) == (
        is_compiled,
        not is_compiled,
    )
