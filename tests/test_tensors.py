"""Ops keep to torch's rules for a tensor's storage, its version, and the tensors that have no memory of their own."""

import contextlib
import gc
import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import wootz as wz
import wootz.torch
from wootz.dispatch import choice, state

READERS = {
    "an input": lambda x: wz.mul(x, 2.0),
    "a later input": lambda x: wz.add(torch.ones(2, 4), x),
    "an output": lambda x: wz.mul(torch.ones(2, 4), 2.0, out=x),
    "pack": wz.pack,
    "to_numpy": wz.to_numpy,
}
each_reader = pytest.mark.parametrize("read", READERS.values(), ids=READERS)


class Doubled(torch.Tensor):
    """Its values are twice what its storage holds."""

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


@each_reader
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("elements", [0, 11])
def test_a_storage_that_is_too_small_is_refused(read, dtype, elements):
    x = torch.ones(3, 4, dtype=dtype)[1:]
    x.untyped_storage().resize_(elements * dtype.itemsize)
    with pytest.raises(ValueError, match=f"needs a storage of {12 * dtype.itemsize} bytes"):
        read(x)


@each_reader
@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.vmap])
def test_a_transformed_tensor_is_refused(read, transform):
    with pytest.raises(TypeError, match="needs to be a plain strided tensor"):
        transform(lambda x: read(x[-1]))(torch.ones(2, 2, 4))


@each_reader
def test_a_tensor_whose_values_are_not_in_its_memory_is_refused(read):
    x = torch.ones(2, 4)
    with warnings.catch_warnings(action="ignore"):
        nested = torch.nested.nested_tensor([x[0], x[1]])
    for other in (
        FakeTensorMode().from_tensor(x),
        torch.Tensor._make_subclass(Doubled, x),
        torch.complex(x, x).conj(),
        torch.complex(x, x).conj().imag,
        torch._efficientzerotensor(2, 4),
        x.to_sparse(),
        nested,
    ):
        with pytest.raises(TypeError, match="needs to be a plain strided tensor"):
            read(other)
    with pytest.raises(wz.UnsupportedError, match="is on meta"):
        read(x.to("meta"))


def test_a_subclass_is_read_where_it_has_values():
    class Tagged(torch.Tensor):
        pass

    class Awaited(Doubled):  # as the result of a functional collective is
        def numpy(self):
            return np.full(3, 2, np.float32)

    x = torch.ones(3)
    assert wz.add(x.as_subclass(Tagged), torch.nn.Parameter(x, requires_grad=False)).tolist() == [2] * 3
    assert wz.add(x, torch.Tensor._make_subclass(Awaited, x)).tolist() == [3] * 3


def test_what_torch_follows_is_refused():
    x = torch.linspace(-1, 1, 8)
    expected = wz.silu(x)
    with pytest.raises(ValueError, match=r"being traced by torch\.fx"):
        make_fx(lambda x: wz.silu(x))(x)
    assert torch.equal(make_fx(lambda x: torch.ops.wootz.silu(x))(2 * x)(x), expected)
    with FlopCounterMode(display=False):
        assert torch.equal(wz.silu(x), expected)
    with forward_ad.dual_level():
        assert torch.equal(wz.silu(x), expected)
        with pytest.raises(ValueError, match="b has a tangent"):
            wz.add(x, torch._VF._make_dual(x, x, level=0))


def test_views_of_every_kind_are_read():
    whole = torch.arange(24.0).reshape(2, 3, 4)
    for x in (whole, whole[1, 1:], whole.transpose(0, 2), whole[0, :1].expand(5, 4), whole[:, :0], torch.empty(0, 4)):
        assert torch.equal(wz.copy(x), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("use", [wz.silu, wz.pack, lambda x: wz.silu(x, out=x), lambda x: wz.quantize(x, "q8_0")])
def test_a_borrowed_tensor_can_still_be_resized(use, dtype):
    x = torch.ones(1, 8, dtype=dtype)
    use(x)
    assert x.resize_(64).untyped_storage().nbytes() == 64 * dtype.itemsize


@pytest.mark.parametrize("view_of", [wz.to_numpy, lambda x: wz.to_device(x, "cpu")])
def test_a_view_that_the_caller_keeps_holds_the_storage_in_place(view_of):
    x = torch.ones(8)
    view = view_of(x)
    with pytest.raises(RuntimeError, match="not resizable"):
        x.untyped_storage().resize_(0)
    del x
    gc.collect(0)
    assert_array_equal(view, np.ones(8))


def replayed(x):
    with wz.capture() as graph:
        wz.mul(x, 5.0, out=x)
    return graph.replay


K, SLOTS = torch.zeros(1, 1, 8), torch.tensor([0])
# Each takes a tensor of shape (1, 2, 1, 8), and gives a function that writes it.
WRITERS = {
    "out": lambda x: lambda: wz.mul(x, 5.0, out=x),
    "a view": lambda x: lambda: wz.silu(np.ones((1, 8), np.float32), out=x[0, 1]),
    "sum_out": lambda x: lambda: wz.add_rms_norm(x + 1, x, sum_out=x),
    "write_kv": lambda x: lambda: wz.write_kv(K, K, x.clone(), x, SLOTS),
    "torch.ops": lambda x: lambda: torch.ops.wootz.write_kv(K, K, x, x.clone(), SLOTS),
    "a replay": replayed,
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_a_write_raises_the_version(writer, mode):
    x = torch.ones(1, 2, 1, 8)
    write = writer(x)
    assert x._version == 0
    for _ in range(2):  # the first call makes a plan
        loss = (torch.ones(8, requires_grad=True) * x).sum()
        with mode():
            write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_replay_raises_the_version_of_its_results_and_not_of_its_inputs():
    x = torch.ones(8)
    with wz.capture() as graph:
        y = wz.silu(x)
    graph.replay()
    wz.silu(x)
    with pytest.raises(ValueError, match="out needs shape"):
        wz.silu(y[:4], out=x)
    assert (x._version, y._version) == (0, 1)


def test_an_inference_tensor_has_no_version_to_raise():
    with torch.inference_mode():
        x = torch.ones(8)
        replay = replayed(wz.mul(x, 2.0, out=x))
    replay()
    assert wz.add(x, 1.0, out=x).tolist() == [11] * 8


def test_a_call_that_was_right_once_is_checked_again():
    x, table, ids = torch.ones(2, 4), torch.ones(3, 4), torch.tensor([2])
    for _ in range(3):
        wz.add(x, x.clone(), out=x.clone()), wz.embedding(table, ids), wz.silu(x[:1], out=table[1:2])
    with torch.no_grad():
        wz.add(x, x.clone().requires_grad_(), out=x.clone())
    with pytest.raises(ValueError, match="add: b requires grad"):
        wz.add(x, x.clone().requires_grad_(), out=x.clone())
    with pytest.raises(TypeError, match="needs to be a plain strided tensor"):
        wz.add(x, torch._neg_view(x.clone()), out=x.clone())
    assert wz.add(x, torch.arange(8.0).view(4, 2).T, out=x.clone())[0].tolist() == [1, 3, 5, 7]
    assert wz.add(x, x.half(), out=x.clone()).sum() == 16
    with pytest.raises(ValueError, match="embedding: ids"):
        wz.embedding(table, ids + 1)
    with pytest.raises(ValueError, match=r"silu: out needs .* to share no memory"):
        wz.silu(x[:1], out=x.view(-1)[1:5].view(1, 4))


def test_a_storage_that_shrinks_between_two_calls_is_refused():
    x = torch.ones(3, 4)[1:]
    wz.mul(x, 2.0), wz.mul(x, 2.0)
    x.untyped_storage().resize_(44)
    with pytest.raises(ValueError, match="needs a storage of 48 bytes"):
        wz.mul(x, 2.0)


def test_a_backend_may_keep_its_inputs():
    kept = []
    wz.register_backend("keeping", {"silu": lambda x: kept.append(x) or x.copy()})
    try:
        for value in (1.0, 2.0, 3.0):
            wz.silu(torch.full((8,), value), backend="keeping")
    finally:
        del choice.BACKENDS["keeping"]
        state.plans.clear()
    assert [x[0] for x in kept] == [1, 2, 3]


def test_a_lazy_clone_is_not_written_through():
    x = torch.ones(8)
    clone = x._lazy_clone()
    wz.mul(x, 5.0, out=x)
    assert (x[0], clone[0]) == (5, 1)
