"""The emulator has to catch what a GPU would punish, or its passes mean nothing."""

import numpy as np
import pytest

import wootz as wz


@pytest.fixture
def launch(emulator, probe):
    """On `float* x`, 64 floats that count up."""
    yield lambda body, block=(64, 1), **options: probe(body, np.arange(64, dtype=np.float32), block=block, **options)
    emulator.library().emulator_recover()


REVERSE = "__shared__ float s[64]; s[t] = x[t]; {} x[t] = s[63 - t]; {}"


def test_a_right_kernel_runs(launch):
    assert launch(REVERSE.format("__syncthreads();", "")).tolist() == list(range(63, -1, -1))
    assert set(launch("x[t] = Team<>().reduce(x[t], Sum());")) == {63 * 32}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (REVERSE.format("", ""), "a barrier is missing"),
        (REVERSE.format("__syncthreads();", "s[t] = 0;"), "a barrier is missing"),
        ("if (t == 1) x[0] = (*(Floats<4>*)(x + 2 * t))[3];", "misaligned"),
        ("if (t == 1) x[0] = Row{(char*)x, 2, F16}.load<f16, 8>(4, 64)[0];", "misaligned"),
        ("x[t + 1] = 0;", "out-of-bounds write of 4 bytes, in thread 63"),
        ("x[t] = x[t - 1];", "out-of-bounds read"),
        ("__shared__ float s[64]; s[t + 1] = 1; __syncthreads(); x[t] = s[t];", "out-of-bounds write"),
        ("if (t < 40) __syncthreads();", "only part of a block reached a barrier"),
        ("if (t % 2) x[t] = exchange(x[t], 2);", "only part of a warp"),
    ],
)
def test_a_faulty_kernel_is_caught(launch, body, message):
    with pytest.raises(wz.BackendError, match=message):
        launch(body)


@pytest.mark.parametrize(
    "limit",
    [
        {"block": (1025, 1)},
        {"block": (64, 17)},
        {"grid": (1, 65536)},
        {"grid": (2**31, 1)},
        {"grid": (0, 1)},
        {"padding": 511},
        {"shared": 99 * 1024 + 16},
        {"body": "__shared__ float s[12289]; s[t] = 1; __syncthreads(); x[t] = s[63 - t];"},
    ],
    ids=str,
)
def test_launch_limits(launch, limit):
    with pytest.raises(wz.BackendError, match="CUDA_ERROR_INVALID_VALUE"):
        launch(**{"body": ""} | limit)


COPY = """
    float* s = (float*)dynamic_shared();
    if (t < 8) copy_async(s + 4 * t, x + 4 * t, true);
    commit_copies();
    if (t < 8) copy_async(s + 32 + 4 * t, x + 32 + 4 * t, t < 7);
    commit_copies();
    {}
    const float value = s[{}];
    __syncthreads();
    wait_for_copies<0>();
    x[t] = value;"""


def test_an_asynchronous_copy_lands_when_it_is_waited_for(launch):
    copied = launch(COPY.format("wait_for_copies<0>(); __syncthreads();", "63 - t"), shared=256)
    assert copied.tolist() == [0] * 4 + list(range(59, -1, -1))
    assert launch(COPY.format("wait_for_copies<1>(); __syncthreads();", "t % 32"), shared=256).max() == 31


@pytest.mark.parametrize(
    ("between", "index", "shared", "message"),
    [
        ("__syncthreads();", "t % 32", 256, "not been waited for"),
        ("wait_for_copies<1>(); __syncthreads();", "t", 256, "not been waited for"),
        ("__syncthreads(); wait_for_copies<0>();", "t", 256, "not been waited for|a barrier is missing"),
        ("wait_for_copies<0>(); __syncthreads();", "t", 240, "out-of-bounds"),
        ("u32 pairs[4]; load_matrices<false>(pairs, s + 2);", "0", 256, "misaligned"),
    ],
)
def test_a_faulty_pipeline_is_caught(launch, between, index, shared, message):
    with pytest.raises(wz.BackendError, match=message):
        launch(COPY.format(between, index), shared=shared)


def test_shared_memory_is_poisoned_for_each_block(launch):
    body = "__shared__ float s[32]; x[32 * blockIdx.x + t] = s[t]; s[t] = 1;"
    assert np.isnan(launch(body, grid=(2, 1), block=(32, 1))).all()


def test_the_order_of_threads_and_blocks_varies(launch):
    assert len({launch("x[0] = t;")[0] for _ in range(20)}) > 5
    assert len({launch("x[0] = blockIdx.x;", grid=(64, 1))[0] for _ in range(20)}) > 5


def test_it_says_what_it_is(emulator, capsys):
    from wootz.cli import main

    assert main(["info"]) == 0
    assert "emulator on the CPU, not a GPU" in capsys.readouterr().out


# The first warp passes two rounds of values to the second, through one buffer.
RING = """
    float* s = (float*)dynamic_shared();
    Barrier &filled = *(Barrier*)(s + 32), &emptied = *(Barrier*)(s + 34);
    if (!t) filled.expect(32), emptied.expect(32);
    __syncthreads();
    for (int turn = 0; turn < 2; turn++) {
        if (t < 32) {
            emptied.wait(!turn);
            if (t < 8) copy_async(s + 4 * t, x + 4 * t, true);
            filled.arrive_with_copies();
        } else {
            filled.wait(turn);
            x[t] += s[63 - t];
            emptied.arrive();
        }
    }"""


def test_warps_meet_at_hoppers_barriers(launch):
    assert launch(RING, shared=144)[32:].tolist() == [t + 2 * (63 - t) for t in range(32, 64)]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("emptied.wait(!turn);", "", "a barrier is missing|wait for each other forever"),
        ("filled.wait(turn);", "", "a barrier is missing|wait for each other forever"),
        ("emptied.arrive();", "emptied.arrive(); x[t] = s[0];", "a barrier is missing"),
        ("arrive_with_copies", "arrive", "not been waited for"),
        ("emptied.arrive();", "", "wait for each other forever"),
    ],
)
def test_a_faulty_ring_is_caught(launch, right, wrong, message):
    with pytest.raises(wz.BackendError, match=message):
        launch(RING.replace(right, wrong), shared=144)
