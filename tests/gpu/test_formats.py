"""A GPU runs the checkpoints' formats that its layout holds, and refuses the others by name."""

import numpy as np
import pytest
from gpu.samples import assert_right, normal, there

import wootz as wz
from wootz.llm.formats.tensor import Tensor
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.llm.loading.weights import load_weights
from wootz.testing.cases.weights import FURTHER_FORMATS, coded


def weight_in(format):
    return coded(format, (40, 256)).make(np.random.default_rng(0))


@pytest.mark.parametrize("rows", [1, 40])
def test_8_bit_integers_with_a_scale_for_each_group(device, rows):
    assert_right(wz.linear, normal((rows, 256), "float16"), weight_in("compressed-int8"))


def test_every_other_format_is_refused_by_name(is_emulated):
    for weight in (weight_in(format) for format in FURTHER_FORMATS if format != "compressed-int8"):
        with pytest.raises(wz.UnsupportedError, match=f"no kernels for weights in {weight.format},"):
            there(weight)


def test_a_model_is_refused_with_all_its_formats_before_any_is_read(is_emulated, folder):
    architecture, tensors, *_ = open_checkpoint(folder)
    for layer, type in zip(tensors.layers, ("Q3_K", "FP8"), strict=True):
        layer["up"] = Tensor("up", type, layer["up"].shape, lambda: pytest.fail("it was read"))
    with pytest.raises(wz.UnsupportedError, match="weights in fp8, q3_k,"):
        load_weights(architecture, tensors, "cuda", None)
