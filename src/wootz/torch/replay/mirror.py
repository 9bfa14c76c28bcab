"""A tape needs memory that stays in place, and a DynamicCache makes new tensors for each token.

A mirror has room for a cache's future. It copies the cache once, and from then on gives that views of its own memory.
It only appends to keys and values, and serves no other cache while any view is alive, so nobody sees the difference.
"""

import copy
import functools
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

import wootz as wz
from wootz.core import arrays
from wootz.core.arrays import HostArray, to_torch
from wootz.core.sizes import round_up
from wootz.torch.proofs import Tensor, is_users
from wootz.torch.replay.stand_ins import History, Length, NotReplayable, Visibility

_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer", "DummyLayer"}
_LAYERS |= {"LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"}
_STATES = ("conv_states", "recurrent_states")
_METHODS = {"update", "update_conv_state", "update_recurrent_state", "get_seq_length", "get_mask_sizes"}
_LEAST_ROOM = 512  # tokens


def layout_of(cache: Any) -> Hashable:
    """Describes all of a cache but its length and its values."""
    if _has_own_methods(cache) or any(
        is_users(getattr(kind, name, len)) for kind in {*map(type, [cache, *cache.layers])} for name in _METHODS
    ):
        raise NotReplayable("its cache runs code that is not transformers'")
    described: list[Any] = []
    for layer in cache.layers:
        kind = type(layer)
        if kind.__name__ not in _LAYERS or kind.__module__ != "transformers.cache_utils":
            raise NotReplayable(f"its cache has a {kind.__name__}")
        if getattr(layer, "record_past", False):
            raise NotReplayable("its cache keeps past states")
        if not all(isinstance(getattr(layer, name, {}), dict) for name in _STATES):
            raise NotReplayable("its cache keeps recurrent states as older releases of transformers do")
        tensors = [x for _, _, x in _states_of(layer)] + ([layer.keys, layer.values] if _has_keys(layer) else [])
        if any(type(x) is not torch.Tensor or not x.is_cpu or x.requires_grad for x in tensors):
            raise NotReplayable("its cache has a tensor that is not a plain one in host memory")
        states = tuple((name, index, x.shape, x.dtype) for name, index, x in _states_of(layer))
        described.append((kind, _form_of(layer), states, tuple(getattr(layer, "has_previous_state", {}).items())))
    return tuple(described)


def _has_own_methods(cache: Any) -> bool:
    return not all(map(_METHODS.isdisjoint, map(vars, [cache, *cache.layers])))


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.numel() > 0


def _form_of(layer: Any) -> Hashable:
    if not _has_keys(layer):
        return None
    if layer.keys.ndim != 4 or layer.keys.shape[:3] != layer.values.shape[:3] or layer.keys.dtype != layer.values.dtype:
        raise NotReplayable("its cache has keys and values that do not match")
    sizes = layer.keys.shape[:2], layer.keys.shape[3], layer.values.shape[3]
    return *sizes, layer.keys.dtype, getattr(layer, "sliding_window", None)


def _states_of(layer: Any) -> list[tuple[str, int, Tensor]]:
    return [(name, i, x) for name in _STATES for i, x in getattr(layer, name, {}).items() if x is not None]


def _zeros(shape: tuple[int, ...], like: Tensor) -> HostArray:
    return arrays.zeros(shape, np.dtype(str(like.dtype).removeprefix("torch.")))


class _Loan:
    """A tensor on a mirror's memory that a cache has been given. It may be dropped, or moved as by `share_memory_`."""

    __slots__ = "_address", "_tensor"

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._address = weakref.ref(tensor), tensor.data_ptr()

    def is_still(self, tensor: Tensor) -> bool:
        lent = self._tensor()
        return lent is not None and lent is tensor and lent.data_ptr() == self._address


class _Group:
    """The keys and values of layers that are alike, each as `[layers, B, H, capacity, D]`."""

    def __init__(self, cache: Any, indices: list[int]) -> None:
        first = cache.layers[indices[0]]
        batch, heads, length, _ = first.keys.shape
        self.indices, self.window = indices, getattr(first, "sliding_window", None)
        self.capacity = round_up(max(2 * length, _LEAST_ROOM), 64)
        shape = (len(indices), batch, heads, self.capacity)
        self.arrays = [_zeros((*shape, x.shape[3]), x) for x in (first.keys, first.values)]
        self.starts = np.arange(batch) * self.capacity
        self.slots, self.kv_lens = self.starts.copy(), np.ones(batch, np.int64)
        self.visible = np.ones((batch, 1, 1, self.capacity), bool)
        self.length = 1  # the recording writes a token
        self.views: list[tuple[int, _Loan, _Loan]] = []

    def stand_in(self, layer: Any, place: int) -> None:
        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Visibility, **options: Any) -> Tensor:
            window = min(filter(None, (self.window, mask.window)), default=None)
            visible = self.visible if mask.is_padded else None
            return wz.attention(q, k, v, causal=True, kv_lens=self.kv_lens, window=window, mask=visible, **options)

        def update(k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[History, History]:
            if k.dtype != keys.dtype or k.shape[2] != 1:
                raise NotReplayable("it adds more than a token to its cache, or one of another type")
            layer.update = _refuse_update
            wz.write_kv(k[:, :, 0], v[:, :, 0], keys, values, self.slots)
            return History(keys, attend), History(values, attend)

        keys, values = (to_torch(array[place]).transpose(1, 2) for array in self.arrays)
        layer.update, layer.keys, layer.values = update, History(keys, attend), History(values, attend)

    def has_room_for(self, cache: Any) -> bool:
        return all(cache.layers[index].keys.shape[2] < self.capacity for index in self.indices)

    def load(self, cache: Any) -> list[Tensor]:
        layers, lent = [cache.layers[index] for index in self.indices], [*map(to_torch, self.arrays)]
        length = layers[0].keys.shape[2]
        if any((x.keys.shape[2], x.get_seq_length()) != (length, layers[0].get_seq_length()) for x in layers):
            raise NotReplayable("the layers of its cache have different lengths")
        for place, layer in enumerate(layers):
            lent[0][place, :, :, :length], lent[1][place, :, :, :length] = layer.keys, layer.values
        for tensor in lent:  # a cache that is saved takes the whole storage along
            tensor[:, :, :, length : self.length] = 0
        self.length = length
        self._publish(cache, lent, 0)
        return lent

    def holds(self, layers: list[Any]) -> bool:
        for index, keys, values in self.views:
            if not (keys.is_still(layers[index].keys) and values.is_still(layers[index].values)):
                return False
        return self.length < self.capacity

    def prepare(self, padding: HostArray | None) -> None:
        np.add(self.starts, self.length, out=self.slots)
        self.kv_lens.fill(self.length + 1)
        if padding is not None:
            self.visible[:, 0, 0, : self.length + 1] = padding[:, -self.length - 1 :]

    def advance(self, cache: Any) -> None:
        self.length += 1
        first = cache.layers[self.indices[0]]
        self._publish(cache, [first.keys, first.values], 1)

    def _publish(self, cache: Any, lent: list[Tensor], added: int) -> None:
        """Gives each layer its tokens, as views of the storages of `lent`."""
        count, views = self.length if self.window is None else min(self.length, self.window - 1), []
        for tensor, array in zip(lent, self.arrays, strict=True):
            strides = [stride // array.itemsize for stride in array.strides]
            shape = (*array.shape[:3], count, array.shape[4])
            views.append(tensor.as_strided(shape, strides, (self.length - count) * strides[3]).unbind())
        self.views = []
        for index, keys, values in zip(self.indices, *views, strict=True):
            layer = cache.layers[index]
            layer.keys, layer.values = keys, values
            self.views.append((index, _Loan(keys), _Loan(values)))
            if self.window is not None:
                layer.cumulative_length += added


def _refuse_update(*_: Any, **__: Any) -> None:
    raise NotReplayable("it updates a layer of its cache that is empty, or updates one twice")


class Mirror:
    def __init__(self, cache: Any) -> None:
        alike: dict[Hashable, list[int]] = {}
        for index, layer in enumerate(cache.layers):
            if _has_keys(layer):
                alike.setdefault(_form_of(layer), []).append(index)
        self._groups = [_Group(cache, indices) for indices in alike.values()]
        self._kinds = [*map(type, cache.layers)]
        # By the layer, the name of its dict and the key in that. The layer's own code updates them in place.
        self._states = {
            (index, name, key): _zeros(x.shape, x)
            for index, layer in enumerate(cache.layers)
            for name, key, x in _states_of(layer)
        }
        self._counted: list[tuple[int, int]] = []  # the recurrent layers that count a token, and for which state
        self._lengths: dict[int, HostArray] = {}  # those that the model asks for
        self._lent_states: list[tuple[int, str, int, _Loan]] = []
        self._storages: list[weakref.ref[Any]] = []

    def stand_in(self, cache: Any) -> tuple[Any, list[Tensor]]:
        """Returns a cache to record a step with, and the tensors that the step may write."""
        twin = copy.copy(cache)
        twin.layers = layers = [copy.copy(layer) for layer in cache.layers]
        for index, layer in enumerate(layers):
            vars(layer).update({name: dict(value) for name, value in vars(layer).items() if isinstance(value, dict)})
            if hasattr(layer, "get_seq_length"):
                layer.get_seq_length = functools.partial(self._length, index, int(layer.get_seq_length()))
            layer.get_mask_sizes, layer.update = lambda *_: (Length(), Length()), _refuse_update
            layer.cumulative_length = Length()
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear = Length()
                layer.increase_count = functools.partial(self._count, index)
        for group in self._groups:
            for place, index in enumerate(group.indices):
                group.stand_in(layers[index], place)
        for (index, name, key), array in self._states.items():
            getattr(layers[index], name)[key] = to_torch(array)
        state = [x for layer in layers for _, _, x in _states_of(layer)]
        state += [x.tokens for group in self._groups for i in group.indices for x in (layers[i].keys, layers[i].values)]
        return twin, state

    def _length(self, index: int, length: int) -> Tensor:
        """Answers as a static cache does, with a tensor, which each step can set."""
        return to_torch(self._lengths.setdefault(index, np.array(length, np.int64)))

    def _count(self, index: int, state_idx: int) -> None:
        self._counted.append((index, state_idx))

    def require_whole_step(self, twin: Any) -> None:
        """Refuses a step that has left a layer out, or has put other tensors in the place of a layer's."""
        is_updated = all(twin.layers[i].update is _refuse_update for group in self._groups for i in group.indices)
        states = {(i, name, key): x for i, layer in enumerate(twin.layers) for name, key, x in _states_of(layer)}
        places = {place: x.data_ptr() for place, x in states.items()}
        if not is_updated or places != {place: arrays.address(array) for place, array in self._states.items()}:
            raise NotReplayable("it uses its cache in a way of its own")

    @property
    def is_free(self) -> bool:
        return all(storage() is None for storage in self._storages)

    def has_room_for(self, cache: Any) -> bool:
        return all(group.has_room_for(cache) for group in self._groups)

    def load(self, cache: Any) -> None:
        """Takes over a cache with the layout that it was made for. It has to be free, and to have room."""
        self._storages, self._lent_states = [], []
        for group in self._groups:
            self._storages += [weakref.ref(x.untyped_storage()) for x in group.load(cache)]
        for (index, name, key), array in self._states.items():
            states = getattr(cache.layers[index], name)
            lent = states[key] = to_torch(array).copy_(states[key])
            self._storages.append(weakref.ref(lent.untyped_storage()))
            self._lent_states.append((index, name, key, _Loan(lent)))

    def holds(self, cache: Any) -> bool:
        """Tells whether the cache is just as the last step left it, and there is room for another."""
        layers = cache.layers
        if not self._storages or [*map(type, layers)] != self._kinds or _has_own_methods(cache):
            return False
        if any([vars(layer).get("record_past") for layer in layers]):  # noqa: C419 (a generator is slower)
            return False
        for index, name, key, state in self._lent_states:
            if not (state.is_still(getattr(layers[index], name)[key]) and layers[index].has_previous_state[key]):
                return False
        return all(group.holds(layers) for group in self._groups)

    def prepare(self, cache: Any, padding: HostArray | None) -> bool:
        """Sets the tape's indices for the next token. Returns False if the padding is not that of this cache."""
        for group in self._groups:
            if padding is not None and padding.shape[1] != cache.layers[group.indices[0]].get_seq_length() + 1:
                return False
            group.prepare(padding)
        for index, length in self._lengths.items():
            length.fill(int(cache.layers[index].get_seq_length()))
        return True

    def advance(self, cache: Any) -> None:
        for group in self._groups:
            group.advance(cache)
        for index, state_idx in self._counted:
            cache.layers[index].increase_count(state_idx)
