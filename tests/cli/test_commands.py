"""`wootz generate` and `wootz info`, and how every command ends."""

import os
import re
import subprocess
import sys

import pytest
from llm.samples import letters, random_llama, reciting_llama, save

import wootz as wz
from wootz.cli import main
from wootz.cli.terminal import compile_progress
from wootz.core import cache

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save(random_llama(), tmp_path_factory.mktemp("llama")))


@pytest.mark.parametrize(
    ("arguments", "prompt", "quantize", "options"),
    [
        ([], HELLO, None, {"temperature": 0}),
        (["--raw", "--temperature", "2", "--seed", "4"], "Hello", None, {"temperature": 2, "seed": 4}),
        (["--system", "Be brief"], [{"role": "system", "content": "Be brief"}, *HELLO], None, {"temperature": 0}),
        (["--temperature=9", "--seed=4", "--top-k=5"], HELLO, None, {"temperature": 9, "seed": 4, "top_k": 5}),
        (["--temperature=9", "--seed=4", "--top-p=.1"], HELLO, None, {"temperature": 9, "seed": 4, "top_p": 0.1}),
        (["--temperature=9", "--seed=5", "--min-p=.7"], HELLO, None, {"temperature": 9, "seed": 5, "min_p": 0.7}),
        (["--raw", "--repetition-penalty", "0.1"], "Hello", None, {"temperature": 0, "repetition_penalty": 0.1}),
        (["--raw", "--quantize", "Q4_0", "--device", "cpu"], "Hello", "q4_0", {"temperature": 0}),
    ],
)
def test_generate_prints_the_librarys_text(arguments, prompt, quantize, options, folder, capsys):
    model = wz.llm.load(folder, quantize=quantize)
    expected = re.sub(r"[\0-\10\13-\37\177-\237]", "", model.generate(prompt, max_tokens=9, **options))
    assert main(["generate", "Hello", "--model", folder, "--max-tokens", "9", *arguments]) == 0
    out, err = capsys.readouterr()
    assert out == f"{expected}\n"
    speeds = rf"prefill: {len(model.encode(prompt))} tokens, [\d.]+ tokens/s; decode: 8 tokens, [\d.]+ tokens/s"
    assert re.fullmatch(speeds, err.splitlines()[-1])


@pytest.mark.parametrize(
    ("flags", "answer", "notices"),
    [
        ([], "bcd", []),
        (["--max-tokens", "4"], "bcd", []),
        (["--stop", "x", "--stop", "cd", "--max-tokens", "3"], "b", []),
        (["--max-tokens", "2"], "bc", ["the answer was cut off by --max-tokens 2"]),
        (["--max-tokens", "0"], "", ["the answer was cut off by --max-tokens 0"]),
        (["--max-context", "3"], "bc", ["the answer was cut off by the context of 3 tokens"]),
    ],
)
def test_an_answer_that_was_cut_off_gets_a_notice(flags, answer, notices, tmp_path, capsys):
    save(reciting_llama([*letters("Abcd"), 2]), tmp_path)
    assert main(["generate", "A", "--raw", "-m", str(tmp_path), *flags]) == 0
    out, err = capsys.readouterr()
    assert (out, re.findall("^wootz: (.*)", err, re.MULTILINE)) == (f"{answer}\n", notices)


@pytest.mark.parametrize("command", [["generate", "Hello"], ["chat"]])
def test_the_threads_flag(command, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    before = wz.get_num_threads()
    try:
        assert main([*command, "-m", folder, "--max-tokens", "1", "--threads", str(before + 1)]) == 0
        assert wz.get_num_threads() == before + 1
    finally:
        wz.set_num_threads(before)


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"wootz {wz.__version__}\n"


def test_no_tokens_have_no_speed(folder, capsys):
    assert main(["generate", "Hello", "--model", folder, "--max-tokens", "0"]) == 0
    assert capsys.readouterr().err.endswith("prefill: none; decode: none\n")


def test_stderr_may_be_closed(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    assert main(["generate", "Hello", "--model", folder, "--max-tokens", "0"]) == 0
    assert capsys.readouterr().out == "\n"


def test_a_model_cannot_command_the_terminal(tmp_path, capsys):
    folder = save(reciting_llama([*letters("Ab\x1b[2J\r\tc\nd"), 2]), tmp_path)
    assert main(["generate", "A", "--raw", "--model", str(folder)]) == 0
    assert capsys.readouterr().out == "b[2J\tc\nd\n"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["--max-tokens", "-1"], 2, "--max-tokens"),
        (["--temperature", "-1"], 2, "--temperature"),
        (["--temperature", "inf"], 2, "needs to be finite"),
        (["--top-k", "-1"], 2, "--top-k"),
        (["--top-p", "nan"], 2, "--top-p"),
        (["--min-p", "2"], 2, "--min-p"),
        (["--repetition-penalty", "0"], 2, "needs to be above 0"),
        (["--stop", ""], 2, "needs at least one character"),
        (["--threads", "0"], 2, "'--threads': needs to be from 1 to 1024"),
        (["--raw", "--system", "Be brief"], 2, "'--system': needs the chat template"),
        (["--raw", "--no-think"], 2, "'--no-think': needs the chat template"),
        (["--quantize", "q3"], 2, "q8_0"),
        (["--colour"], 2, "--colour"),
        (["--device", "tpu"], 2, "no backend runs on device 'tpu'"),
        (["--model", "./nowhere"], 1, "./nowhere: no such file or folder"),
        (["--model", "models/llama.gguf"], 1, "models/llama.gguf: no such file or folder"),
        (["--model", os.path.dirname(__file__)], 1, "has no file config.json"),
        (["--model", __file__], 1, "is not a GGUF file"),
    ],
)
def test_a_mistake_gets_one_line(arguments, status, cause, folder, capsys):
    assert main(["generate", "Hello", "--model", folder, *arguments]) == status
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert (out, line[:7]) == ("", "wootz: ")
    assert cause in line


def test_a_prompt_past_the_context_gets_one_line(folder, capsys):
    assert main(["generate", "7" * 2000, "--raw", "--model", folder]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "context of 1280, got 2000" in line


@pytest.mark.parametrize("arguments", [[], ["generate"], ["geneate"]])
def test_a_wrong_call_points_to_the_help(arguments, capsys):
    assert main(arguments) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("--help)")


def test_info(capsys):
    assert main(["info"]) == 0
    lines = dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert (lines["wootz"], lines["threads"]) == (wz.__version__, str(wz.get_num_threads()))
    assert lines["backend cpu"] == lines["backend reference"] == "available, all 32 ops"


def test_only_a_compile_shows_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WOOTZ_CACHE_DIR", str(tmp_path))
    with compile_progress():
        for name in ("rope", "rope", "norm"):
            cache.fetch(name, name, lambda: b"code")
    assert re.findall(r"Compiling kernel (\d).*: (\w+)", capsys.readouterr().err) == [
        ("1", "rope"),
        ("2", "norm"),
    ]


def test_the_default_model_answers_on_the_cpu_backend_without_torch():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "wootz",
        "generate",
        "What is the capital of France?",
    ]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"WOOTZ_BACKEND": "cpu"})
    assert run.returncode == 0, run.stderr[-500:]
    assert "Paris" in run.stdout
    imported = set(re.findall(r"^import time:.*\| +(\w+)$", run.stderr, re.MULTILINE))
    assert {"numpy", "torch", "transformers"} & imported == {"numpy"}
