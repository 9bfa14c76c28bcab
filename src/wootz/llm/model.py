"""A loaded model: what users call, and the checks of what they pass."""

import numbers
from collections.abc import Mapping
from typing import Any, Unpack, overload

import wootz as wz
from wootz.core.arrays import HostArray
from wootz.core.dtypes import float32
from wootz.core.errors import prefixed
from wootz.dispatch.choice import BACKENDS
from wootz.dispatch.state import CHAIN, innermost, interceptions
from wootz.llm.blocks.decoder import Decoder
from wootz.llm.engine.engine import Engine
from wootz.llm.engine.request import Request
from wootz.llm.engine.sampler import Sampling, per_prompt
from wootz.llm.engine.state import require_fit, shared_layout
from wootz.llm.generation import Completion, Generation, Lockstep, completions
from wootz.llm.options import Extras, Options, Stop
from wootz.llm.sequence import Sequence, all_logits_of, as_ids, require_room
from wootz.llm.stream import Stream
from wootz.llm.text.grammar import Grammars
from wootz.llm.text.messages import Tools, Variables, as_variables
from wootz.llm.text.tokenizer import Prompt, Tokenizer, TooLongError
from wootz.llm.text.transcript import Transcript

AnyPrompt = Prompt | list[int] | HostArray
Prompts = list[str] | list[list[dict[str, str]]] | list[list[int]] | list[AnyPrompt]


class Model:
    """Made by `load`. Threads can share a model, and their requests then share each pass over its weights.

    A prompt is a string, continued as it is, a list of token ids, or a list of `{"role", "content"}` messages, which
    go through the model's chat template. That also gets `tools`, a list of JSON schemas, and the variables in
    `chat_template_kwargs`, such as `enable_thinking`.
    """

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer | str,
        eos_ids: frozenset[int],
        draft: Decoder | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        self._decoder, self._tokenizer_or_reason = decoder, tokenizer
        self.eos_ids = eos_ids
        self._draft, self._cache_tokens = draft, cache_tokens
        # Each is made at the first need. They are keyed by what they depend on, and threads agree by `setdefault`.
        self._engines: dict[tuple[object, ...], Engine] = {}
        self._grammars: dict[frozenset[int], Grammars] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._decoder, self._tokenizer_or_reason, self.eos_ids, self._draft, self._cache_tokens)

    @property
    def vocab_size(self) -> int:
        return self._decoder.architecture.vocab_size

    @property
    def max_context(self) -> int:
        return self._decoder.architecture.max_context

    def encode(
        self, prompt: AnyPrompt, *, tools: Tools | None = None, chat_template_kwargs: Variables | None = None
    ) -> list[int]:
        """The token ids that `generate` would continue."""
        with prefixed("encode"):
            return self._encode(prompt, None, as_variables(tools, chat_template_kwargs))

    def decode(self, ids: Any) -> str:
        """The text of token ids, special tokens included."""
        with prefixed("decode"):
            return self._tokenizer.decode(as_ids(ids, self.vocab_size))

    def logits(self, ids: Any) -> HostArray:
        """Float32 `[T, vocab]`: row t predicts the token after `ids[t]`. Every op runs eagerly."""
        with prefixed("logits"):
            tokens = as_ids(ids, self.vocab_size)
            require_room("ids", len(tokens), self.max_context)
            require_fit(self._decoder, len(tokens), len(tokens))
        return all_logits_of(self._decoder, tokens) if tokens else wz.zeros((0, self.vocab_size), float32)

    def sequence(self) -> Sequence:
        """An empty sequence, to be fed tokens."""
        return Sequence(self._decoder)

    @overload
    def generate(
        self, prompt_or_prompts: AnyPrompt, *, max_tokens: int | None = ..., stop: Stop = ..., **options: Unpack[Extras]
    ) -> str: ...

    @overload
    def generate(
        self, prompt_or_prompts: Prompts, *, max_tokens: int | None = ..., stop: Stop = ..., **options: Unpack[Extras]
    ) -> list[str]: ...

    def generate(
        self,
        prompt_or_prompts: Any,
        *,
        max_tokens: int | None = 256,
        stop: Stop = None,
        tools: Tools | None = None,
        chat_template_kwargs: Variables | None = None,
        speculate: bool | None = None,
        json_schema: Mapping[str, Any] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        **options: Unpack[Sampling],
    ) -> str | list[str]:
        """The new text of a prompt, or of each in a list: on the CPU, what it gives alone with that seed.

        It ends before an end-of-text token or a `stop` string, after `max_tokens`, or when the context is
        full. `options` are those of `wootz.sample` but for `history` and `step`, each one value or
        one per prompt. Before them, `logit_bias` adds to the logits of some ids, the penalties lower those of the new
        tokens, and `json_schema` rules out all that would break it. `speculate` guesses ahead: None where it pays.
        """
        given = Options(
            max_tokens,
            stop,
            tools,
            chat_template_kwargs,
            speculate,
            json_schema,
            logit_bias,
            presence_penalty,
            frequency_penalty,
        )
        answers = self._complete("generate", prompt_or_prompts, given, options)
        return [answer.text for answer in answers] if isinstance(answers, list) else answers.text

    @overload
    def complete(
        self,
        prompt_or_prompts: AnyPrompt,
        *,
        logprobs: int | None = ...,
        max_tokens: int | None = ...,
        stop: Stop = ...,
        **options: Unpack[Extras],
    ) -> Completion: ...

    @overload
    def complete(
        self,
        prompt_or_prompts: Prompts,
        *,
        logprobs: int | None = ...,
        max_tokens: int | None = ...,
        stop: Stop = ...,
        **options: Unpack[Extras],
    ) -> list[Completion]: ...

    def complete(
        self,
        prompt_or_prompts: Any,
        *,
        logprobs: int | None = None,
        max_tokens: int | None = 256,
        stop: Stop = None,
        tools: Tools | None = None,
        chat_template_kwargs: Variables | None = None,
        speculate: bool | None = None,
        json_schema: Mapping[str, Any] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        **options: Unpack[Sampling],
    ) -> Completion | list[Completion]:
        """What `generate` gives, with its ids and why it ended. `logprobs=n` adds log-probabilities, with the n best.

        Token ids need no tokenizer here, and without one the text is empty.
        """
        given = Options(
            max_tokens,
            stop,
            tools,
            chat_template_kwargs,
            speculate,
            json_schema,
            logit_bias,
            presence_penalty,
            frequency_penalty,
            logprobs,
        )
        return self._complete("complete", prompt_or_prompts, given, options, needs_text=False)

    def stream(
        self,
        prompt: AnyPrompt,
        *,
        max_tokens: int | None = 256,
        stop: Stop = None,
        tools: Tools | None = None,
        chat_template_kwargs: Variables | None = None,
        speculate: bool | None = None,
        json_schema: Mapping[str, Any] | None = None,
        logit_bias: Mapping[int, float] | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        **options: Unpack[Sampling],
    ) -> Stream:
        """The text of `generate` for one prompt, piece by piece. No piece splits a character."""
        given = Options(
            max_tokens,
            stop,
            tools,
            chat_template_kwargs,
            speculate,
            json_schema,
            logit_bias,
            presence_penalty,
            frequency_penalty,
        )
        with prefixed("stream"):
            [generation] = self._start([prompt], given, options)
        return Stream(generation, self._engine)

    def _complete(
        self, name: str, given: Any, options: Options, sampling: Sampling, needs_text: bool = True
    ) -> Completion | list[Completion]:
        is_batch = isinstance(given, list | tuple) and not any(isinstance(e, Mapping | numbers.Number) for e in given)
        with prefixed(name):
            generations = self._start(given if is_batch else [given], options, sampling, needs_text)
        answers = completions(self._engine(), generations)
        return answers if is_batch else answers[0]

    def _start(
        self, prompts: list[Any], given: Options, sampling: Sampling, needs_text: bool = True
    ) -> list[Generation]:
        """Check all of a call, and make its requests. No engine knows of them yet."""
        options, room = given.checked(self.vocab_size), self.max_context - 1
        variables = as_variables(options.tools, options.chat_template_kwargs)
        encoded = [self._encode(prompt, room, variables) for prompt in prompts]
        if not all(encoded):
            raise ValueError(f"prompt needs 1 to {room} tokens, to leave room in the context of {room + 1}, got 0")
        longest = shared_layout(self._decoder, self._cache_tokens).longest(self.max_context)
        has_text = needs_text or options.stops or isinstance(self._tokenizer_or_reason, Tokenizer)
        adjustments = options.adjustments(len(prompts), self.vocab_size, self._compiler)
        # On a GPU the bits follow the number of guesses, and so the clock. Only a draft says that this is wanted.
        speculate = options.speculate
        if speculate is None and self._decoder.device != "cpu" and not self._draft:
            speculate = False
        generations = []
        for ids, drawing, own in zip(encoded, per_prompt(sampling, len(prompts)), adjustments, strict=True):
            limit = self._limit(len(ids), options.max_tokens, longest)
            request = Request(ids, limit, drawing, own, self.eos_ids, options.logprobs, options.score_prompt, speculate)
            transcript = Transcript(self._tokenizer, ids, options.stops) if has_text else None
            generations.append(Generation(request, transcript))
        return generations

    def _limit(self, prompt: int, max_tokens: int | None, longest: int) -> int:
        """Give the most tokens that a request may come to, and refuse one that could never fit the pool."""
        limit = max(longest, prompt + 1) if max_tokens is None else min(prompt + max_tokens, self.max_context)
        require_fit(self._decoder, limit, logits=0)
        if limit > longest:
            needs = f"the prompt and max_tokens need to fit in the {longest} cache_tokens together"
            raise TooLongError(f"{needs}, got {prompt} and {limit - prompt}")
        return limit

    def _encode(self, prompt: Any, room: int | None, variables: Variables) -> list[int]:
        if not _is_ids(prompt):
            return self._tokenizer.encode(prompt, room, variables)
        if variables:
            raise ValueError("tools and chat_template_kwargs need a list of messages as the prompt, got token ids")
        ids = as_ids(prompt, self.vocab_size)
        if room is not None and len(ids) > room:
            raise TooLongError.for_context(room, len(ids))
        return ids

    def _engine(self) -> Engine:
        """Give the engine that all callers share. Its graphs and its pages stem from the backends as they are now.

        So a call within `use_backend` gets an engine of its own.
        """
        if innermost(CHAIN).outer is not None or interceptions():
            return Engine(self._decoder, self._draft, self._cache_tokens)
        backends = tuple(BACKENDS.copy().values())
        for stale in self._engines.copy().keys() - {backends}:
            self._engines.pop(stale, None)
        return self._engines.get(backends) or self._engines.setdefault(
            backends, Engine(self._decoder, self._draft, self._cache_tokens, is_shared=True)
        )

    def _compiler(self) -> Grammars:
        if (ends := frozenset(self.eos_ids)) not in self._grammars:
            self._grammars[ends] = Grammars(self._tokenizer, self.vocab_size, ends)
        return self._grammars[ends]

    def _generation(self, prompts: list[list[int]], max_tokens: int, **options: Unpack[Sampling]) -> Lockstep:
        """For benchmarks: each `step()` is one pass over all prompts, whatever they draw, in an engine of their own."""
        requests = [
            Request(list(ids), min(len(ids) + max_tokens, self.max_context), drawing)
            for ids, drawing in zip(prompts, per_prompt(options, len(prompts)), strict=True)
        ]
        return Lockstep(Engine(self._decoder, batch=len(prompts)), requests)

    @property
    def _tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer_or_reason, str):
            raise FileNotFoundError(self._tokenizer_or_reason)
        return self._tokenizer_or_reason


def _is_ids(prompt: Any) -> bool:
    if isinstance(prompt, list | tuple):
        return any(isinstance(entry, numbers.Number) for entry in prompt)
    return isinstance(prompt, range) or hasattr(prompt, "__dlpack__")
