"""Models by hub name, from a hub of the test's own on the loopback address."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from llm.samples import edit_json, letters, reciting_llama, save, split_gguf

from wootz.bench import gguf_files
from wootz.llm.loading.checkpoint import open_checkpoint

_ERRORS = {"gated": (403, "GatedRepo"), "broken": (400, ""), "nothing": (404, "RepoNotFound")}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.is_down:
            return b""  # closes the connection without an answer
        repository, action, name = re.search(r"/owner/(\w+)/(\w+)/\w+/?([^?]*)|$", self.path).groups("")
        file, is_listing = self.server.folder / name, action == "tree"
        status, error = _ERRORS.get(repository, (200, "") if file.is_file() or is_listing else self.server.not_found)
        data = b"" if status != 200 else self.listing() if is_listing else file.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return data

    def listing(self):
        names = [path.relative_to(self.server.folder) for path in self.server.folder.rglob("*.*")]
        return json.dumps([{"type": "file", "path": str(name), "size": 1, "oid": "0"} for name in names]).encode()

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.is_down, server.not_found = [], False, (404, "EntryNotFound")
        server.folder = save(reciting_llama([*letters("Abcd"), 2]), tmp_path / "hub", max_shard_size="200KB")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def generate(hub, model, is_raw=True):
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    settings |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(hub.folder.with_name("cache")),
        "no_proxy": "127.0.0.1",
        "TQDM_POSITION": "-1",  # shows progress bars as on a terminal
    }
    command = [sys.executable, "-m", "wootz", "generate", "A", "--model", model, *(["--raw"] if is_raw else [])]
    return subprocess.run(command, env=settings, capture_output=True, text=True)


@pytest.mark.parametrize("model", ["owner/llama", "owner/llama/files/llama.gguf"])
def test_a_model_downloads_with_progress_and_then_needs_no_network(model, hub):
    (hub.folder / "generation_config.json").unlink()
    (hub.folder / "files").mkdir()
    gguf_files.write(open_checkpoint(hub.folder), hub.folder / "files/llama.gguf", "F32")
    first = generate(hub, model)
    assert (first.stdout, first.returncode) == ("bcd\n", 0)
    assert "100%" in first.stderr
    hub.requests.clear()
    assert generate(hub, model).stdout == "bcd\n"
    assert hub.requests == []


@pytest.fixture
def parts(hub):
    """Fills the hub as a publisher of GGUF files does. Only the F16 parts are a model."""
    gguf_files.write(open_checkpoint(hub.folder), whole := hub.folder.with_name("whole.gguf"), "F32")
    (hub.folder / "F16").mkdir()
    for name in ("A-mmproj-F16.gguf", "A-BF16.gguf", "A-UD-Q4_K_XL.gguf"):
        (hub.folder / name).write_text("no model")
    return split_gguf(whole, hub.folder / "F16/llama-F16.gguf", split_max_tensors=8)


def downloads(hub):
    return {path.rpartition("/")[2] for path in hub.requests if "/resolve/" in path}


@pytest.mark.parametrize("model", ["owner/llama:f16", "owner/llama/F16/llama-F16-00002-of-00003.gguf"])
def test_all_parts_download_and_their_type_then_needs_no_network(model, hub, parts):
    assert generate(hub, model).stdout == "bcd\n"
    assert downloads(hub) == {part.name for part in parts}
    hub.requests.clear()
    assert generate(hub, "owner/llama:F16").stdout == "bcd\n"
    assert hub.requests == []


def test_a_missing_part_or_type_is_named(hub, parts):
    parts[2].unlink()
    assert f"owner/llama: has no file F16/{parts[2].name}, which is part 3" in generate(hub, "owner/llama:F16").stderr
    cause = "owner/llama: has no GGUF file of type Q4_K (only BF16, F16, Q4_K_XL)"
    assert generate(hub, "owner/llama:Q4_K").stderr == f"wootz: {cause}\n"


def test_an_unsupported_model_is_refused_before_its_other_parts_download(hub, parts):
    parts[0].write_bytes(parts[0].read_bytes().replace(b"llama", b"alpac", 1))
    assert "general.architecture = 'alpac' is not supported" in generate(hub, "owner/llama:F16").stderr
    assert downloads(hub) == {parts[0].name}


def test_a_model_that_another_program_cached_needs_no_network(hub):
    (hub.folder / "generation_config.json").unlink()
    repository = hub.folder.with_name("cache") / "hub/models--owner--llama"
    snapshot = shutil.copytree(hub.folder, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    hub.is_down = True
    assert generate(hub, "owner/llama").stdout == "bcd\n"
    assert sum("/resolve/" in path for path in hub.requests) == 1
    # With the network back, it gets what that program did not need.
    hub.is_down = False
    (snapshot / "tokenizer.json").unlink()
    assert generate(hub, "owner/llama").stdout == "bcd\n"


def test_a_mirror_may_not_say_why_a_file_is_not_found(hub):
    hub.not_found = (404, "")
    assert generate(hub, "owner/llama").stdout == "bcd\n"


def test_an_unsupported_model_is_refused_before_its_weights_download(hub):
    edit_json(hub.folder / "config.json", model_type="gpt2")
    assert "model_type = 'gpt2' is not supported" in generate(hub, "owner/llama").stderr
    assert downloads(hub) == {"config.json"}


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("owner/nothing", "owner/nothing: no such folder, and no such model on the hub"),
        ("owner/llama/other.gguf", "owner/llama: has no file other.gguf"),
        ("owner/gated", "owner/gated: is a gated model"),
        ("owner/nothing:Q4_0", "owner/nothing: no such folder, and no such model on the hub"),
        ("owner/broken", "owner/broken: cannot download config.json from the hub"),
    ],
)
def test_what_the_hub_refuses_gets_one_line(model, cause, hub):
    run = generate(hub, model)
    [line] = run.stderr.splitlines()
    assert (run.stdout, run.returncode) == ("", 1)
    assert line.startswith(f"wootz: {cause}")


@pytest.mark.parametrize(
    ("model", "file", "cause"),
    [
        ("owner/llama", "config.json", "wootz: owner/llama/config.json: is not valid JSON"),
        ("owner/llama/llama.gguf", "llama.gguf", "wootz: owner/llama/llama.gguf: is not a GGUF file"),
    ],
)
def test_an_error_names_the_model_as_it_was_given(model, file, cause, hub):
    (hub.folder / file).write_text("damaged" * 9)
    assert generate(hub, model).stderr.splitlines()[-1].startswith(cause)


def test_an_error_after_loading_names_the_model_as_it_was_given(hub):
    edit_json(hub.folder / "tokenizer_config.json", chat_template="{% if %}")
    gguf_files.write(open_checkpoint(hub.folder), hub.folder / "llama.gguf", "F32")
    for model, file in [("owner/llama", "/tokenizer_config.json"), ("owner/llama/llama.gguf", "")]:
        assert f" {model}{file}: the model's chat template failed" in generate(hub, model, is_raw=False).stderr
