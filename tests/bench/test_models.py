"""The model benchmark, on a tiny random Llama."""

import signal

import pytest
from llm import samples

import wootz as wz
from wootz.bench import peers
from wootz.bench.models import breakdown, runners, speed, strain
from wootz.bench.results import ABSENT, OURS
from wootz.bench.timing import Timer

TIMER = Timer(rounds=2, pause=lambda: None)
DECODE = speed.Work("decode", 8, sequences=2, steps=3)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    llama = samples.random_llama(max_position_embeddings=1024)
    return str(samples.save(llama, tmp_path_factory.mktemp("llama")))


@pytest.fixture(params=[speed.CHECKPOINT, pytest.param("GGUF", marks=pytest.mark.slow)])
def subject(request, source, tmp_path):
    if request.param == speed.CHECKPOINT:
        return speed.Subject(source, request.param)
    pytest.importorskip("llama_cpp")
    from wootz.bench import gguf_files
    from wootz.llm.loading.checkpoint import open_checkpoint

    gguf_files.write(open_checkpoint(source), tmp_path / "tiny.gguf", "F32")
    return speed.Subject(str(tmp_path / "tiny.gguf"), request.param)


def test_each_peer_generates_our_tokens_for_a_batch_of_long_prompts(subject):
    prompts = subject.prompts(2, 300)
    ours = list(runners.Wootz(subject.model).generate(prompts, 4))
    with peers.configured([subject.peer]):
        for rival in subject.rivals(2, 304).values():
            assert [list(rival.generate(prompts, 4)) for _ in range(2)] == [ours, ours]


@pytest.mark.parametrize(("work", "tokens"), [(DECODE, 6), (speed.Work("prefill", 40), 40)])
def test_every_contender_is_timed(subject, work, tokens):
    with peers.configured([subject.peer]):
        measurement = speed.measure(subject, work, peers.ALL, TIMER)
    assert measurement.work == tokens
    assert measurement.fastest_peer().startswith(subject.peer)
    assert len(measurement.times[OURS].seconds) == 2


def test_logits_that_differ_are_refused_before_timing(subject, monkeypatch):
    logits = runners.Wootz.logits
    monkeypatch.setattr(runners.Wootz, "logits", lambda self, ids: logits(self, ids[:-1]))
    with peers.configured([subject.peer]):
        measurement = speed.measure(subject, DECODE, peers.ALL, TIMER)
    assert measurement.fault.startswith(f"the logits differ from those of {subject.peer}")
    assert not measurement.times


def test_without_its_peer_a_model_runs_alone_and_says_so(source, monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda peer: False)
    measurement = speed.measure(speed.Subject(source, speed.CHECKPOINT), DECODE, peers.ALL, TIMER)
    assert (list(measurement.times), measurement.missing) == ([OURS], {peers.TRANSFORMERS: ABSENT})
    assert speed.measure(speed.Subject(source, "Q4_0"), DECODE, peers.ALL, TIMER).missing[peers.LLAMA] == ABSENT


@pytest.mark.parametrize("is_prefill", [False, True])
def test_a_breakdown_has_each_op_of_the_pass(source, is_prefill):
    times = breakdown.measure(speed.Subject(source, speed.CHECKPOINT), is_prefill, TIMER).times
    layers = samples.TINY["num_hidden_layers"]
    assert {breakdown.WHOLE, f"paged_attention ({layers}×)", f"add_rms_norm ({2 * layers}×)"} < set(times)


def test_each_strain_is_timed_beside_the_usual_and_then_lifted(source, monkeypatch):
    monkeypatch.setattr(strain, "_LONG", 600)
    threads, handler = wz.get_num_threads(), signal.getsignal(signal.SIGINT)
    *compared, interrupted = strain.measure(speed.Subject(source, speed.CHECKPOINT), TIMER)
    assert [(m.name, list(m.times)) for m in compared] == [
        (name, [OURS, strain.USUAL]) for name in (*strain.CROWDED, *strain.LARGE)
    ]
    assert min(interrupted.times[OURS].seconds) > 0
    assert (wz.get_num_threads(), signal.getsignal(signal.SIGINT)) == (threads, handler)
