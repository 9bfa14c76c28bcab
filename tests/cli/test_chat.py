"""`wootz chat`."""

import io
import os
import signal
import subprocess
import sys

import pytest
from llm.samples import random_llama, save

import wootz as wz
from wootz.cli import main
from wootz.llm.conversation import Conversation


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_llama(eos_token_id=None, max_position_embeddings=50_000), tmp_path_factory.mktemp("model"))


def user(text):
    return {"role": "user", "content": text}


def test_an_answer_is_that_of_the_whole_conversation_and_reuses_its_start(folder):
    model = wz.llm.load(folder, kv_dtype="float32")
    conversation, messages, shared = Conversation(model), [], 0
    for text in ("Once upon a time", "And then?", "The end"):
        messages.append(user(text))
        answer = "".join(conversation.answer(messages, 6, temperature=0))
        assert answer == model.generate(messages, max_tokens=6, temperature=0)
        assert conversation.reused >= shared
        shared = len(model.encode(messages)) - 1
        messages.append({"role": "assistant", "content": answer})
    messages = [user("Something else"), *messages[1:-1]]
    assert "".join(conversation.answer(messages, 6, temperature=0)) == model.generate(
        messages, max_tokens=6, temperature=0
    )
    assert 0 < conversation.reused < 8


def test_a_full_context_forgets_the_oldest_turns(folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\n" * 6 + "far too long " * 50 + "\nHello\n"))
    assert (
        main(["chat", "--model", str(folder), "--max-tokens", "3", "--max-context", "80", "--system", "Be brief"]) == 0
    )
    out, err = capsys.readouterr()
    assert out.count("\n") >= 7
    assert "the oldest turns are forgotten" in err
    assert err.count("does not fit the context of 80 tokens") == 1


def answers(folder, monkeypatch, capsys, typed):
    monkeypatch.setattr(sys, "stdin", typed and io.TextIOWrapper(io.BytesIO(typed), "utf-8"))
    assert main(["chat", "--model", str(folder), "--max-tokens", "3"]) == 0
    return capsys.readouterr().out


def test_a_stray_byte_does_not_end_the_conversation(folder, monkeypatch, capsys):
    expected = answers(folder, monkeypatch, capsys, "caf\N{REPLACEMENT CHARACTER}\nHello\n".encode())
    assert answers(folder, monkeypatch, capsys, b"caf\xe9\nHello\n") == expected


def test_a_closed_input_is_an_empty_one(folder, monkeypatch, capsys):
    assert answers(folder, monkeypatch, capsys, None) == ""


def test_ctrl_c_before_the_answer_drops_the_line(folder, monkeypatch, capsys):
    expected, encode = answers(folder, monkeypatch, capsys, b"Hello\n"), wz.llm.Model.encode

    def interrupted(model, messages):
        if messages[-1]["content"] == "Never mind":
            raise KeyboardInterrupt
        return encode(model, messages)

    monkeypatch.setattr(wz.llm.Model, "encode", interrupted)
    assert answers(folder, monkeypatch, capsys, b"Never mind\nHello\n") == expected


def test_ctrl_c_stops_the_answer_and_not_the_program(folder):
    command = [sys.executable, "-m", "wootz", "chat", "--model", folder, "--max-tokens", "40000"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as chat:
        os.write(chat.stdin.fileno(), b"Hello\n")
        assert os.read(chat.stdout.fileno(), 1)
        chat.send_signal(signal.SIGINT)
        # A message too long for the context gets a line of its own, which shows that the program reads on.
        out, err = chat.communicate(b"far too long " * 30_000 + b"\n", timeout=120)
    assert (chat.returncode, b"Traceback" in err, b"does not fit" in err) == (0, False, True)
    assert len(out) < 20_000
