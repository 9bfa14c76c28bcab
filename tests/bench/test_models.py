"""The model benchmark, on a tiny random Llama."""

import signal

import numpy as np
import pytest
from llm import samples
from llm.families import random_model

import wootz as wz
from wootz.bench import gguf_files, peers
from wootz.bench.models import (
    breakdown,
    cache,
    loading,
    passes,
    patched,
    requests,
    runners,
    serving,
    speculation,
    speed,
    strain,
)
from wootz.bench.models.subject import CHECKPOINT, Subject
from wootz.bench.results import ABSENT, OURS
from wootz.bench.timing import Timer
from wootz.llm.loading.checkpoint import open_checkpoint
from wootz.ops.formats.rounding import FORMATS

PEERS = [peers.LLAMA, peers.TRANSFORMERS]
TIMER = Timer(rounds=2, pause=lambda: None)
DECODE = speed.Work("decode", 8, sequences=2, steps=3)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    llama = samples.random_llama(max_position_embeddings=1024)
    return str(samples.save(llama, tmp_path_factory.mktemp("llama")))


@pytest.fixture(params=[CHECKPOINT, pytest.param("GGUF", marks=pytest.mark.slow)])
def subject(request, source, tmp_path):
    if request.param == CHECKPOINT:
        return Subject(source, request.param)
    pytest.importorskip("llama_cpp")
    gguf_files.write(open_checkpoint(source), tmp_path / "tiny.gguf", "F32")
    return Subject(str(tmp_path / "tiny.gguf"), request.param)


@pytest.fixture
def bf16(source, tmp_path, monkeypatch):
    pytest.importorskip("llama_cpp")
    gguf_files.write(open_checkpoint(source), tmp_path / "tiny.gguf", "BF16")
    monkeypatch.setattr(gguf_files, "gguf_file", lambda *_: tmp_path / "tiny.gguf")  # and not in the user's cache
    return Subject(source, "BF16")


def test_each_peer_generates_our_tokens_for_a_batch_of_long_prompts(subject):
    prompts = subject.prompts(2, 300)
    ours = list(runners.Wootz(subject.model).generate(prompts, 4))
    with peers.configured([subject.peer]):
        for rival in subject.rivals(2, 304).values():
            assert [list(rival.generate(prompts, 4)) for _ in range(2)] == [ours, ours]


@pytest.mark.parametrize(("work", "tokens"), [(DECODE, 6), (speed.Work("prefill", 40), 40)])
def test_every_contender_is_timed(subject, work, tokens):
    with peers.configured([subject.peer]):
        [measurement] = speed.measure(subject, work, PEERS, TIMER)
    assert measurement.work == tokens
    assert measurement.fastest_peer().startswith(subject.peer)
    assert len(measurement.times[OURS].seconds) == 2


def test_logits_that_differ_are_refused_before_timing(subject, monkeypatch):
    logits = runners.Wootz.logits
    monkeypatch.setattr(runners.Wootz, "logits", lambda self, ids: logits(self, ids[:-1]))
    with peers.configured([subject.peer]):
        [measurement] = speed.measure(subject, DECODE, PEERS, TIMER)
    assert measurement.fault.startswith(f"the logits differ from those of {subject.peer}")
    assert not measurement.times


def test_a_patched_model_is_timed_beside_the_runner_and_itself(source):
    [measurement] = patched.measure(source, ["patched"], TIMER)
    assert set(measurement.times) == {OURS, patched.RUNNER, patched.UNPATCHED}


def test_without_its_peer_a_model_runs_alone_and_says_so(source, monkeypatch):
    monkeypatch.setattr(peers, "is_installed", lambda peer: False)
    [measurement] = speed.measure(Subject(source, CHECKPOINT), DECODE, PEERS, TIMER)
    assert (list(measurement.times), measurement.missing) == ([OURS], {peers.TRANSFORMERS: ABSENT})
    assert speed.measure(Subject(source, "Q4_0"), DECODE, PEERS, TIMER)[0].missing[peers.LLAMA] == ABSENT


def test_no_two_prompts_share_a_first_token(source):
    subject = Subject(source, CHECKPOINT)
    prompts = subject.prompts(3, 9) + subject.prompts(2, 9)
    assert (len({ids[0] for ids in prompts}), set(map(len, prompts))) == (5, {9})


def test_the_products_are_counted_from_the_checkpoints_matrices(source):
    model = samples.random_llama()
    in_layers = sum(weight.numel() for weight in model.model.layers.parameters() if weight.ndim == 2)
    assert Subject(source, CHECKPOINT).product_ops(5, logits=2) == 2 * (
        5 * in_layers + 2 * model.lm_head.weight.numel()
    )


def test_of_the_experts_only_the_chosen_count(tmp_path):
    model = random_model("mixtral")
    in_layers = [weight for weight in model.model.layers.parameters() if weight.ndim > 1]
    used = sum(weight.numel() // (2 if weight.ndim == 3 else 1) for weight in in_layers)  # 3 of 6 are chosen
    assert Subject(str(samples.save(model, tmp_path)), CHECKPOINT).product_ops(5, logits=0) == 2 * 5 * used


@pytest.mark.slow
def test_bf16_is_prefilled_in_both_precisions_beside_the_same_turns_of_llama_cpp(bf16):
    exact, rounded = speed.measure(bf16, speed.Work("prefill", 40), PEERS, TIMER)
    assert (exact.type, rounded.type) == ("BF16", speed.ROUNDED)
    assert exact.times.pop(OURS) != rounded.times.pop(OURS)
    assert exact.times == rounded.times != {}


@pytest.mark.slow
def test_loading_is_timed_beside_llama_cpp_and_with_each_quantizer(bf16):
    assert list(loading.measure(bf16, PEERS, TIMER).times) == [OURS, peers.LLAMA]
    size = bf16.path.stat().st_size / 1e9
    assert [(m.type, m.work) for m in loading.quantizing(bf16, TIMER)] == [
        (f"BF16 to {format}", size) for format in FORMATS
    ]


@pytest.mark.parametrize(
    ("choose", "missing"), [(np.argmax, {}), (np.argmin, {"openvino": "failed: its result is wrong"})]
)
def test_a_peer_without_logits_has_to_draw_likely_tokens(source, monkeypatch, choose, missing):
    class Pipeline:
        def generate(self, prompts, tokens):
            for _ in range(tokens):
                prompts = [[*ids, int(choose(subject.model.logits(ids)[-1]))] for ids in prompts]
                yield [ids[-1] for ids in prompts]

    subject = Subject(source, "GGUF")
    monkeypatch.setattr(subject, "openvino", Pipeline)
    monkeypatch.setattr(peers, "is_installed", lambda peer: True)
    [measurement] = speed.measure(subject, DECODE, [peers.OPENVINO], TIMER)
    assert measurement.missing == missing
    assert (peers.OPENVINO in measurement.times) == (not missing)


def test_passes_of_several_rows_are_timed_beside_one_row(source):
    measurements = passes.measure(Subject(source, CHECKPOINT), TIMER)
    assert [(m.rows, list(m.times)) for m in measurements] == [(rows, [OURS, passes.ONE_ROW]) for rows in (4, 8)]


def test_each_case_of_speculation_is_timed_beside_plain_decoding(source):
    measurements = speculation.measure(Subject(source, CHECKPOINT), draft=source)
    rounds = {m.name: [len(m.times[name].seconds) for name in (OURS, speculation.PLAIN)] for m in measurements}
    assert rounds == {case.title: [3, 3] for case in speculation.CASES}


def test_requests_that_arrive_get_their_own_tokens_from_each_server(subject):
    work, servers = requests.workload(subject, 3), [requests._Wootz(subject.model)]
    servers += subject.llama_servers(3, 140) if subject.peer == peers.LLAMA else []
    alone = [[token for [token] in runners.Wootz(subject.model).generate([ids], 5)] for _, ids, _ in work]
    for server in servers:
        *_, drawn = server.serve([arrival._replace(new_tokens=5) for arrival in work])
        assert drawn == alone
    measurement = requests.arrivals(subject, PEERS, TIMER, requests=3)
    assert (measurement.work, len(measurement.times)) == (28 + 56 + 84, 2 + (subject.peer == peers.LLAMA))


def test_a_second_turn_is_timed_beside_the_first(source):
    assert list(requests.second_turn(Subject(source, CHECKPOINT), 300).times) == [OURS, requests.AFRESH]


@pytest.mark.slow
def test_serving_is_timed_beside_the_stream_and_llama_cpp_pythons_server(bf16):
    one, many = serving.measure(bf16, PEERS, TIMER)
    assert (list(one.times), list(many.times)) == ([OURS, serving.DIRECT], [OURS, peers.LLAMA])


def test_an_int8_cache_is_timed_beside_a_float16_one(source):
    assert list(cache.measure(Subject(source, CHECKPOINT), TIMER, 2000).times) == [OURS, cache.FLOAT16]


@pytest.mark.parametrize("is_prefill", [False, True])
def test_a_breakdown_has_each_op_of_the_pass(source, is_prefill):
    times = breakdown.measure(Subject(source, CHECKPOINT), is_prefill, TIMER).times
    layers = samples.TINY["num_hidden_layers"]
    assert {breakdown.WHOLE, f"paged_attention ({layers}×)", f"add_rms_norm ({2 * layers}×)"} < set(times)


def test_each_strain_is_timed_beside_the_usual_and_then_lifted(source, monkeypatch):
    monkeypatch.setattr(strain, "_LONG", 600)
    threads, handler = wz.get_num_threads(), signal.getsignal(signal.SIGINT)
    *compared, interrupted = strain.measure(Subject(source, CHECKPOINT), TIMER)
    assert [(m.name, list(m.times)) for m in compared] == [
        (name, [OURS, strain.USUAL]) for name in (*strain.CROWDED, *strain.LARGE)
    ]
    assert min(interrupted.times[OURS].seconds) > 0
    assert (wz.get_num_threads(), signal.getsignal(signal.SIGINT)) == (threads, handler)
