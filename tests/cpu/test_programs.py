"""A program finds each of its operands, up to its limit."""

import dataclasses

import numpy as np
import pytest

import wootz as wz
from wootz.backends.cpu.kernels import elementwise, embedding
from wootz.backends.cpu.program import MAX_OPERANDS, Program, Recording
from wootz.core.spec import Spec


def add_first_two_into_last(count):
    operands = tuple(np.full(5, slot + 1, np.float32) for slot in range(count))
    specs, program = [Spec.of(array, slot) for slot, array in enumerate(operands)], Program()
    elementwise.add(program, specs[0], specs[1], specs[-1])
    return program.finish(specs), operands


@pytest.mark.parametrize("is_replay", [False, True])
def test_the_last_slot_is_reached(is_replay):
    runner, operands = add_first_two_into_last(MAX_OPERANDS)
    if is_replay:
        Recording([(runner, operands)])()
    else:
        runner(operands)
    assert [array[0] for array in operands] == [*range(1, MAX_OPERANDS), 3]


def test_one_operand_more_is_refused():
    with pytest.raises(ValueError, match="at most 16 operands, got 17"):
        add_first_two_into_last(MAX_OPERANDS + 1)


def test_a_call_may_take_several_weights():
    matrices = np.arange(2 * 4 * 32, dtype=np.float32).reshape(2, 4, 32)
    weights, ids, outs = [wz.pack(matrix) for matrix in matrices], np.array([3]), np.zeros((2, 1, 32), np.float32)
    tables = [dataclasses.replace(Spec.of(matrices[0], slot), layout=weights[slot]._layout) for slot in (0, 1)]
    specs, program = [*tables, Spec.of(ids, 2), Spec.of(outs[0], 3), Spec.of(outs[1], 4)], Program()
    for table, out in zip(tables, specs[3:], strict=True):
        embedding.embedding(program, table, specs[2], out)
    program.finish(specs)((*weights, ids, *outs))
    np.testing.assert_array_equal(outs, matrices[:, ids])
