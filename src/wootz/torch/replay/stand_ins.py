"""What grows with the context is hidden from the model's code while a step is recorded.

These objects take its place. They are no tensors, so code that would do more than hand them on raises an error, and
that model runs eagerly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch

from wootz.torch.proofs import Tensor


class NotReplayable(Exception):
    """The step cannot be recorded, for the reason given."""


class _Hidden:
    what = ""

    def to(self, *arguments: Any, **options: Any) -> Self:
        if any(isinstance(x, torch.dtype) and x != torch.bool for x in (*arguments, *options.values())):
            self._refuse()
        return self

    def _refuse(self, *_: Any) -> NoReturn:
        raise NotReplayable(f"its own code reads {self.what}")

    __getattr__ = __getitem__ = __bool__ = __index__ = __len__ = __add__ = __radd__ = __sub__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise NotReplayable(f"its own code reads {cls.what}")


class Length(_Hidden):
    what = "the length of the cache"


class Padding(_Hidden):
    """The 2D `attention_mask` of a batch with padding."""

    what = "the padding"
    ndim = 2


@dataclass(frozen=True)
class Visibility(_Hidden):
    """The 4D mask of one token: it sees all keys or the last `window`, without any that are padding."""

    what = "the attention mask"
    window: int | None
    is_padded: bool

    @classmethod
    def of(
        cls, mask_function: Any, attention_mask: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any
    ) -> Self:
        """Takes the arguments of transformers' mask functions."""
        if use_vmap or not _is_window(mask_function, local_size):
            raise NotReplayable("its mask is neither causal nor a window")
        if not (attention_mask is None or isinstance(attention_mask, Padding)):
            raise NotReplayable("it makes up its own padding")
        return cls(local_size, attention_mask is not None)


def _is_window(mask_function: Callable[..., Tensor], size: int | None) -> bool:
    from transformers.masking_utils import causal_mask_function

    if size is None:
        return mask_function is causal_mask_function
    with torch._C._DisableTorchDispatch():
        first, queries = torch.tensor(0), torch.tensor([[size // 2], [2 * size], [2 * size + size // 2]])
        keys = torch.arange(3 * size)
        return bool((mask_function(first, first, queries, keys) == (keys <= queries) & (keys > queries - size)).all())


@dataclass(frozen=True, eq=False)
class History(_Hidden):
    """The keys or the values that a layer of the cache returns."""

    what = "the cached keys or values"
    tokens: Tensor  # `[B, capacity, H, D]`
    run: Callable[..., Tensor]

    def attend(self, q: Tensor, values: Any, mask: Any, **options: Any) -> Tensor:
        if not (isinstance(values, History) and values.run is self.run and isinstance(mask, Visibility)):
            raise NotReplayable("it attends with values or a mask of its own")
        return self.run(q, self.tokens, values.tokens, mask, **options)
