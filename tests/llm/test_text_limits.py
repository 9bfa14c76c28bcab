"""Oversized prompts, runaway templates and many stop strings cost little."""

import random
import sys

import pytest
import tokenizers
from llm.samples import AWKWARD, TEMPLATE, TEXTS, random_llama, save, tiny_tokenizer
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from wootz.llm.text import length
from wootz.llm.text.stops import Stops
from wootz.llm.text.tokenizer import Origin, Tokenizer

# The caps hold for the process and its sandbox. Tokenizing 10 MB takes over 1 GB.
CAPPED = """
import os, re, resource
import wootz as wz
from wootz.llm.text import chat

model = wz.llm.load(os.environ["MODEL"])
size = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (size + 2**28, size + 2**28))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

def refusal(function, *arguments):
    try:
        function(*arguments)
    except ValueError as error:
        print(error)

for text in ("The last ferry. " * 625_000, "x" * 10**7, " " * 10**7, "東" * 3_400_000):
    refusal(model.generate, text)
refusal(model.stream, [{"role": "user", "content": "The last ferry. " * 625_000}])
refusal(model.generate, [{"role": "user", "content": [{"type": "text", "text": "The last ferry. " * 625}] * 1000}])
chat.MAX_SECONDS = 0.3
for template in ("{{ 'x'.ljust(1500000000) }}", "{{ 9 ** (9 ** 9) }}"):
    refusal(chat.render, template, [], {})
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
def test_oversized_prompts_and_templates_are_refused_under_caps(tmp_path, run_python):
    folder = save(random_llama(max_position_embeddings=131072), tmp_path)
    *prompts, memory, time = run_python(CAPPED, MODEL=folder).splitlines()
    assert len(prompts) == 6
    for line in prompts:
        assert "prompt needs 1 to 131071 tokens, to leave room in the context of 131072, got more, in " in line
    assert memory == "the model's chat template failed: it needed more than 64 MiB of memory"
    assert time == "the model's chat template failed: it ran for more than 0.3 seconds"


def test_encode_takes_a_text_past_the_context(model):
    text = TEXTS["story"] * (1 + length._WINDOW // len(TEXTS["story"]))
    assert model.encode(text) == tiny_tokenizer().encode(text).ids


def awkward_codec():
    """Its counts depend on where a text is cut, in each way that those of published tokenizers do."""
    dashes = ["-" * 2**power for power in range(9)]
    tokens = ["<unk>", "▁", "1", "2", "3", "12", "123", *dashes]
    merges = [("1", "2"), ("12", "3"), *((run, run) for run in dashes[:-1])]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    codec = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True))
    codec.normalizer = normalizers.Sequence([normalizers.Replace(" ", "▁"), normalizers.Prepend("▁")])
    codec.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    codec.add_special_tokens([AddedToken("<end>", rstrip=True), AddedToken("<mask>", lstrip=True), "<" + "1" * 99])
    return codec


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        (tiny_tokenizer, "".join([*TEXTS.values(), *AWKWARD]) * 30),
        (awkward_codec, "-" * 200_000),
        (awkward_codec, "123" * 50_000),
        (awkward_codec, "321" + "123" * 50_000),
        (awkward_codec, "?" * 200_000),
        (awkward_codec, "<end>" + " " * 200_000),
        (awkward_codec, " " * 200_000 + "<mask>"),
        (awkward_codec, ("<" + "1" * 99) * 2000),
    ],
    ids=["prose", "long tokens", "digits", "other digits", "unknown", "rstrip", "lstrip", "special"],
)
def test_a_prompt_that_just_fits_is_never_refused(codec, text):
    assert len(text) > 2 * length._WINDOW
    tokenizer, ids = Tokenizer(codec(), TEMPLATE, {}, Origin("", "", 1000)), codec().encode(text).ids
    assert tokenizer.encode(text, len(ids)) == ids
    with pytest.raises(ValueError, match=f"prompt needs 1 to {len(ids) - 1} tokens"):
        tokenizer.encode(text, len(ids) - 1)


def test_what_the_template_leaves_out_does_not_count():
    tokenizer = Tokenizer(tiny_tokenizer(), "{{ messages[-1].content }}", {}, Origin("", "", 1000))
    messages = [{"role": "assistant", "content": "Hmm. " * 10**6}, {"role": "user", "content": "7"}]
    assert tokenizer.encode(messages, 1) == tiny_tokenizer().encode("7").ids


def test_stops_agree_with_a_search_for_each():
    draw = random.Random(0)

    def word(shortest, longest):
        return "".join(draw.choices("abc", k=draw.randint(shortest, longest)))

    for _ in range(500):
        strings = [word(2, 6) for _ in range(draw.randint(1, 5))]
        stops, text, passed = Stops(strings), "", ""
        while not stops.found and len(text) < 40:
            text += (piece := word(0, 4))
            passed += stops.add(piece)
            found = [text.index(stop) for stop in strings if stop in text]
            begun = [at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in strings)]
            assert (passed, stops.found) == (text[: min(found or begun)], bool(found))


def test_a_thousand_stops_take_as_many_steps_as_one():
    def calls(strings):
        stops, events = Stops(strings), []
        sys.setprofile(lambda _frame, event, _argument: events.append(event))
        try:
            passed = [stops.add(piece) for piece in pieces]
        finally:
            sys.setprofile(None)
        assert "".join(passed) + stops.held == "".join(pieces)
        return len(events)

    pieces = TEXTS["story"].split()
    assert calls([f"{pieces[number % len(pieces)]}#{number}" for number in range(1000)]) < 2 * calls(["stop#"])
