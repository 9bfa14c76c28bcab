"""A server on a free port of the loopback address, in a thread or as the command, and the ways to talk to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import openai
from prometheus_client.parser import text_string_to_metric_families

from wootz.serve import create_app, listen

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"logit_bias": {2: -100}}  # bans the tiny model's end of text
SECONDS = 300  # only against a hang


class Server:
    def __init__(self, port, api_key=None):
        self.port, self._authorization = port, {"Authorization": f"Bearer {api_key}"} if api_key else {}
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.url = f"http://127.0.0.1:{port}/v1"
        self.client = openai.OpenAI(base_url=self.url, api_key=api_key or "none", max_retries=0, http_client=direct)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt="Once", **fields):
        return self.client.completions.create(model="any", prompt=prompt, **fields)

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=SECONDS))

    def send(self, path, body=None, headers=None):
        """Gives the status and the body of the answer to a request that no client library has checked."""
        with self.connect() as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, data, self._authorization | (headers or {}))
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, **labels):
        samples = [
            each for family in text_string_to_metric_families(self.send("/metrics")[1]) for each in family.samples
        ]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def wait_until_idle(self):
        names = ("wootz_queue", "wootz_running", "wootz_waiting", "wootz_pages_used")
        wait_for(lambda: not any(map(self.metric, names)))


def wait_for(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, name="tiny", **options):
    server = listen.server(create_app(model, name, **options))
    with listen.Address.of("127.0.0.1", 0).listen() as listener:
        port, thread = listener.getsockname()[1], threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield Server(port, options.get("api_key"))
        finally:
            server.should_exit = True
            thread.join(SECONDS)
        assert not thread.is_alive()


@contextlib.contextmanager
def command(*arguments, api_key=None, start=("-m", "wootz")):
    """Gives the process of `wootz serve`, whose further output is on its stdout, and its server."""
    words = [sys.executable, *start, "serve", "--port", "0", *map(str, arguments)]
    environment = os.environ | {"WOOTZ_API_KEY": api_key or ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(words, **pipes, env=environment, preexec_fn=heed_ctrl_c) as run:
        try:
            lines = []
            while not (found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", "".join(lines))):
                lines.append(run.stdout.readline())
                assert lines[-1], lines
            yield run, Server(int(found[1]), api_key)
        finally:
            run.kill()
