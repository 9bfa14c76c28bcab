"""The program that `sandbox` starts: it reads jobs from stdin, and answers each with a line of JSON on stdout.

An empty line says that it has started. A job is two lines of JSON: a function's name and limits, and its arguments.
This file imports nothing of wootz, so that it starts quickly and stays small.
"""

import errno
import functools
import json
import os
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

# These tags of transformers only mark what the assistant wrote.
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")
_OWN_TEXT = 2**20  # characters, beyond a few copies of the messages and the tools


def render(template: str, variables: dict[str, Any], now: str) -> str:
    text = _compile(template).render(variables, strftime_now=datetime.fromisoformat(now).strftime)
    # The caller has to hold the text, and is under no limit.
    if len(text) > _OWN_TEXT and len(text) > (longest := _OWN_TEXT + 8 * len(repr(variables))):
        raise ValueError(f"it made a text longer than {longest} characters")
    return text


@functools.lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = _to_json  # Jinja's own escapes HTML
    source = _GENERATION.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), template)
    return jinja.from_string(source, globals={"raise_exception": _refuse})


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def try_tokenizer(text: str) -> str:
    import tokenizers

    codec = tokenizers.Tokenizer.from_str(text)
    codec.no_truncation()
    codec.no_padding()
    # Parts that do not fit together panic at their first use. Other errors may be this text's alone.
    with suppress(Exception):
        codec.decode(codec.encode(" A trial, né 1\n").ids, skip_special_tokens=False)
    return ""


def try_grammar(grammar: str) -> str:
    """Compiles it on a smaller stack than its user's thread has."""
    from concurrent.futures import ThreadPoolExecutor

    import llguidance

    threading.stack_size(2**21)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(llguidance.LLMatcher.validate_grammar, grammar).result()
    return ""


_JOBS: dict[str, Callable[..., str]] = {"render": render, "try_tokenizer": try_tokenizer, "try_grammar": try_grammar}


def _answer(job: str, arguments: dict[str, Any], seconds: float, memory: int | None) -> dict[str, str]:
    usual = resource.getrlimit(resource.RLIMIT_AS)
    if memory is not None and sys.platform == "linux":  # other systems do not enforce it
        limit = memory + int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        if usual[0] == resource.RLIM_INFINITY or limit < usual[0]:
            resource.setrlimit(resource.RLIMIT_AS, (limit, usual[1]))
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even within one long call of C
    try:
        return {"text": _JOBS[job](**arguments)}
    except MemoryError:
        os._exit(errno.ENOMEM)
    except BaseException as error:  # a job can fail in any way, and Rust's panics are no Exceptions
        try:
            return {"error": (str(error) or type(error).__name__)[:_OWN_TEXT]}
        except MemoryError:  # the job chooses the error's text too
            os._exit(errno.ENOMEM)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, usual)


def main() -> None:
    # A program inherits which signals are ignored or blocked.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    print(flush=True)
    for head in sys.stdin.buffer:  # it ends when the parent does, in whatever way
        arguments = json.loads(sys.stdin.buffer.readline())
        answer = json.dumps(_answer(arguments=arguments, **json.loads(head)), ensure_ascii=False)
        sys.stdout.buffer.writelines([answer.encode(errors="surrogatepass"), b"\n"])
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
