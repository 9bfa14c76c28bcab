"""What only CUDA has: cuBLAS, several devices, DLPack, and a decoder on tensor cores."""

import gc

import numpy as np
import pytest
from gpu.samples import IDS, Foreign, normal, there

import wootz as wz
from wootz.core.device import open_device
from wootz.testing import assert_matches

pytestmark = pytest.mark.usefixtures("is_emulated")
equal = np.testing.assert_array_equal


def test_cublas_runs_large_dense_products_but_never_in_a_graph(emulator):
    x, weight = there(normal((40, 128))), there(normal((128, 128), seed=1))
    before = emulator.count("cuBLAS calls")
    wz.linear(x[:8], weight)
    with wz.capture() as graph:
        replayed = wz.linear(x, weight)
    graph.replay()
    assert emulator.count("cuBLAS calls") == before
    wz.linear(x, weight)
    assert emulator.count("cuBLAS calls") == before + 1
    wz.testing.assert_matches("linear", replayed, x, weight)


def test_two_devices(emulator):
    values = normal((2, 8))
    second = wz.to_device(there(values), "cuda:1")
    result = wz.rms_norm(second)
    assert result.device == "cuda:1"
    assert_matches("rms_norm", result, values)
    with pytest.raises(ValueError, match="b needs to be on cuda:1 like a, got an array on cuda:0"):
        wz.add(second, there(values))
    assert emulator.driver.checked(emulator.driver.cu.cuCtxGetCurrent()) == emulator.driver.cu.CUcontext(0)


def test_weights_made_on_a_device_stay_there(emulator):
    values = normal((37, 6), "bfloat16")
    before = emulator.count("bytes to the host")
    packed = wz.pack(there(values).transpose())
    assert emulator.count("bytes to the host") == before
    quantized = wz.quantize(packed, "q4_0")
    assert packed.device == quantized.device == "cuda:0"
    equal(wz.dequantize(packed), values.T.astype(np.float32))
    equal(wz.dequantize(quantized), wz.dequantize(wz.quantize(values.T, "q4_0")))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dlpack_shares_memory_both_ways(dtype):
    values = normal((4, 8), dtype)
    own = there(values)
    shared = wz.to_device(Foreign(own[1:, ::2]), "cuda")
    assert (shared._address, shared.strides, shared.dtype) == (own[1]._address, own[1:, ::2].strides, own.dtype)
    del own
    gc.collect()
    result = wz.silu(Foreign(shared))
    assert isinstance(result, Foreign)
    assert_matches("silu", result, values[1:, ::2])


def test_real_libraries_take_a_device_array(library, is_emulated):
    values = normal((4, 8))
    own = there(values)[1:]
    if is_emulated:  # no stand-in can tell what its library would accept, so this reads the capsule as NumPy does
        with pytest.raises((RuntimeError, BufferError), match="device"):
            np.from_dlpack(own)
        assert own.__dlpack_device__() == (2, 0)
    else:
        theirs = getattr(library, "torch", None) or library.cupy
        assert library.address(theirs.from_dlpack(own)) == own._address
        equal(library.get(theirs.from_dlpack(own)), values[1:])


def test_activations_default_to_16_bits(folder):
    for options, name in (({}, "bfloat16"), ({"quantize": "q8_0"}, "float16")):
        decoder = wz.llm.load(folder, device="cuda", **options)._decoder
        assert decoder.dtype.name == decoder.kv_dtype.name == name


def test_a_decode_step_copies_only_the_token_back(folder, emulator):
    generation = wz.llm.load(folder, device="cuda")._generation([IDS[:5]], 8, temperature=0.5)
    generation.step(), generation.step()
    names = ("bytes to the host", "waits", "graph launches", "launches")
    before = [emulator.count(name) for name in names]
    generation.step()
    assert [emulator.count(name) - count for name, count in zip(names, before, strict=True)] == [8, 1, 1, 1]


@pytest.mark.parametrize("quantize", [None, "q4_0"])
def test_a_prefill_and_a_batch_of_16_run_on_tensor_cores(folder, launched, quantize):
    if not (traits := open_device("cuda").traits).has_tensor_cores:
        pytest.skip("this GPU has none")
    model = wz.llm.load(folder, device="cuda", quantize=quantize)
    generation = model._generation([IDS[:10]] * 16, 3, temperature=0)
    generation.step()
    in_prefill = {kernel.name for kernel in launched}
    launched.clear()
    generation.step()
    in_decode = {kernel.name for kernel in launched}
    # Outside a graph, large products are cuBLAS's.
    assert in_prefill >= {"flash", *["tensor_gemm"] * (not traits.has_cublas), *["dequantize"] * bool(quantize)}
    assert "tensor_gemv" in in_decode
    assert not (in_prefill | in_decode) & {"gemv", "gemm", "prefill"}


def test_too_many_axes_are_declined():
    with pytest.raises(wz.UnsupportedError, match="at most 8 axes that cannot be merged"):
        wz.rms_norm(there(normal((2,) * 12)).transpose())
