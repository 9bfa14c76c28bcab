"""What the ops for experts promise beyond their bounds: `linear`'s bits, replays, and Weights with three axes."""

import copy
import pickle

import numpy as np
import pytest

import wootz as wz

RNG = np.random.default_rng(0)
STACK = RNG.standard_normal((5, 45, 256), np.float32)


def q4_k_bytes():
    blocks = RNG.integers(0, 256, (*STACK.shape[:2], 144), np.uint8)
    blocks[..., :4] = np.full(2, 0.01, np.float16).view(np.uint8)
    return blocks


MAKERS = {
    "mxint8": (lambda data: wz.Weight.from_gguf(data, "Q4_K", (*data.shape[:-1], 256)), q4_k_bytes()),
    "exact": (lambda values: wz.quantize(values, "q8_0"), STACK),
    "int8": (wz.pack, STACK.astype("bfloat16")),
}


@pytest.mark.parametrize("activations", MAKERS)
def test_each_row_has_the_bits_of_linear(activations):
    make, source = MAKERS[activations]
    x, bias = RNG.standard_normal((210, 256), np.float32), RNG.standard_normal(STACK.shape[:2], np.float32)
    ids = np.column_stack([np.zeros(210, int), np.repeat([1, 2, 3, 4, -1], [1, 3, 7, 20, 179])])
    y = wz.expert_linear(x, make(source), ids, bias, activations=activations)
    for expert in range(5):
        alone = wz.linear(x, make(source[expert]), bias[expert], activations=activations)
        np.testing.assert_array_equal(y[ids == expert], alone[(ids == expert).any(1)])
    assert not y[ids == -1].any()


@pytest.mark.parametrize("activations", MAKERS)
def test_a_stack_has_the_values_of_its_matrices_and_survives_copies(activations):
    make, source = MAKERS[activations]
    stack, expected = make(source), np.stack([wz.dequantize(make(matrix)) for matrix in source])
    for each in (stack, copy.deepcopy(stack), pickle.loads(pickle.dumps(stack))):
        assert (each.shape, each.format) == (STACK.shape, make(source[0]).format)
        np.testing.assert_array_equal(wz.dequantize(each), expected, strict=True)
    np.testing.assert_array_equal(
        wz.dequantize(wz.quantize(stack, "q4_0")), wz.dequantize(wz.quantize(expected, "q4_0"))
    )
    assert stack.__getstate__()["version"] == 3  # which a release without stacks refuses


def test_a_stack_and_a_matrix_do_not_stand_for_each_other():
    x = STACK[0, :1]
    with pytest.raises(ValueError, match=r"weight needs shape \[N, K\], got \(5, 45, 256\)"):
        wz.linear(x, wz.pack(STACK))
    with pytest.raises(ValueError, match=r"weight needs shape \[E, N, K\], got \(45, 256\)"):
        wz.expert_linear(x, wz.pack(STACK[0]), [[0]])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_replay_reads_ids_afresh_and_gives_nan_for_one_out_of_range(backend):
    x, ids = STACK[0, :2], np.zeros((2, 2), np.int64)
    with wz.capture() as graph:
        y = wz.expert_linear(x, STACK, ids, backend=backend)
    ids[...] = [[3, 5], [-1, -2]]
    graph.replay()
    np.testing.assert_allclose(y[0, 0], STACK[3] @ x[0], atol=1e-3)
    assert np.isnan(y[:, 1]).all()
    assert not y[1, 0].any()
    with pytest.raises(ValueError, match=r"expert_linear: ids needs values from -1 to 4, .* got -2"):
        wz.expert_linear(x, STACK, ids, backend=backend)
