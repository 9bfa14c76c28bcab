"""One interface to wootz and transformers, for greedy generation with nothing around it."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import wootz as wz
from wootz.core.arrays import HostArray
from wootz.llm import Model

Prompts = list[list[int]]  # of equal length


class Generator(Protocol):
    def generate(self, prompts: Prompts, tokens: int) -> Iterator[list[int]]:
        """Up to `tokens` times, each sequence's next token. The first is the prefill's."""


class Runner(Generator, Protocol):
    def logits(self, ids: list[int]) -> HostArray:
        """After a prefill of all ids but the last, and a decode step with that."""


class Arrival(NamedTuple):
    step: int  # time is counted in passes, so that every contender runs the same batches
    prompt: list[int]
    new_tokens: int


class Server(Protocol):
    def serve(self, arrivals: list[Arrival]) -> Iterator[list[list[int]]]:
        """Run a pass each time, and yield the tokens that each request has so far."""


class Wootz:
    def __init__(self, model: Model) -> None:
        self._model = model

    def prepare(self, prompts: Prompts) -> None:
        """Loads or compiles the kernels for prompts like these, without running them."""
        self._model._generation(prompts, 2, temperature=0).prepare()

    def logits(self, ids: list[int]) -> HostArray:
        sequence = self._model.sequence()
        sequence.feed(ids[:-1])
        return sequence.feed(ids[-1:])

    def generate(self, prompts: Prompts, tokens: int) -> Iterator[list[int]]:
        if tokens == 1:  # as in a user's call, the model's own engine has its buffers from earlier ones
            answers = self._model.complete(prompts, max_tokens=1, temperature=0)
            return iter([[token for answer in answers for token in answer.ids]])
        generation = self._model._generation(prompts, tokens, temperature=0)
        return (generation.step() for _ in range(tokens))


class Transformers:
    """float32 is its fastest type on a CPU without bfloat16 instructions."""

    def __init__(self, source: str, dtype: str = "float32", patch: dict[str, Any] | None = None) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self._tensor = torch.tensor
        self._model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
        if patch is not None:
            wz.torch.patch(self._model, **patch)
        is_renamed = "cache" in inspect.signature(self._model.forward).parameters  # during version 5
        self._cache_name = "cache" if is_renamed else "past_key_values"

    def logits(self, ids: list[int]) -> HostArray:
        _, cache = self._feed([ids[:-1]], None)
        return self._feed([ids[-1:]], cache)[0][0].float().numpy()

    def generate(self, prompts: Prompts, tokens: int) -> Iterator[list[int]]:
        cache = None
        for _ in range(tokens):
            logits, cache = self._feed(prompts, cache)
            drawn = logits.argmax(-1).tolist()
            prompts = [[token] for token in drawn]
            yield drawn

    def _feed(self, prompts: Prompts, cache: Any) -> tuple[Any, Any]:
        output = self._model(self._tensor(prompts), use_cache=True, logits_to_keep=1, **{self._cache_name: cache})
        return output.logits[:, -1], getattr(output, self._cache_name)
