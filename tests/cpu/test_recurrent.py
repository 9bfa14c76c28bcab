"""What the recurrent ops promise beyond their values: the same bits however they are called, and safe state."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wootz as wz

each_op = pytest.mark.parametrize("op", ["causal_conv1d", "gated_delta_rule", "ssm_scan"])


def draw(op, tokens, slots=1, heads=4, dims=(16, 64)):
    """Returns the arrays with a row for each token, the fixed arguments, and a state."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def gates(scale):
        return scale * rng.random((tokens, heads), np.float32)

    if op == "causal_conv1d":
        width = heads * dims[0] * 10
        return {"x": normal(tokens, width)}, {"weight": normal(width, 4), "activation": "silu"}, normal(slots, 3, width)
    groups, state = max(1, heads // 2), normal(slots, heads, *dims)
    if op == "ssm_scan":
        shared = {name: normal(tokens, groups, dims[1]) for name in "bc"}
        return shared | {"x": normal(tokens, heads, dims[0]), "dt": gates(1)}, {"a": -gates(0.01)[0]}, state
    shared = {name: normal(tokens, groups, dims[0]) for name in "qk"}
    return shared | {"v": normal(tokens, heads, dims[1]), "g": gates(-0.01), "beta": gates(1)}, {}, state


def call(op, rows, fixed, state, part=np.s_[:], **indices):
    return getattr(wz, op)(**{name: x[part] for name, x in rows.items()}, **fixed, state=state, **indices)


@each_op
@pytest.mark.parametrize("dims", [(16, 64), (7, 37)])
def test_bits_depend_on_neither_the_cut_nor_the_batch_nor_the_threads(op, dims):
    rows, fixed, start = draw(op, 150, 3, dims=dims)
    whole, threads = start.copy(), wz.get_num_threads()
    expected = call(op, rows, fixed, whole, q_lens=[150], slots=[1])
    try:
        for count, cuts in ((1, range(151)), (3, (0, 2, 3, 70, 150))):
            wz.set_num_threads(count)
            state = start.copy()
            pieces = [call(op, rows, fixed, state[1:], np.s_[a:b], q_lens=[b - a]) for a, b in itertools.pairwise(cuts)]
            assert_array_equal(np.concatenate(pieces), expected)
            assert_array_equal(state, whole)
    finally:
        wz.set_num_threads(threads)
    state, picked = start.copy(), np.r_[5:10, :150, 20:22]
    assert_array_equal(call(op, rows, fixed, state, picked, q_lens=[5, 150, 2], slots=[2, 1, 0])[5:155], expected)
    assert_array_equal(state[1], whole[1])


@each_op
@pytest.mark.parametrize(
    ("indices", "dtype", "cause"),
    [
        ({"slots": [0, 2, 0]}, "float32", "slots needs a slot of its own for each sequence, got 0 for 2 of them"),
        ({"slots": [0, 1, 3]}, "float32", "slots needs values from 0 to 2, the slots of state, got 3"),
        ({"q_lens": [1, 1, 1, 0]}, "float32", "state needs a slot for each of the 4 sequences, got 3"),
        ({"q_lens": [2, 2]}, "float32", "q_lens needs a sum of at most 3"),
        ({}, "float16", "state needs type float32, got float16"),
        ({}, "float64", "state needs type float32, got float64"),
    ],
)
def test_bad_input_is_refused_before_any_state_is_written(op, indices, dtype, cause):
    rows, fixed, start = draw(op, 3, 3)
    state = start.astype(dtype)
    with pytest.raises((TypeError, ValueError), match=f"^{op}: {cause}"):
        call(op, rows, fixed, state, **indices)
    assert_array_equal(state, start.astype(dtype))


@each_op
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_replay_gives_nan_for_indices_that_have_become_invalid(op, backend):
    rows, fixed, start = draw(op, 4, 4)
    state, alone, q_lens, slots = start.copy(), start.copy(), np.ones(4, int), np.arange(4)
    expected = call(op, rows, fixed, alone, backend=backend)
    with wz.capture() as graph:
        out = call(op, rows, fixed, state, q_lens=q_lens, slots=slots, backend=backend)
    slots[:] = 0, 1, 0, 4
    graph.replay()
    assert np.isnan(out[[0, 2, 3]]).all()
    assert_array_equal(out[1], expected[1])
    q_lens[0] = 2
    graph.replay()
    assert np.isnan(out).all()
    assert_array_equal(state, [start[0], alone[1], *start[2:]])


@pytest.mark.slow
@each_op
def test_the_state_is_within_the_bound_after_100_000_tokens(op):
    rows, fixed, start = draw(op, 100_000, heads=1, dims=(4, 8))
    state = start.copy()
    out = call(op, rows, fixed, state, q_lens=[100_000])
    wz.testing.assert_matches(op, (out, state), **rows, **fixed, state=start, q_lens=[100_000])
