"""What each family's own chat template writes for a call, the reader reads and the grammar allows."""

import pytest
from serve.families import allows, read
from sharing import converter_source

from wootz.llm.text import chat
from wootz.llm.text.messages import as_messages
from wootz.llm.text.reply_formats import ReplyFormat
from wootz.llm.text.tool import Tool

pytestmark = pytest.mark.slow
# llama.cpp's name for its copy, and the token with which such a model ends a turn of calls.
TEMPLATES = {
    "Qwen-Qwen2.5-7B-Instruct": "<|im_end|>",
    "Qwen-Qwen3-0.6B": "<|im_end|>",
    "Qwen3-Coder": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "<|im_end|>",
    "meta-llama-Llama-3.1-8B-Instruct": "<|eot_id|>",
    "meta-llama-Llama-3.2-3B-Instruct": "<|eot_id|>",
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "Mistral-Small-3.2-24B-Instruct-2506": "</s>",
    "mistralai-Ministral-3-14B-Reasoning-2512": "</s>",
    "ibm-granite-granite-3.3-2B-Instruct": "<|end_of_text|>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "google-gemma-4-31B-it": "<|tool_response>",
    "GLM-4.6": "<|observation|>",
    "GLM-4.7-Flash": "<|observation|>",
    "openai-gpt-oss-120b": "<|call|>",
}
# These write a call in the history otherwise than the model does: with its id, or with the header's parts swapped.
NOT_AS_THE_MODEL = ("mistralai-Mistral-Nemo", "Mistral-Small-3.2", "openai")
ARGUMENTS = {
    "code": 'if a < b:\n    print("é")',
    "count": 3,
    "dry": False,
    "name": "12",
    "rows": [{"k": "v"}, {"k": ""}],
}
TYPES = {"code": "string", "count": "integer", "dry": "boolean", "name": "string"}
ROWS = {"type": "array", "items": {"type": "object", "properties": {"k": {"type": "string"}}}}
SCHEMA = {"type": "object", "properties": {name: {"type": type} for name, type in TYPES.items()} | {"rows": ROWS}}
QUESTION = {"role": "user", "content": "Run it."}


def render(name, *messages):
    template = (converter_source() / "models/templates" / f"{name}.jinja").read_text("utf-8")
    format = ReplyFormat.of(template)
    tools = [{"type": "function", "function": {"name": "run", "description": "", "parameters": SCHEMA}}]
    variables = {"tools": tools, "bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True}
    return format, chat.render(template, format.history(as_messages(messages), template), variables)


def calling(*arguments, **fields):
    calls = [{"id": f"call_{n}", "function": {"name": "run", "arguments": each}} for n, each in enumerate(arguments)]
    return {"role": "assistant", "tool_calls": calls, **fields}


def result(number, text):
    return {"role": "tool", "tool_call_id": f"call_{number}", "content": text}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_call_comes_back_as_it_went_in(name):
    format, prompt = render(name, QUESTION)
    _, whole = render(name, QUESTION, calling(ARGUMENTS, reasoning_content="Hm."), result(0, "done"))
    assert whole.startswith(prompt)
    answer, format = whole.removeprefix(prompt).partition(TEMPLATES[name])[0].rstrip(), format.after(prompt)
    tools = [Tool("run", SCHEMA)]
    assert read(format, answer, tools) == ("Hm." * ("Hm." in whole), "", (("run", ARGUMENTS),))
    assert name.startswith(NOT_AS_THE_MODEL) or allows(format, answer, tools=tools, must_call=True)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_history_of_several_calls_reaches_the_model(name):
    caller = calling({"name": "Ada"}, {"name": "Bob"}, reasoning_content="Hm.", content="Both.")
    _, text = render(name, QUESTION, caller, result(0, "first result"), result(1, "second result"))
    assert text.index("Ada") < text.index("first result") < text.index("second result") > text.index("Bob")
