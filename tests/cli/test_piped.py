"""What `wootz generate` makes of its stdin."""

import io
import os
import pty
import sys
import threading
from importlib import import_module

import pytest
from llm.samples import random_llama, save

import wootz as wz
from wootz.cli import main, piped


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save(random_llama(), tmp_path_factory.mktemp("llama")))


@pytest.fixture
def run(folder, monkeypatch, capsys):
    """Gives the exit status, the message that the model got, and the lines on stderr that wootz signed."""
    messages, stream = [None], wz.llm.Model.stream

    def recorded(model, prompt, **options):
        messages.append(prompt[-1]["content"])
        return stream(model, prompt, **options)

    def run(stdin, *arguments):
        monkeypatch.setattr(sys, "stdin", stdin)
        status = main(["generate", "-m", folder, "--max-tokens", "1", *arguments])
        lines = capsys.readouterr().err.splitlines()
        return status, messages[-1], [line for line in lines if line.startswith("wootz:") and "cut off" not in line]

    monkeypatch.setattr(wz.llm.Model, "stream", recorded)
    for name in ("PATIENCE", "PATIENCE_WITHOUT_PROMPT"):
        monkeypatch.setattr(import_module("wootz.cli.generate"), name, 0.01)
    return run


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "wb") as writer:
        yield reader, writer


def write(writer, data):
    with writer:
        writer.write(data)


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        ("Café\n{{ 1 }}\n".encode(), ["Summarize"], "Summarize\n\nCafé\n{{ 1 }}"),
        ("Café\r\nnotes\r\n".encode("utf-8-sig"), [], "Café\nnotes"),
        (b"", ["Summarize"], "Summarize"),
        (b"", [""], ""),
        (b"notes", ["Summarize", "--no-stdin"], "Summarize"),
    ],
)
def test_piped_text_is_part_of_the_prompt(data, arguments, message, pipe, run):
    write(pipe[1], data)
    assert run(pipe[0], *arguments) == (0, message, [])


def test_a_stdin_that_nobody_writes_to_is_given_up(pipe, run):
    status, message, [notice, error] = run(pipe[0])
    assert (status, message, "as an argument or on stdin" in error) == (2, None, True)
    assert run(pipe[0], "Summarize") == (0, "Summarize", [notice])
    assert notice.startswith("wootz: nothing came on stdin in 0.01 seconds: --stdin waits for it")


def test_a_slow_writer_is_waited_for_on_request(pipe, run):
    threading.Timer(0.3, write, [pipe[1], b"notes"]).start()
    assert run(pipe[0], "Summarize", "--stdin") == (0, "Summarize\n\nnotes", [])


def test_a_terminal_a_closed_stdin_and_that_of_nohup_give_nothing(run):
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb"), open(terminal) as typed, open(os.open(os.devnull, os.O_WRONLY)) as nohup:
        for stdin in (typed, None, nohup):
            assert run(stdin, "Summarize") == (0, "Summarize", [])


def test_a_file_that_a_shell_loop_is_reading_is_left_to_it(tmp_path, run):
    (path := tmp_path / "prompts").write_text("one\ntwo\n")
    with path.open() as prompts:
        assert run(prompts, "Summarize") == (0, "Summarize\n\none\ntwo", [])
        prompts.seek(4)
        assert (run(prompts, "one"), prompts.tell()) == ((0, "one", []), 4)
        assert run(prompts, "one", "--stdin") == (0, "one\n\ntwo", [])
        prompts.seek(4)
        assert run(prompts) == (0, "two", [])


def test_a_string_may_stand_in_for_stdin(run):
    assert run(io.StringIO("notes\n")) == (0, "notes", [])


def test_what_is_not_text_or_has_no_end_is_refused(pipe, run, monkeypatch):
    write(pipe[1], "Café.".encode("latin-1"))
    assert run(pipe[0]) == (1, None, ["wootz: stdin: is not valid UTF-8: invalid continuation byte at byte 3"])
    monkeypatch.setattr(piped, "MAX_BYTES", 2**20)
    with open("/dev/zero") as endless:
        assert run(endless) == (1, None, ["wootz: stdin: needs to hold at most 1 MiB, got more"])
