"""`/v1/completions`: prompts that are continued as they are."""

import codecs
from collections.abc import Sequence

from wootz.llm import Model
from wootz.llm.generation import Generation, Score, Token
from wootz.llm.text.reply_formats import ReplyFormat
from wootz.llm.text.reply_grammar import reply_grammar
from wootz.serve.errors import blaming_the_request
from wootz.serve.limits import require_choices
from wootz.serve.plan import Job, Kind, Plan, encode, finite, token_name
from wootz.serve.protocol import CompletionRequest, JsonObject

_KIND = Kind("cmpl-", "text_completion", "text_completion")
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def plan_completions(model: Model, body: bytes) -> Plan:
    request, jobs = CompletionRequest.parse(body), []
    require_choices(len(request.prompt) * request.n)
    options: dict[str, object] = {"logprobs": request.logprobs}
    options["score_prompt"] = request.echo and request.logprobs is not None
    if wanted := request.response_format.wanted():
        with blaming_the_request("response_format"):
            options["grammar"] = reply_grammar(ReplyFormat(), {}, schema=wanted.body, is_strict=wanted.strict)
    for prompt in request.prompt:
        with blaming_the_request("prompt"):
            is_text = isinstance(prompt, str)
            ids = encode(model, prompt) if is_text else prompt
            text = prompt if is_text else model.decode(ids[: model.max_context])
        jobs += [Job(ids, request.options(n) | options, _Choice(model, request, text)) for n in range(request.n)]
    return Plan(_KIND, request, jobs)


class _Choice:
    def __init__(self, model: Model, request: CompletionRequest, prompt: str) -> None:
        self._model, self._request, self._prompt = model, request, prompt
        self._entries: list[JsonObject] = []
        self._has_begun = False
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = len(prompt)

    def add(self, tokens: list[Token], generation: Generation) -> list[JsonObject]:
        echoes, self._has_begun = self._request.echo and not self._has_begun, True
        text = (self._prompt if echoes else "") + "".join(token.text for token in tokens)
        logprobs = None
        if self._request.logprobs is not None:
            rows = self._prompt_rows(generation) if echoes else []
            # Evaluation harnesses echo a prompt and drop the one new token, so there an end of text has to count.
            shown = [token for token in tokens if self._request.echo or token.id not in self._model.eos_ids]
            rows += [self._row(token.id, token.score) for token in shown]
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(_COLUMNS)}
        if not (text or logprobs or generation.finish_reason):
            return []
        entry = {"text": text, "logprobs": logprobs, "finish_reason": generation.finish_reason}
        if not self._request.stream:
            self._entries.append(entry)
        return [entry]

    def whole(self, generation: Generation) -> JsonObject:
        entries, logprobs = self._entries, None
        if self._request.logprobs is not None:
            logprobs = {name: [value for entry in entries for value in entry["logprobs"][name]] for name in _COLUMNS}
        text = "".join(entry["text"] for entry in entries)
        return {"text": text, "logprobs": logprobs, "finish_reason": generation.finish_reason}

    def _prompt_rows(self, generation: Generation) -> list[Sequence[object]]:
        # The tokenizer may have put a start of text before the prompt, which takes no room in it.
        spelled = b"".join(map(self._model._tokenizer.token_bytes, generation.prompt_ids)).decode(errors="replace")
        self._offset -= len(spelled)
        return list(map(self._row, generation.prompt_ids, [None, *generation.prompt_scores]))

    def _row(self, token: int, score: Score | None) -> Sequence[object]:
        spell = self._model._tokenizer.token_bytes
        name, offset = token_name(spell(token)), max(self._offset, 0)
        self._offset += len(self._characters.decode(spell(token)))
        if score is None:  # nothing predicts a prompt's first token
            return name, None, None, offset
        top: dict[str, float] = {}
        for each, logprob in (score.top | {token: score.logprob}).items():
            top.setdefault(token_name(spell(each)), finite(logprob))  # of two with one name, the better
        return name, finite(score.logprob), top, offset
