"""A request as the engine sees it: token ids, how to draw more of them, and when to stop."""

import sys
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from wootz.llm.engine.sampler import Drawing
from wootz.llm.engine.scoring import Adjustments, Score


@dataclass(eq=False)
class Request:
    """Its reader sets `reader`, `horizon` and `is_cancelled`, and the engine all else that changes.

    Where it stands follows from the lengths of its lists, so no interrupt can leave it between two states.
    """

    ids: list[int]  # the prompt, and then the tokens drawn
    limit: int  # the most ids
    drawing: Drawing = field(default_factory=Drawing)
    adjustments: Adjustments | None = None
    eos_ids: Collection[int] = ()
    logprobs: int | None = None  # if set, each new token gets a score, with so many of the best
    scores_prompt: bool = False  # whether the prompt's tokens do too, after the first
    speculate: bool | None = False
    first_step: int = 0  # that of the first draw
    notify: Callable[[], object] | None = None
    reader: weakref.ref[object] | None = None  # dropping it cancels the request
    horizon: int = sys.maxsize  # with so many ids, it idles until its reader catches up

    def __post_init__(self) -> None:
        self.prompt_tokens = len(self.ids)
        self.cached_tokens: int | None = None
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.error: Exception | None = None
        self.is_cancelled = False

    @property
    def new_tokens(self) -> int:
        return len(self.ids) - self.prompt_tokens

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and len(self.prompt_scores) < self.prompt_tokens - 1

    @property
    def first_wanted(self) -> int:
        """The position of the first token whose logits it still needs."""
        return len(self.prompt_scores) if self.is_scoring else len(self.ids) - 1

    @property
    def is_over(self) -> bool:
        if self.is_cancelled or self.error or (self.reader and not self.reader()):
            return True
        has_ended = len(self.ids) == self.limit or (self.new_tokens > 0 and self.ids[-1] in self.eos_ids)
        return has_ended and not self.is_scoring

    @property
    def is_idle(self) -> bool:
        return len(self.ids) >= self.horizon

    def tell_reader(self) -> None:
        try:
            if self.notify:
                self.notify()
        except Exception:  # it is gone
            self.is_cancelled = True

    def step_after(self, position: int) -> int:
        """Give the step of the draw from this position's logits."""
        return self.first_step + position + 1 - self.prompt_tokens
