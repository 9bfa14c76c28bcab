"""Clients that hang up, a full queue, many clients at once, and the command's start and end."""

import collections
import contextlib
import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from llm import samples
from serve.running import CHAT, COMPLETIONS, ENDLESS, HELLO, SECONDS, command, serving, wait_for

from wootz.bench.models.serving import _listens
from wootz.cli import main
from wootz.llm.engine.engine import Engine
from wootz.serve import exchange, limits


@pytest.fixture
def permits(monkeypatch):
    """The engine runs a pass only with one of these, so a test needs no clock."""
    permits, run = threading.Semaphore(0), Engine._run
    monkeypatch.setattr(Engine, "_run", lambda *arguments: (permits.acquire(timeout=SECONDS), run(*arguments)))
    yield permits
    permits.release(10**6)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_stops_its_request_within_a_step(server, permits, stream):
    steps, hang_ups = server.metric("wootz_steps_total"), server.metric("wootz_requests_total", status="499")
    with server.connect() as connection:
        connection.request("POST", CHAT, json.dumps({"messages": HELLO, "n": 2, "stream": stream, **ENDLESS}))
        permits.release(3)
        wait_for(lambda: server.metric("wootz_steps_total") == steps + 3)
        assert server.metric("wootz_pages_used") > 0
    wait_for(lambda: server.metric("wootz_requests_total", status="499") == hang_ups + 1)
    permits.release(10**6)
    server.wait_until_idle()
    assert server.metric("wootz_steps_total") <= steps + 4


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_reads_no_more_does_not_hold_up_the_end(tiny, monkeypatch, capsys, stream):
    monkeypatch.setattr(limits, "PATIENCE", 0.5)
    with contextlib.ExitStack() as outlasting, serving(tiny, "a name that fills the buffers" * 2**19) as server:
        connection = outlasting.enter_context(server.connect())
        connection.request("POST", CHAT, json.dumps({"messages": HELLO, "max_tokens": 1, "stream": stream}))
        assert connection.sock.recv(12) == b"HTTP/1.1 200"
    assert capsys.readouterr().err == ""


def test_a_full_queue_is_a_429_and_a_waiting_stream_is_kept_alive(tiny, request, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE", 0.01)
    with serving(tiny, max_queue=3) as server, server.connect() as connection:
        permits = request.getfixturevalue("permits")  # after the server has warmed up
        connection.request("POST", CHAT, json.dumps({"messages": HELLO, "n": 2, "stream": True, "max_tokens": 2}))
        waiting = connection.getresponse()
        assert waiting.readline().startswith(b":")
        with pytest.raises(openai.RateLimitError) as refusal:
            server.chat(n=2)
        assert refusal.value.response.headers["Retry-After"] == "1"
        with pytest.raises(openai.BadRequestError, match="at most 3"):
            server.chat(n=4)
        permits.release(10**6)
        assert waiting.read().endswith(b"data: [DONE]\n\n")
        server.wait_until_idle()
        assert len(server.chat(n=3, max_tokens=1).choices) == 3


def test_the_command_refuses_an_open_address_before_it_listens(capsys, monkeypatch):
    monkeypatch.delenv("WOOTZ_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listens"))
    for words in (["--host", "0.0.0.0"], ["--host", "::"], ["--api-key", ""], ["--api-key", "k", "--no-api-key"]):
        assert main(["serve", *words]) == 2
        assert "--no-api-key" in capsys.readouterr().err


def test_a_port_in_use_is_told_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model", "no such model", "--port", str(taken.getsockname()[1])]) == 1
    assert "in use" in capsys.readouterr().err


def test_sigterm_lets_a_request_end_and_nothing_is_logged(tiny_folder):
    with command("--model", tiny_folder, "--kv-dtype", "float32", api_key="sesame") as (process, server):
        assert server.send("/v1/models", None, {"Authorization": ""})[0] == 401
        assert [card.id for card in server.client.models.list()] == [tiny_folder.name]
        assert server.send(CHAT, {"messages": "a secret"})[0] == 400
        as_java_does = {"Connection": "Upgrade", "Upgrade": "h2c"}
        assert server.send(CHAT, {"messages": HELLO, "max_tokens": 1}, as_java_does)[0] == 200
        stream = server.complete("a secret", n=4, stream=True, stream_options={"include_usage": True}, **ENDLESS)
        next(stream)
        process.send_signal(signal.SIGTERM)
        usage = list(stream)[-1].usage
        assert usage.completion_tokens == 4 * (samples.TINY["max_position_embeddings"] - usage.prompt_tokens)
        assert (process.wait(SECONDS), process.stdout.read()) == (0, "")


def test_a_second_ctrl_c_ends_the_running_requests_too(tiny_folder):
    with command("--model", tiny_folder, "--kv-dtype", "float32") as (process, server), server.connect() as connection:
        connection.request("POST", CHAT, "{", {"Content-Length": "2"})
        wait_for(lambda: server.metric("wootz_queue"))
        process.send_signal(signal.SIGINT)
        wait_for(lambda: not _listens(server.port))
        assert process.poll() is None
        process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            connection.getresponse()
        assert (process.wait(SECONDS), process.stdout.read()) == (130, "")


def _visit(server, number):
    """Makes one request. A tenth hang up, and a tenth are malformed."""
    draw = random.Random(number)
    fields = {
        "max_tokens": draw.randint(1, 8),
        "seed": number,
        "stream": draw.random() < 0.5,
        "n": draw.choice([1, 1, 2]),
    }
    path, prompt = draw.choice(
        [(CHAT, {"messages": HELLO}), (COMPLETIONS, {"prompt": samples.random_ids(draw.randint(1, 150), number % 50)})]
    )
    body = json.dumps(fields | prompt)
    if number % 10 == 0:
        broken = [body[:-9], body.replace('"seed": ', '"seed": -1e9'), body.replace(": ", ': "', 1), "[" * 999]
        return "malformed", server.send(path, draw.choice(broken))[0]
    if number % 10 == 1:
        body = json.dumps(fields | prompt | ENDLESS | {"max_tokens": None})
        with server.connect() as connection:
            is_cut = draw.random() < 0.2
            connection.request("POST", path, body[:9] if is_cut else body, {"Content-Length": str(len(body))})
            if fields["stream"] and not is_cut:
                connection.getresponse().readline()
        return "hung up", None
    status, text = server.send(path, body)
    assert text.endswith("data: [DONE]\n\n") if fields["stream"] else json.loads(text)["choices"], text
    return "whole", status


# Each new shape of a batch adds plans of calls. With a smaller store of them, it is full early in the test.
WITH_512_PLANS = """
import runpy, wootz.dispatch.calls
wootz.dispatch.calls._MAX_PLANS = 512
runpy.run_module("wootz", run_name="__main__")
"""


@pytest.mark.slow
def test_6000_requests_from_64_clients_leave_nothing_behind(tiny_folder):
    outcomes, megabytes = collections.Counter(), []
    options = "--model", tiny_folder, "--kv-dtype", "float32", "--cache-tokens", 4096
    with command(*options, start=("-c", WITH_512_PLANS)) as (process, server), ThreadPoolExecutor(64) as pool:
        for first in range(0, 6000, 500):
            outcomes.update(pool.map(_visit, [server] * 500, range(first, first + 500)))
            server.wait_until_idle()
            megabytes.append(server.metric("process_resident_memory_bytes") / 2**20)
            assert 0 < server.metric("wootz_plans") <= 512
        print(f"After each 500 requests: {[round(size, 1) for size in megabytes]} MiB")
        assert outcomes == {("whole", 200): 4800, ("malformed", 400): 600, ("hung up", None): 600}
        assert server.metric("wootz_requests_total", status="500") == 0
        assert server.metric("wootz_pages_free") + server.metric("wootz_pages_cached") == 4096 // 64
        # A leak shows in every round. A new peak of clients or of the batch takes a few MiB, but only now and then.
        assert np.median(np.diff(megabytes[4:])) < 1
        process.terminate()
        assert (process.wait(SECONDS), process.stdout.read()) == (0, "")
