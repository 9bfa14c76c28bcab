"""`wootz chat`."""

import copy
import io
import os
import pty
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from llm.samples import letters, random_llama, reciting_llama, save

import wootz as wz
from wootz.cli import main
from wootz.cli.terminal import printable
from wootz.llm.conversation import Conversation
from wootz.llm.engine.draft import Draft
from wootz.llm.engine.estimates import Costs
from wootz.llm.engine.passes import Runner
from wootz.llm.text.tokenizer import Tokenizer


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
        assert answer == copy.copy(model).generate(messages, max_tokens=6, temperature=0)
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


def test_a_full_context_makes_room_for_several_turns_and_a_long_line_is_encoded_once(folder, monkeypatch, capsys):
    long, encoded, fed = "far too long " * 200, [], []
    encode, feed = Tokenizer.encode, Runner.run
    monkeypatch.setattr(Tokenizer, "encode", lambda *call: encoded.append(call[1]) or encode(*call))
    monkeypatch.setattr(Runner, "run", lambda *call: fed.append(len(call[1][0].ids)) or feed(*call))
    lines = [f"Line {number}" for number in range(50)]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join([*lines[:30], long, *lines[30:]])))
    assert main(["chat", "--model", str(folder), "--max-tokens", "1", "--max-context", "400"]) == 0
    err = capsys.readouterr().err
    # An exchange has about 25 tokens, so half of the room takes seven.
    assert 1 < err.count("forgotten") == sum(count > 60 for count in fed) <= 6
    assert sum(prompt[-1] == user(long) for prompt in encoded) == err.count("does not fit") == 1


def test_the_sampling_flags_reach_each_draw(folder, monkeypatch, capsys):
    model = wz.llm.load(folder)
    options = {"temperature": 3, "top_k": 40, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 4, "seed": 1}
    sequence, ids = model.sequence(), model.encode([user("Hello")])
    for _ in range(12):
        logits = sequence.feed(ids[len(sequence) :])
        ids.append(int(wz.sample(logits, history=np.array(ids), step=len(ids), **options)))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["chat", "-m", str(folder), "--max-tokens", "12", *flags]) == 0
    assert capsys.readouterr().out == printable(model.decode(ids[-12:])) + "\n"


@pytest.mark.parametrize(
    ("flags", "answer", "notices"),
    [
        ([], "bcd", []),
        (["--stop", "x", "--stop", "cd", "--max-tokens", "3"], "b", []),
        (["--max-tokens", "2"], "bc", ["the answer was cut off by --max-tokens 2"]),
    ],
)
def test_where_an_answer_ends(flags, answer, notices, tmp_path, monkeypatch, capsys):
    save(reciting_llama([*letters(":bcd"), 2]), tmp_path)
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    assert main(["chat", "-m", str(tmp_path), *flags]) == 0
    out, err = capsys.readouterr()
    assert (out, re.findall("^wootz: (.*)", err, re.MULTILINE)) == (f"{answer}\n", notices)


@pytest.mark.parametrize("command", ["chat", "generate"])
@pytest.mark.parametrize(("flags", "answer"), [([], "bcd"), (["--no-think"], "d")])
def test_no_think_reaches_the_template(command, flags, answer, tmp_path, monkeypatch, capsys):
    save(reciting_llama([*letters(":bcd"), 2]), tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ 'c' if enable_thinking is false else ':' }}")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
    assert main([command, "-m", str(tmp_path), *flags]) == 0
    assert capsys.readouterr().out == f"{answer}\n"


def test_a_terminal_has_line_editing_and_history(tmp_path):
    def read_to_the_prompt():
        shown = b""
        while not shown.endswith(b"> "):
            shown += os.read(keyboard, 1000)
        return shown

    # The template fails on each line, and so shows it.
    save(random_llama(), tmp_path)
    echo = "{{ raise_exception('[%s]' % messages[-1].content) if messages[-1].content }}"
    (tmp_path / "chat_template.jinja").write_text(echo)
    keyboard, terminal = pty.openpty()
    command = [sys.executable, "-m", "wootz", "chat", "-m", tmp_path]
    settings = os.environ | {"TERM": "dumb", "INPUTRC": os.devnull}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=settings) as chat:
        os.close(terminal)
        try:
            read_to_the_prompt()
            for keys, line in [(b"ac\x1b[Db\n", b"[abc]"), (b"\x1b[Ad\n", b"[abcd]")]:  # with the left and up arrows
                os.write(keyboard, keys)
                assert line in read_to_the_prompt()
        finally:
            chat.kill()
            os.close(keyboard)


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
    expected, encode = answers(folder, monkeypatch, capsys, b"Hello\n"), Tokenizer.encode

    def interrupted(tokenizer, prompt, *limit):
        if prompt[-1] == user("Never mind"):
            raise KeyboardInterrupt
        return encode(tokenizer, prompt, *limit)

    monkeypatch.setattr(Tokenizer, "encode", interrupted)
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


@pytest.mark.parametrize("command", ["chat", "generate"])
def test_a_draft_guesses_and_leaves_the_answer_as_it_is(command, folder, monkeypatch, capsys):
    answers, proposals, propose = [], [], Draft.propose
    monkeypatch.setattr(Draft, "propose", lambda *call: proposals.append(call) or propose(*call))
    monkeypatch.setattr(Costs, "pays", lambda *_, **__: True)  # a draft as large as the model never does
    for flags in ([], ["--draft", str(folder)]):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello"))
        assert main([command, "-m", str(folder), "--max-tokens", "9", "--temperature=1", "--seed=1", *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert (answers[0], len(proposals)) == (answers[1], 7)
