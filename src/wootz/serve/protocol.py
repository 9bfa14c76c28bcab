"""The two requests of OpenAI's API: their fields, their ranges, and the options that we refuse."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from wootz.serve import limits
from wootz.serve.errors import ApiError

# Options of OpenAI and of other servers that would change the result, each with the values at which it does not.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["audio", "moderation", "web_search_options", "prompt_embeds", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"], ()),
    **dict.fromkeys(["json_schema", "regex", "ebnf", "prompt_logprobs"], ()),
    **dict.fromkeys(["chat_template", "grammar", "suffix"], ("",)),
    **dict.fromkeys(["functions", "documents", "lora", "bad_words", "allowed_token_ids", "stop_token_ids"], ([],)),
    **dict.fromkeys(
        ["ignore_eos", "use_beam_search", "continue_final_message", "include_stop_str_in_output"], (False,)
    ),
    **dict.fromkeys(["min_tokens", "mirostat", "mirostat_mode", "top_a", "dry_multiplier", "xtc_probability"], (0,)),
    **dict.fromkeys(["typical_p", "tfs_z", "length_penalty"], (1,)),
    "add_generation_prompt": (True,),
    "function_call": ("none",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
JsonObject = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="ignore")
    lacking: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        """A null stands for the default."""
        if not isinstance(fields, dict):
            raise ValueError("needs to be an object")
        given = {name: value for name, value in fields.items() if value is not None}
        for name, neutral in cls.lacking.items():
            if name in given and given[name] not in neutral:
                raise ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
        return given


class StreamOptions(_Object):
    include_usage: bool = False


class JsonSchema(_Object):
    body: JsonObject = Field({}, alias="schema")
    strict: bool = True  # only an outright false lets us pass over a keyword that we cannot enforce


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def wanted(self) -> JsonSchema | None:
        if self.type == "json_schema" and self.json_schema is None:
            raise ApiError(400, "response_format of type json_schema needs a json_schema", "response_format")
        plain = JsonSchema(schema={"type": "object"}) if self.type == "json_object" else None
        return self.json_schema if self.type == "json_schema" else plain


def _as_stops(stop: Any) -> Any:
    return [each for each in (stop if isinstance(stop, list) else [stop]) if each != ""]


def _as_biases(biases: JsonObject) -> dict[int, float]:
    for key, bias in biases.items():
        if not (key.isdecimal() and len(key) < 10 and type(bias) in (int, float) and abs(bias) <= 100):
            raise ValueError(f"needs token ids as keys and values from -100 to 100, got {key!r:.20}: {bias!r:.20}")
    return {int(key): bias for key, bias in biases.items()}


class Request(_Object):
    """What both requests have. `model` is not read, as the server has only one."""

    lacking = _LACKING

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    min_p: Probability = 0.0
    repetition_penalty: float = Field(1.0, gt=0, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty"))
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[Any, Any], AfterValidator(_as_biases)] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]],
        Field(max_length=limits.MAX_STOPS, fail_fast=True),
        BeforeValidator(_as_stops),
    ] = []
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES)] = 1
    best_of: int | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate(parse_json(body))
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])[1:]
            message = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {message}", param or None) from None
        except ValueError as error:
            raise ApiError(400, f"the body {error}") from None
        if request.best_of not in (None, request.n):
            raise ApiError(400, "best_of is supported only where it equals n", "best_of", "unsupported_parameter")
        return request

    def options(self, number: int) -> dict[str, Any]:
        """Gives the engine's options for a prompt's choice of this number."""
        names = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "stop")
        return {name: getattr(self, name) for name in names} | {
            "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
            "top_k": self.top_k if self.top_k > 0 else None,
            "logit_bias": self.logit_bias or None,
            "seed": None if self.seed is None else (self.seed + number + 2**63) % 2**64 - 2**63,
        }


def _as_prompts(prompt: Any) -> list[Any]:
    def is_ids(value: Any) -> bool:
        return isinstance(value, list) and all(type(token) is int and 0 <= token < 2**31 for token in value)

    prompts = [prompt] if not isinstance(prompt, list) or is_ids(prompt) else prompt
    if not all(isinstance(each, str) or (each and is_ids(each)) for each in prompts):
        raise ValueError("needs to be a string, a list of token ids, or a list of either")
    return prompts


class CompletionRequest(Request):
    lacking = _LACKING | {"tools": ([],), "chat_template_kwargs": ({},), "top_logprobs": (0,)}

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: Annotated[TopLogprobs | None, BeforeValidator(lambda value: None if value is False else value)] = None


def _as_arguments(arguments: Any) -> Any:
    """They come as a string of JSON, but chat templates expect the object."""
    return parse_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


class CalledFunction(_Object):
    name: str
    arguments: Annotated[JsonObject, BeforeValidator(_as_arguments)] = {}


class ToolCall(_Object):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(_Object):
    lacking: ClassVar = {"audio": (), "function_call": (), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None  # the model runner checks that it is text
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    def for_template(self) -> JsonObject:
        message = {name: value for name, value in self.model_dump().items() if value is not None}
        if self.role == "developer":  # OpenAI's newer name
            message["role"] = "system"
        if not self.tool_calls:  # some templates only ask whether the key is there
            del message["tool_calls"]
        if self.role == "assistant" and not self.tool_calls:
            message.setdefault("content", "")
        return message


class Function(_Object):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(_Object):
    """Each form of `tool_choice` comes down to this one."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None


def _as_allowed_tools(choice: Any) -> Any:
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return choice.get("allowed_tools")
    return {"mode": "required", "tools": [choice]} if isinstance(choice, dict) else {"mode": choice}


class ChatRequest(Request):
    lacking = _LACKING | {"echo": (False,)}

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Tool], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[AllowedTools, BeforeValidator(_as_allowed_tools)] = AllowedTools()
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: JsonObject = {}


def parse_json(text: str | bytes) -> Any:
    try:
        value = pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"is not valid JSON, nested at most {limits.MAX_NESTING} deep: {error}") from None
    level, count = [value], 0
    for _ in range(limits.MAX_NESTING + 1):
        if any(type(each) is float and math.isinf(each) for each in level):
            raise ValueError("has a number that is too large")
        containers = [each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list)]
        if not containers:
            return value
        if (count := count + len(containers)) > limits.MAX_CONTAINERS:
            raise ValueError(f"has more than {limits.MAX_CONTAINERS} arrays and objects")
        level = [item for container in containers for item in container]
    raise ValueError(f"is nested more than {limits.MAX_NESTING} deep")
