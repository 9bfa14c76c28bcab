"""How many kernels a CUDA graph has, and that joining two changes no result."""

import numpy as np
import pytest
from gpu.samples import IDS, normal, save_decoder, there

import wootz as wz


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_dense_layer_decodes_in_nine_kernels(emulator, launched, tmp_path, quantize):
    def kernels(layers):
        model = wz.llm.load(save_decoder(tmp_path, layers), device="cuda", quantize=quantize)
        before = emulator.count("kernels in graphs")
        model.complete(IDS[:5], max_tokens=2, temperature=0, speculate=False)
        return emulator.count("kernels in graphs") - before

    assert 0 < kernels(3) - kernels(2) <= 9
    assert {kernel.name for kernel in launched if kernel.file == "sampling"} == {"argmax"}


@pytest.mark.usefixtures("is_emulated")
@pytest.mark.parametrize(("order", "is_joined"), [(np.s_[:], True), (np.s_[::-1], False)], ids=["own", "crossed"])
def test_rope_joins_write_kv_unless_a_token_reads_what_another_writes(launched, order, is_joined):
    def step(heads, keys, values):
        wz.rope(heads[:, :6], *tables, positions, out=heads[:, :6])
        wz.write_kv(heads[order, 4:6], heads[order, 6:], keys, values, slots)

    def arrays():
        return [there(normal(shape, "float16")) for shape in ((3, 8, 64), (2, 4, 2, 64), (2, 4, 2, 64))]

    tables, positions, slots = [*map(there, wz.rope_tables(64, 16))], np.array([3, 9, 1]), np.array([6, 0, 2])
    eager, replayed = arrays(), arrays()
    step(*eager)
    with wz.capture() as graph:
        step(*replayed)
    graph.replay()
    assert ("rope_and_write_kv" in {kernel.name for kernel in launched}) == is_joined
    for ours, expected in zip(replayed, eager, strict=True):
        np.testing.assert_array_equal(wz.to_numpy(ours), wz.to_numpy(expected))
