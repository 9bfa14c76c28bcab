"""The process that runs chat templates, under threads, forks, interrupts and its parent's end."""

import datetime
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from interrupts import fork_at_each_line, interrupt_each_line

import wootz as wz
from wootz.llm.formats.files import Folder
from wootz.llm.text import chat, from_folder, sandbox


def echo(text):
    return chat.render("{{ messages[0].content }}", [{"role": "user", "content": text}], {})


def kept_process():
    assert echo("kept") == "kept"
    return sandbox._sandbox._process


def test_threads_share_one_process():
    process, texts = kept_process(), [f"{number}\r\n\u2028é🚀" * 3000 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(echo, texts)) == texts
    with pytest.raises(ValueError, match="failed: no"):
        chat.render("{{ raise_exception('no') }}", [], {})
    assert kept_process() is process


def test_a_message_may_carry_any_object():
    extras = {"day": datetime.date(2001, 2, 3), "more": types.MappingProxyType({"n": (1, 2)})}
    template = "{{ messages[0].day }} {{ messages[0].more.n[1] }} {{ strftime_now('%Y') | int > 2000 }}"
    assert chat.render(template, [{"role": "user", "content": "", **extras}], {}) == "2001-02-03 2 True"


def test_a_template_reads_a_records_attributes():
    call = types.SimpleNamespace(function=types.SimpleNamespace(name="add", arguments={"a": 1}))
    template = "{% for c in messages[0].tool_calls %}{{ c.function.name }}{{ c.function.arguments.a }}{% endfor %}"
    assert chat.render(template, [{"role": "assistant", "content": "", "tool_calls": [call]}], {}) == "add1"


def test_the_programs_own_modules_hide_none_that_the_process_needs(tmp_path, monkeypatch):
    for name in ("resource", "datetime"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(3)")
    monkeypatch.syspath_prepend(tmp_path)
    sandbox._sandbox.stop()
    assert kept_process()


def test_an_error_whose_text_is_too_large_is_the_templates_fault():
    with pytest.raises(ValueError, match="needed more than 64 MiB"):
        chat.render("{{ raise_exception(['x' * 1000000] * 1000) }}", [], {})


def test_a_process_that_was_killed_is_replaced():
    (process := kept_process()).kill()
    process.wait()
    assert kept_process() is not process


@pytest.mark.parametrize(
    ("name", "mode", "is_frozen", "cause"),
    [
        ("python", 0o755, False, "ended with status 3"),
        ("python", 0o644, False, "Permission denied"),
        ("server", 0o755, False, "is not Python"),
        ("python-tutor", 0o755, True, "is not Python"),
    ],
)
def test_a_program_that_cannot_start_python_gets_a_warning(name, mode, is_frozen, cause, folder, monkeypatch):
    (program := folder / name).write_text("#!/bin/sh\nexit 3")
    program.chmod(mode)
    sandbox._sandbox.stop()
    monkeypatch.setattr(sys, "executable", str(program))
    monkeypatch.setattr(sys, "frozen", is_frozen, raising=False)
    (path := folder / "tokenizer.json").write_bytes(path.read_bytes() + b"\t")  # one that the cache does not know
    model = wz.llm.load(folder)
    assert model.decode(model.encode("Hello")) == "Hello"
    with pytest.warns(RuntimeWarning, match=f"without limits.*{cause}"):
        assert echo("Hello") == "Hello"
    with pytest.warns(RuntimeWarning), pytest.raises(ValueError, match=r"template failed: .*unsafe"):
        chat.render("{{ messages.append(1) }}", [], {})
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        chat.render("{{ raise_exception('it ran') }}", [], {})


def test_a_tokenizer_is_tried_once(llama_folder, tmp_path, monkeypatch):
    jobs, run = [], sandbox.run
    monkeypatch.setenv("WOOTZ_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sandbox, "run", lambda job, *others, **limits: jobs.append(job) or run(job, *others, **limits))
    for _ in range(2):
        from_folder.read(Folder(llama_folder), 400)
    assert jobs == ["try_tokenizer"]


def test_an_interrupt_at_any_line_leaves_no_reply_to_the_next_call():
    def from_the_start():
        sandbox._sandbox.stop()
        echo("interrupted")

    for place in interrupt_each_line(from_the_start, within=["llm.text.sandbox"], visits=1):
        with ThreadPoolExecutor(1) as pool:  # which also needs the lock to be free
            assert pool.submit(echo, place).result() == place


def test_ctrl_c_ends_a_running_template(monkeypatch):
    monkeypatch.setattr(chat, "MAX_SECONDS", 600)
    process, handler = kept_process(), signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            chat.render("{{ 9 ** (9 ** 9) }}", [], {})
    finally:
        signal.signal(signal.SIGINT, handler)
    assert process.returncode == -signal.SIGKILL
    assert echo("next") == "next"


def test_a_fork_beside_a_template_leaves_each_side_its_own_process():
    process = kept_process()

    def child():
        assert kept_process().pid != process.pid

    fork_at_each_line(lambda: echo("parent"), child, within=["llm.text.sandbox._Sandbox.exchange"])
    assert kept_process() is process


def test_a_fork_beside_a_load_leaves_a_child_that_can_load(llama_folder):
    stderr = os.fstat(2)

    def child():
        assert os.path.samestat(os.fstat(2), stderr)
        assert wz.llm.load(llama_folder).encode("<s>") == [1]

    wz.llm.load(llama_folder)
    fork_at_each_line(lambda: wz.llm.load(llama_folder), child, within=["llm.text.from_folder", "llm.model.load"])


FORK_IN_AN_IMPORT = """
import os, signal, sys, threading, time
import wootz as wz

importing = threading.Event()

class Slow:
    def find_spec(self, name, *_):
        if name == os.environ["MODULE"] and not importing.is_set():
            importing.set()
            time.sleep(0.3)

sys.meta_path.insert(0, Slow())
threading.Thread(target=lambda: wz.llm.load("owner/llama")).start()
assert importing.wait(60)
if child := os.fork():
    os.waitpid(child, 0)
else:
    signal.alarm(60)
    print(wz.llm.load("owner/llama").vocab_size, flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("module", ["wootz.llm.model", "huggingface_hub.file_download"])
def test_a_fork_beside_the_imports_of_a_first_load(module, llama_folder, tmp_path, run_python):
    repository = tmp_path / "models--owner--llama"
    snapshot = shutil.copytree(llama_folder, repository / "snapshots" / ("c" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    assert run_python(FORK_IN_AN_IMPORT, MODULE=module, HF_HUB_CACHE=tmp_path, HF_HUB_OFFLINE=1) == "400"


UNSHELTERED_IMPORTS = """
import os, sys, threading
import wootz as wz

def note(event, arguments):
    if event == "import" and threading.current_thread() is threading.main_thread():
        print(arguments[0])

sys.addaudithook(note)
wz.llm.load(os.environ["MODEL"]).generate([{"role": "user", "content": "Hello"}], max_tokens=2)
"""


def test_a_first_answer_imports_only_where_a_fork_waits(llama_folder, run_python):
    assert run_python(UNSHELTERED_IMPORTS, MODEL=llama_folder) == ""


ABANDONING = """
import os, signal, sys
from wootz.llm.text import chat, sandbox

signal.signal(signal.SIGPROF, signal.SIG_IGN)
chat.MAX_SECONDS = 0.05
try:
    chat.render("{{ 9 ** (9 ** 9) }}", [], {})
except ValueError as error:
    print(error)
chat.MAX_SECONDS = 5
chat.render("Hello", [], {})
print(sandbox._sandbox._process.pid, flush=True)
if os.fork():
    sys.stdin.readline()
    os.kill(os.getpid(), signal.SIGKILL)
else:
    signal.pause()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_ends_with_its_parent_though_a_fork_lives_on():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ABANDONING], **pipes, text=True, start_new_session=True) as parent:
        try:
            assert "ran for more" in parent.stdout.readline()
            with open(f"/proc/{int(parent.stdout.readline())}/fd/1") as replies:
                print(file=parent.stdin, flush=True)
                assert select.select([replies], [], [], 60)[0]
                assert replies.read() == ""
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
