"""Tokens per second through HTTP: one stream beside `model.stream`, and many clients beside llama-cpp-python's server.

Each server is a process of its own on the loopback address. The times include the prompts, which are short.
"""

import contextlib
import http.client
import importlib.util
import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import wootz as wz
from wootz.bench import peers
from wootz.bench.models.subject import Subject, label
from wootz.bench.results import ABSENT, OURS, Measurement
from wootz.bench.timing import Contender, Timer

GROUP, DIRECT = "serving", "model.stream"
CLIENTS, STREAM_TOKENS, CLIENT_TOKENS = 16, 32, 16
ONE, MANY = "one stream through HTTP", f"{CLIENTS} clients at once"
_HOST, _START_SECONDS = "127.0.0.1", 600
_TOPICS = ("steel", "rivers", "chess", "bread", "comets", "violins", "bees")


def measure(subject: Subject, chosen: Collection[str], timer: Timer) -> list[Measurement]:
    one = Measurement(GROUP, ONE, label(subject.source), 0, subject.type, STREAM_TOKENS, "tokens")
    many = replace(one, name=MANY, work=CLIENTS * CLIENT_TOKENS, missing={})
    if not importlib.util.find_spec("uvicorn"):
        return [replace(each, missing={OURS: "needs the extra serve"}) for each in (one, many)]
    timer, model = replace(timer, turn_seconds=0), subject.model
    biases = dict.fromkeys(model.eos_ids, -100.0)  # so that every answer has its full length

    def direct(prompt: str) -> str:
        return "".join(model.stream(prompt, max_tokens=STREAM_TOKENS, temperature=0, logit_bias=biases))

    with contextlib.ExitStack() as servers:
        ours = servers.enter_context(_server(biases, "wootz", "serve", "--model", str(subject.path)))
        if ours.stream("Once") != direct("Once"):
            return [replace(each, fault=f"the text differs from that of {DIRECT}") for each in (one, many)]
        first, second = _prompts(), _prompts()
        pair = {OURS: Contender(lambda: ours.stream(next(first))), DIRECT: Contender(lambda: direct(next(second)))}
        one.times = replace(timer, patience=10 * timer.patience).race(pair)
        ours.crowd(2)  # for the kernels of a batch
        crowds = {OURS: Contender(ours.crowd)}
        if peers.LLAMA in chosen and subject.peer == peers.LLAMA:
            if peers.is_installed(peers.LLAMA) and importlib.util.find_spec("sse_starlette"):
                theirs = servers.enter_context(_server(biases, "llama_cpp.server", *_llama_options(subject)))
                theirs.complete("Once", 2)
                crowds[peers.LLAMA] = Contender(theirs.crowd)
            else:
                many.missing[peers.LLAMA] = ABSENT
        many.times = replace(timer, rounds=1).race(crowds)  # the peer's turn takes 20 seconds
    return [one, many]


def _llama_options(subject: Subject) -> list[str]:
    """Its defaults would use half the cores, keep all logits, and cut one client's answer off for the next."""
    threads = wz.get_num_threads()
    options = {"model": subject.path, "n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    options |= dict.fromkeys(("logits_all", "interrupt_requests", "verbose", "use_mlock"), False)
    return [f"--{name}={value}" for name, value in options.items()]


def _prompts(first: int = 0) -> Iterator[str]:
    return (f"{number}. A short history of {topic}:" for number, topic in enumerate(itertools.cycle(_TOPICS), first))


class _Client:
    def __init__(self, port: int, biases: dict[int, float]) -> None:
        self._port, self._biases, self._prompts = port, biases, _prompts(first=100)

    def stream(self, prompt: str) -> str:
        with self._post(prompt, STREAM_TOKENS, stream=True) as response:
            events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        return "".join(event["choices"][0]["text"] for event in events)

    def complete(self, prompt: str, tokens: int) -> None:
        with self._post(prompt, tokens) as response:
            if (count := json.load(response)["usage"]["completion_tokens"]) < tokens:
                raise ValueError(f"a server gave {count} tokens, not {tokens}")

    def crowd(self, tokens: int = CLIENT_TOKENS) -> None:
        prompts = list(itertools.islice(self._prompts, CLIENTS))
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(self.complete, prompts, [tokens] * CLIENTS))

    @contextlib.contextmanager
    def _post(self, prompt: str, tokens: int, **fields: Any) -> Iterator[http.client.HTTPResponse]:
        fields |= {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logit_bias": self._biases}
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port, timeout=_START_SECONDS)) as connection:
            connection.request("POST", "/v1/completions", json.dumps(fields), {"Content-Type": "application/json"})
            if (response := connection.getresponse()).status != 200:
                raise ValueError(f"a server answered {response.status}: {response.read(200)!r}")
            yield response


@contextlib.contextmanager
def _server(biases: dict[int, float], module: str, *arguments: str) -> Iterator[_Client]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", module, *arguments, f"--host={_HOST}", f"--port={port}"]
    # llama-cpp-python lets HOST and PORT override its flags.
    variables = {"WOOTZ_NUM_THREADS": str(wz.get_num_threads()), "WOOTZ_API_KEY": "", "HOST": _HOST, "PORT": str(port)}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | variables) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise ValueError(f"{module} did not start: {log.read().strip().rpartition(chr(10))[2]}")
                time.sleep(0.1)
            yield _Client(port, biases)
        finally:
            process.kill()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
