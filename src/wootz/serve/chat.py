"""`/v1/chat/completions`: messages in, and thinking, content and tool calls out."""

import secrets
import string
from typing import Any

from wootz.llm import Model
from wootz.llm.generation import Generation, Token
from wootz.llm.text.messages import as_messages, as_variables
from wootz.llm.text.reply import ReplyReader
from wootz.llm.text.reply_formats import ID_LENGTH, ReplyFormat
from wootz.llm.text.reply_grammar import reply_grammar
from wootz.llm.text.tool import Call, Tool
from wootz.serve.errors import ApiError, blaming_the_request
from wootz.serve.plan import Job, Kind, Plan, encode, finite, token_name
from wootz.serve.protocol import ChatRequest, Function, JsonObject

_KIND = Kind("chatcmpl-", "chat.completion", "chat.completion.chunk")
_FIELDS = {"content": "content", "reasoning": "reasoning_content"}
_PLAIN_KEYWORDS = {"type", "properties", "required", "description", "title", "$defs", "$schema"}
_PROMPT_END = 16  # tokens, enough to hold a mark of thinking


def plan_chat(model: Model, body: bytes) -> Plan:
    request = ChatRequest.parse(body)
    tools = _callable_tools(request)
    if not (template := model._tokenizer.template(with_tools=bool(tools))):
        raise ApiError(400, "this model has no chat template: use /v1/completions", "messages")
    format = ReplyFormat.of(template)
    if tools and not format.calls:
        message = "this model's chat template has no tool calls in a format that wootz knows"
        raise ApiError(400, message, "tools", "unsupported_parameter")
    with blaming_the_request("chat_template_kwargs"):
        shown = [tool.model_dump() for tool in request.tools] if tools else None
        variables = as_variables(shown, _effort(request, template, format) | request.chat_template_kwargs)
    with blaming_the_request("messages"):
        messages = format.history(as_messages([message.for_template() for message in request.messages]), template)
        ids = encode(model, messages, variables)
    format = format.after(model.decode(ids[-_PROMPT_END:]))
    options = {"logprobs": _logprobs(request), "grammar": _grammar(model, request, format, tools)}
    choices = [_Choice(model, request, ReplyReader(format, tools)) for _ in range(request.n)]
    return Plan(_KIND, request, [Job(ids, request.options(n) | options, choice) for n, choice in enumerate(choices)])


def _callable_tools(request: ChatRequest) -> list[Tool]:
    functions, choice = {tool.function.name: tool.function for tool in request.tools}, request.tool_choice
    if len(functions) < len(request.tools):
        raise ApiError(400, "tools need to have different names", "tools")
    names = list(functions) if choice.tools is None else [tool.function.name for tool in choice.tools]
    if unknown := set(names) - functions.keys():
        raise ApiError(400, f"tool_choice names {min(unknown)!r}, which is not among the tools", "tool_choice")
    if choice.mode == "required" and not names:
        raise ApiError(400, "tool_choice requires a call, but there are no tools", "tool_choice")
    return [] if choice.mode == "none" else [_as_tool(functions[name]) for name in dict.fromkeys(names)]


def _as_tool(function: Function) -> Tool:
    schema = {"type": "object"} | function.parameters
    if schema["type"] != "object":
        raise ApiError(400, f"the parameters of tool {function.name!r} need to be of type object", "tools")
    if "properties" in schema and schema.keys() <= _PLAIN_KEYWORDS:
        schema["additionalProperties"] = False  # a function takes no arguments but those that it lists
    return Tool(function.name, schema, function.strict)


def _effort(request: ChatRequest, template: str, format: ReplyFormat) -> dict[str, Any]:
    """Gives the template's variables for `reasoning_effort`."""
    effort = request.reasoning_effort
    if effort is None or (effort == "none" and not format.thinking):
        return {}
    if effort == "none" and "enable_thinking" in template:
        return {"enable_thinking": False}
    if effort != "none" and "reasoning_effort" in template:
        return {"reasoning_effort": effort}
    message = f"this model's chat template has no reasoning_effort of {effort!r}"
    raise ApiError(400, message, "reasoning_effort", "unsupported_value")


def _logprobs(request: ChatRequest) -> int | None:
    if request.top_logprobs and not request.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    return request.top_logprobs if request.logprobs else None


def _grammar(model: Model, request: ChatRequest, format: ReplyFormat, tools: list[Tool]) -> str | None:
    """Gives none where the model is free to write what it will."""
    wanted, must_call = request.response_format.wanted(), request.tool_choice.mode == "required"
    limits_calls = len(tools) < len(request.tools) or not request.parallel_tool_calls
    if not (wanted or must_call or any(tool.is_strict or limits_calls for tool in tools)):
        return None
    names_one = must_call and request.tool_choice.tools is not None and len(tools) == 1
    with blaming_the_request("tools" if tools else "response_format"):
        return reply_grammar(
            format,
            model._tokenizer.marks,
            schema=wanted.body if wanted else None,
            is_strict=wanted is None or wanted.strict,
            tools=tools,
            must_call=must_call,
            is_parallel=request.parallel_tool_calls and not names_one,
        )


class _Choice:
    def __init__(self, model: Model, request: ChatRequest, reader: ReplyReader) -> None:
        self._model, self._request, self._reader = model, request, reader
        self._texts: dict[str, list[str]] = {field: [] for field in _FIELDS.values()}
        self._calls: list[JsonObject] = []
        self._logprobs: list[JsonObject] = []  # a stream's, until it has told of them
        self._has_begun = False

    def add(self, tokens: list[Token], generation: Generation) -> list[JsonObject]:
        deltas: list[JsonObject] = [] if self._has_begun else [{"role": "assistant", "content": ""}]
        self._has_begun, has_ended = True, generation.finish_reason is not None
        for part in self._reader.add("".join(token.text for token in tokens), is_last=has_ended):
            if isinstance(part, Call):
                self._calls.append({"id": _call_id(), "type": "function", "function": part._asdict()})
                deltas.append({"tool_calls": [{"index": len(self._calls) - 1, **self._calls[-1]}]})
            else:
                self._texts[_FIELDS[part.kind]].append(part.text)
                deltas.append({_FIELDS[part.kind]: part.text})
        self._logprobs += [
            self._scored(token) for token in tokens if token.score and token.id not in self._model.eos_ids
        ]
        entries: list[JsonObject] = [{"delta": delta, "logprobs": None, "finish_reason": None} for delta in deltas]
        if has_ended:
            entries.append({"delta": {}, "logprobs": None, "finish_reason": self._finish_reason(generation)})
        told = [entry for entry in entries if "role" not in entry["delta"]]
        if self._request.stream and self._logprobs and told:
            told[0]["logprobs"], self._logprobs = {"content": self._logprobs, "refusal": None}, []
        return entries

    def whole(self, generation: Generation) -> JsonObject:
        content, reasoning = ("".join(texts) for texts in self._texts.values())
        message: JsonObject = {"role": "assistant", "content": content, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if self._calls:
            message |= {"content": content or None, "tool_calls": self._calls}
        logprobs = {"content": self._logprobs, "refusal": None} if self._request.logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish_reason(generation)}

    def _finish_reason(self, generation: Generation) -> str | None:
        return "tool_calls" if self._calls and generation.finish_reason == "stop" else generation.finish_reason

    def _scored(self, token: Token) -> JsonObject:
        def entry(id: int, logprob: float) -> JsonObject:
            spelling = self._model._tokenizer.token_bytes(id)
            return {"token": token_name(spelling), "logprob": finite(logprob), "bytes": list(spelling)}

        assert token.score
        return entry(token.id, token.score.logprob) | {"top_logprobs": [entry(*top) for top in token.score.top.items()]}


def _call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
