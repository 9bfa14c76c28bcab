"""Every backend plans `attention` and `paged_attention` from the one description that this module makes of both."""

from dataclasses import dataclass
from typing import Any, Self

from wootz.core.spec import Spec

NO_WINDOW = 2**62  # wider than any context, and small enough to subtract from a position


@dataclass(frozen=True)
class AttentionCall:
    """Dense attention is the paged kind with one page per sequence, so it has no `page_table`.

    With `q_lens` the batch is 1, and the tokens of all sequences lie along the axis of queries. Without them, each
    entry of the batch is a sequence.
    """

    q: Spec  # [batch, query, head, channel]
    k: Spec  # [page, offset, kv head, channel]
    v: Spec
    k_scales: Spec | None  # [page, offset, kv head, run]
    v_scales: Spec | None
    sinks: Spec | None
    out: Spec  # [batch, query, head, channel of v]
    lse: Spec | None  # its last axis is the heads, and the others are the tokens
    mask: Spec | None  # [sequence, query, head, key]
    page_table: Spec | None  # [sequence, page]
    q_lens: Spec | None
    kv_lens: Spec | None
    causal: bool
    scale: float
    window: int
    softcap: float  # 0 for none

    @classmethod
    def dense(cls, q: Spec, k: Spec, mask: Spec | None, **rest: Any) -> Self:
        """Describes a call of `attention`, from its planner's arguments."""
        batch, queries, heads, _ = q.shape
        mask = mask and mask.broadcast_to((batch, heads, queries, k.shape[1])).transpose([0, 2, 1, 3])
        return cls._with_defaults(q, k=k, mask=mask, page_table=None, q_lens=None, k_scales=None, v_scales=None, **rest)

    @classmethod
    def paged(cls, q: Spec, k_cache: Spec, v_cache: Spec, q_lens: Spec | None, out: Spec, **rest: Any) -> Self:
        """Describes a call of `paged_attention`, from its planner's arguments."""
        q, out = (spec.with_axis(0 if q_lens else 1) for spec in (q, out))
        return cls._with_defaults(q, k=k_cache, v=v_cache, out=out, mask=None, q_lens=q_lens, **rest)

    @classmethod
    def _with_defaults(
        cls, q: Spec, scale: float | None, window: int | None, softcap: float | None, return_lse: bool, **rest: Any
    ) -> Self:
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        return cls(q, scale=scale, window=window or NO_WINDOW, softcap=softcap or 0.0, **rest)

    @property
    def batch(self) -> int:
        return self.q.shape[0]

    @property
    def queries(self) -> int:
        """Each sequence has so many queries, or with `q_lens` all have together."""
        return self.q.shape[1]

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def dim(self) -> int:
        return self.q.shape[3]

    @property
    def value_dim(self) -> int:
        return self.v.shape[3]

    @property
    def pages(self) -> int:
        return self.k.shape[0]

    @property
    def page_size(self) -> int:
        return self.k.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[2]

    @property
    def group(self) -> int:
        """So many query heads share a KV head."""
        return self.heads // self.kv_heads

    @property
    def sequences(self) -> int:
        return self.page_table.shape[0] if self.page_table else self.batch

    @property
    def capacity(self) -> int:
        """A sequence has at most so many keys."""
        return self.page_table.shape[1] * self.page_size if self.page_table else self.page_size
