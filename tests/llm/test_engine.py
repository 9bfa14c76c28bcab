"""Requests that share passes, pages and guesses each get exactly what they get alone, whatever befalls the others."""

import contextlib
import copy
import gc
import os
import queue
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from interrupts import fork_at_each_line, interrupt_each_line
from llm.families import random_model
from llm.samples import random_ids, save
from numpy.testing import assert_array_equal

import wootz as wz
from wootz.llm.engine.engine import Engine
from wootz.llm.engine.passes import Runner
from wootz.llm.engine.request import Request
from wootz.llm.engine.scoring import score
from wootz.llm.engine.state import PAGE, Storage
from wootz.llm.engine.turns import Turns
from wootz.llm.options import Options
from wootz.llm.service import Service

KINDS = {"dense": "llama", "windowed": "gemma4 small", "experts": "mixtral", "recurrent": "qwen3_5"}
IDS = random_ids(1200)
REQUESTS = 18
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each kind a model, and as its draft the same one a little changed, which is right about half the time."""
    folders = {}
    for kind, name in KINDS.items():
        model = random_model(name)
        own = save(model, tmp_path_factory.mktemp(kind))
        for parameter in model.parameters():
            parameter.data *= 1 + 0.03 * torch.randn_like(parameter)
        folders[kind] = own, save(model, tmp_path_factory.mktemp("draft"))
    return folders


@pytest.fixture(params=["dense", "recurrent"])
def drafted(request, folders):
    return wz.llm.load(folders[request.param][0], draft=folders[request.param][1], cache_tokens=4 * PAGE)


def assert_no_page_is_used(model):
    engine = model._engine()
    engine.run(until=lambda: not engine.has_work())
    for runner in filter(None, (engine._runner, engine._guesser.draft and engine._guesser.draft.runner)):
        assert not runner.is_sound or not any(p.used for p in (*runner.cache.pools.values(), runner.cache.slots) if p)


def alone(model, prompt, options, sampling):
    """Plain decoding, which knows no engine: gives the ids and their scores."""
    sequence, ids, scores = model.sequence(), [], []
    sampling = sampling | {"seed": [sampling["seed"]]}
    while len(ids) < options.max_tokens and not model.eos_ids & set(ids):
        logits = sequence.feed(ids[-1:] or prompt)
        changed = logits.copy()
        for token in set(ids):
            changed[token] -= options.presence_penalty + options.frequency_penalty * ids.count(token)
        ids += wz.sample(changed[None], history=[prompt + ids], step=len(ids), **sampling).tolist()
        scores.append(None if options.logprobs is None else score(logits, ids[-1], options.logprobs))
    return list(zip(ids, scores, strict=True))


def random_request(rng, earlier):
    """Most begin as the one before does. Some options make an answer repeat itself, which gives something to guess."""
    start = earlier[-1] if earlier and rng.random() < 0.6 else []
    start = start if rng.random() < 0.6 else start[: rng.integers(len(start) + 1)]
    length = len(start) + rng.choice([1, 9, 60, 250, 620])
    if rng.random() < 0.7:  # it will soon need another page
        length += (-4 - length) % PAGE
    prompt = (start + rng.integers(3, 400, length - len(start)).tolist())[:700]
    penalty = float(rng.choice([0, 0, 0, -0.7]))
    options = Options(
        max_tokens=int(rng.integers(1, 50)),
        speculate=[True, True, None, False][rng.integers(4)],
        logprobs=[None, 0, 3][rng.integers(3)],
        presence_penalty=penalty,
        frequency_penalty=-penalty / 4,
    )
    sampling = [
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 0.6},
        {"temperature": 0.2},
        {"temperature": 0.8, "top_k": 4, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 0.5},
    ][rng.integers(4)]
    return prompt, options, sampling | {"seed": int(rng.integers(2**63))}


@pytest.mark.parametrize("has_draft", [False, True], ids=["text so far", "draft"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_request_has_the_tokens_and_log_probabilities_that_it_has_alone(kind, has_draft, folders, monkeypatch):
    def on_a_steady_clock(runner, spans, *others, **options):
        seconds = (10 + sum(len(span.ids) for span in spans)) / (1 if runner.decoder is model._decoder else 10)
        return run(runner, spans, *others, **options)._replace(seconds=seconds)

    run, (own, draft) = Runner.run, folders[kind]
    monkeypatch.setattr(Runner, "run", on_a_steady_clock)
    model = wz.llm.load(own, draft=draft if has_draft else None, cache_tokens=12 * PAGE)
    engine, rng = model._engine(), np.random.default_rng([len(kind), has_draft])
    expected, tokens, texts, cancelled = {}, {}, [], set()
    while len(expected) < REQUESTS or engine.has_work():
        if len(expected) < REQUESTS and rng.random() < 0.3:
            prompt, options, sampling = random_request(rng, texts)
            [generation] = model._start([prompt], options, sampling)
            expected[generation], tokens[generation] = alone(model, prompt, options, sampling), []
            texts.append(prompt + [token for token, _ in expected[generation]][: rng.choice([0, 99])])
            engine.submit(generation.request)
        engine.step()
        for number, (generation, own) in enumerate(tokens.items()):
            own += [(token.id, token.score) for token in generation.read()]
            if number % 4 == 3 and len(own) >= number - 3:  # the first of them may not even have begun
                cancelled.add(generation)
                generation.cancel()

    for generation, own in tokens.items():
        assert own == expected[generation][: len(own) if generation in cancelled else None]
    assert_no_page_is_used(model)
    statistics = engine.statistics()
    assert statistics.preemptions > 0
    assert statistics.guessed_tokens > statistics.accepted_tokens > 0
    assert any(generation.cached_tokens > PAGE for generation in tokens)
    assert any(0 < len(tokens[generation]) < len(expected[generation]) for generation in cancelled)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_computes_only_what_is_new(kind, folders, passes):
    model = wz.llm.load(folders[kind][0])
    first = model.complete(IDS[:700], speculate=False, **GREEDY)
    passes.clear()
    second = model.complete(prompt := IDS[:700] + first.ids + IDS[:20], speculate=False, **GREEDY)
    assert (first.cached_tokens, second.cached_tokens, passes[0]) == (0, 705, 21)
    assert second.ids == copy.copy(model).complete(prompt, **GREEDY).ids
    # A template has rewritten the end of the first prompt. Recurrent state goes back to a snapshot shortly before it.
    assert model.complete(IDS[:695] + IDS[:20], **GREEDY).cached_tokens == (684 if kind == "recurrent" else 695)


@pytest.mark.parametrize("kind", ["dense", "recurrent"])
def test_prompts_that_begin_alike_compute_that_once_or_for_a_snapshot_twice(kind, folders):
    prompts = [IDS[:300] + IDS[start : start + 40] for start in range(400, 600, 40)]
    cached = [each.cached_tokens for each in wz.llm.load(folders[kind][0]).complete(prompts, **GREEDY)]
    assert cached == [0, 0 if kind == "recurrent" else 300, 300, 300, 300]


@pytest.mark.parametrize("kind", KINDS)
def test_forks_share_their_pages_and_go_their_own_ways(kind, folders, passes):
    model = wz.llm.load(folders[kind][0])
    original = model.sequence()
    original.feed(IDS[:300])
    passes.clear()
    forks = [original.fork() for _ in range(3)]
    pool, *_ = original._relatives.runner.cache.pools.values()
    assert (pool.used, passes) == (5, [])
    with ThreadPoolExecutor(4) as threads:
        logits = list(threads.map(lambda sequence, token: sequence.feed([token, 9]), [original, *forks], range(4)))
    assert_array_equal(logits, [model.logits([*IDS[:300], token, 9])[-1] for token in range(4)])
    assert pool.used == 4 + 4
    forks.clear()
    original.feed([5])
    assert pool.used == 5


def test_arrays_grow_with_their_pool(model, monkeypatch):
    expected = model.generate(prompts := [IDS[start : start + 200] for start in range(3)], **GREEDY)
    monkeypatch.setattr("wootz.llm.engine.state._RETAINED_BYTES", 0)
    small = copy.copy(model)
    stream = small.stream(prompts[0], **GREEDY)
    first = next(stream) + next(stream)
    assert small.generate(prompts[1:], **GREEDY) == expected[1:]
    assert first + "".join(stream) == expected[0]


def test_a_request_that_could_never_fit_is_refused_and_one_without_a_limit_fills_the_pool(llama_folder):
    model, endless = wz.llm.load(llama_folder, cache_tokens=100), {"logit_bias": {2: -np.inf}}
    with pytest.raises(ValueError, match=r"^generate: .* fit in the 128 cache_tokens together, got 100 and 29"):
        model.generate(IDS[:100], max_tokens=29)
    with pytest.raises(ValueError, match="got 128 and 1"):
        model.stream(IDS[:128], max_tokens=None)
    answers = model.complete([IDS[:100], IDS[:120]], max_tokens=None, **endless)
    assert [(len(each.ids), each.finish_reason) for each in answers] == [(28, "length"), (8, "length")]


def test_a_stream_that_is_not_read_holds_up_nobody_and_a_dropped_one_frees_its_pages(drafted):
    options = {"max_tokens": 150, "seed": 1, "logit_bias": {2: -np.inf}}
    expected = [copy.copy(drafted).generate(prompt, **options) for prompt in (IDS[:100], IDS[100:200])]
    stream = drafted.stream(IDS[:100], **options)
    first = next(stream)
    assert drafted.generate(IDS[100:200], **options) == expected[1]  # which takes the whole pool
    assert first + "".join(stream) == expected[0]
    next(stream := drafted.stream(IDS[:100], **options))
    assert drafted._engine().statistics().pages_used == 2
    del stream
    assert_no_page_is_used(drafted)


def test_a_stream_that_is_not_read_leaves_the_draft_to_others(folders):
    model = wz.llm.load(folders["dense"][0], draft=folders["dense"][1], cache_tokens=4 * PAGE)
    options = {"max_tokens": 80, "seed": 1, "speculate": True, "logit_bias": {2: -np.inf}}
    next(stream := model.stream(IDS[:100], **options))
    model._engine().run(until=lambda: stream._generation.request.is_idle)
    before = model._engine().statistics().guessed_tokens
    model.generate(IDS[100:270], **options)
    assert model._engine().statistics().guessed_tokens - before >= 30


def test_streams_that_are_read_in_turns_seldom_set_each_other_back(llama_folder):
    model, options = wz.llm.load(llama_folder, cache_tokens=8 * PAGE), {"max_tokens": 150, "logit_bias": {2: -np.inf}}
    streams = [model.stream(IDS[start : start + 300], seed=1, **options) for start in (0, 300)]
    assert len(list(zip(*streams, strict=False))) > 64
    assert 0 < model._engine().statistics().preemptions <= 6


def test_threads_take_turns_in_the_order_of_their_arrival():
    turns, order, is_in_line = Turns(), [], threading.Event()

    def is_served():
        is_in_line.set()
        return "other" in order

    with ThreadPoolExecutor(1) as pool:
        turns.once(lambda: pool.submit(turns.repeat, lambda: order.append("other"), is_served) and is_in_line.wait())
        turns.once(lambda: order.append("own"))
    assert order == ["other", "own"]


def test_a_stream_is_prepared_between_the_steps_of_another_thread(model):
    model, is_running, is_prepared = copy.copy(model), threading.Event(), threading.Event()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(model._engine().run, until=lambda: is_running.set() or is_prepared.is_set())
        is_running.wait()
        try:
            assert pool.submit(model.stream([5]).prepare).exception(timeout=60) is None
        finally:
            is_prepared.set()


def test_threads_share_passes(model, passes):
    model, options = copy.copy(model), {"max_tokens": 200, "seed": 0, "speculate": False, "logit_bias": {2: -np.inf}}
    streams = [model.stream([token], **options) for token in range(4)]
    firsts = [next(stream) for stream in streams]
    with ThreadPoolExecutor(4) as pool:
        rests = list(pool.map("".join, streams))
    assert len(passes) < 4 * 200
    assert list(map(str.__add__, firsts, rests)) == [model.generate([token], **options) for token in range(4)]


def test_a_pass_that_fails_harms_only_the_request_that_made_it_fail(drafted, monkeypatch):
    run = Runner.run

    def failing(runner, spans, *others):
        output = run(runner, spans, *others)
        if any(span.start == 0 and span.ids[0] == 0 for span in spans):
            raise wz.BackendError("a fault")
        return output

    options = {"max_tokens": 30, "temperature": 0}
    expected, streams = drafted.generate([[5], [6]], **options), [drafted.stream([n], **options) for n in (5, 6)]
    firsts = [next(stream) for stream in streams]
    monkeypatch.setattr(Runner, "run", failing)
    with pytest.raises(wz.BackendError, match="a fault"):
        drafted.generate([0, 1], **options)
    assert [first + "".join(stream) for first, stream in zip(firsts, streams, strict=True)] == expected
    assert_no_page_is_used(drafted)


def test_a_pool_that_cannot_grow_fails_one_request_and_the_other_ends(model, monkeypatch):
    def refuse(_):
        raise MemoryError

    expected = model.complete(IDS[:700], **GREEDY).ids
    monkeypatch.setattr("wootz.llm.engine.state._RETAINED_BYTES", 10 * 2**15)  # arrays begin with 20 pages
    monkeypatch.setattr(Storage, "grow", refuse)
    small = copy.copy(model)
    first, second = small._start([IDS[:700], IDS[::-1]], Options(6), {"temperature": 0})
    small._engine().submit(first.request), small._engine().submit(second.request)
    for _ in range(30):
        small._engine().step()
    assert [token.id for token in first.read()] == expected
    with pytest.raises(MemoryError):
        second.read()


def test_a_service_outlives_a_restart_that_fails(model, monkeypatch):
    def refuse(*_):
        raise MemoryError

    news, expected = queue.SimpleQueue(), model.complete([5], **GREEDY).ids
    with Service(copy.copy(model)) as service:
        with monkeypatch.context() as patch:
            patch.setattr(Storage, "make_copies", refuse)
            patch.setattr(Engine, "_restart", refuse)
            with pytest.raises(MemoryError):
                read_all(service.submit([5], notify=lambda: news.put(None)), news)
        tokens = read_all(service.submit([5], notify=lambda: news.put(None), **GREEDY), news)
    assert [token.id for token in tokens] == expected


def test_a_request_that_has_failed_does_not_keep_its_model_alive(model, monkeypatch):
    monkeypatch.setattr(Runner, "run", lambda *_: 1 / 0)
    model = copy.copy(model)
    with pytest.raises(ZeroDivisionError):
        model.generate([5])
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


@pytest.mark.parametrize("place", ["passes.Runner.forward", "rows.score"])
@pytest.mark.parametrize("is_wrapped", [False, True], ids=["plain", "as a backend's error"])
def test_the_error_of_a_signal_goes_to_the_thread_that_it_interrupts(place, is_wrapped, model, monkeypatch):
    def time_out(*_):
        raise TimeoutError

    def interrupted(*_):
        monkeypatch.undo()
        try:
            signal.raise_signal(signal.SIGTERM)
        except TimeoutError as error:
            if is_wrapped:
                raise wz.BackendError("failed") from error
            raise

    model = copy.copy(model)
    [other] = model._start([[5]], Options(6, logprobs=0), {"temperature": 0})
    model._engine().submit(other.request)
    monkeypatch.setattr(f"wootz.llm.engine.{place}", interrupted)
    handler = signal.signal(signal.SIGTERM, time_out)
    try:
        with pytest.raises(TimeoutError):
            model.generate([6], **GREEDY)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert_no_page_is_used(model)
    assert [token.id for token in other.read()] == model.complete([5], **GREEDY).ids


def test_nothing_is_generated_inside_a_capture(model):
    for generate in (model.generate, lambda *prompt, **options: next(model.stream(*prompt, **options))):
        with pytest.raises(RuntimeError, match="not allowed inside capture"), wz.capture():
            generate(IDS[:30], max_tokens=1)


@pytest.mark.parametrize(
    "within",
    [
        ["llm.engine.turns", "llm.engine.rows.take"],
        pytest.param(["llm.engine", "llm.generation"], marks=pytest.mark.slow),
    ],
    ids=["turns and tokens", "all"],
)
def test_an_interrupt_at_any_line_harms_no_other_request(within, drafted):
    options = {"max_tokens": 5, "seed": 1, "temperature": 0.3, "speculate": True, "logprobs": 1}
    expected, others = drafted.complete(IDS[:62], **options), []

    def start_another():
        [generation] = drafted._start(
            [IDS[:62]], Options(5, speculate=True, logprobs=1), {"seed": 1, "temperature": 0.3}
        )
        drafted._engine().submit(generation.request)
        others.append(generation)

    start_another()
    for place in interrupt_each_line(lambda: drafted.complete(IDS[:60], **options), within=within, visits=1):
        drafted._engine().run(until=lambda: others[-1].request.is_over)
        tokens = others.pop().read()
        assert [(token.id, token.score.logprob) for token in tokens] == [
            *zip(expected.ids, expected.logprobs, strict=True)
        ], place
        start_another()
    assert_no_page_is_used(drafted)


def test_an_interrupted_pass_keeps_the_cached_prefixes(model, monkeypatch):
    model = copy.copy(model)
    model.complete(IDS[:200], **GREEDY)

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Runner, "forward", interrupted)
        model.complete(IDS[:300], **GREEDY)
    assert model.complete(IDS[:300], **GREEDY).cached_tokens == 200


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_child_that_is_forked_within_another_threads_step_can_generate(model):
    model, options = copy.copy(model), {"max_tokens": 2, "temperature": 0}
    expected = model.generate(IDS[:5], **options)

    def child():
        assert model.generate(IDS[:5], **options) == expected
        assert_no_page_is_used(model)

    within = ["llm.engine.turns", "llm.engine.passes.Runner.run", "llm.engine.engine.Engine._plan"]
    fork_at_each_line(lambda: model.generate(IDS[:9], **options), child, within=within)


def test_a_call_within_use_backend_shares_no_page_with_others(model):
    model = copy.copy(model)
    model.complete(IDS[:9], **GREEDY)
    with wz.use_backend("reference"):
        assert model.complete(IDS[:19], **GREEDY).cached_tokens == 0
    assert model.complete(IDS[:19], **GREEDY).cached_tokens == 9


def read_all(generation, news):
    tokens = []
    while generation.finish_reason is None:
        news.get(timeout=60)
        tokens += generation.read()
    return tokens


def test_a_service_runs_requests_for_readers_that_never_step(model):
    model, news = copy.copy(model), queue.SimpleQueue()
    with Service(model) as service:

        def submit(prompt, **options):
            return service.submit(prompt, notify=lambda: news.put(None), **options)

        endless = service.submit([5], notify=lambda: None, max_tokens=None, logit_bias={2: -np.inf})
        tokens = read_all(submit("Once", max_tokens=9, seed=1), news)
        assert "".join(token.text for token in tokens) == model.generate("Once", max_tokens=9, seed=1)
        endless.cancel()
        assert read_all(submit("Once", max_tokens=0), news) == []
        scored = submit(IDS[:600], max_tokens=0, logprobs=2, score_prompt=True)
        assert (read_all(scored, news), scored.finish_reason) == ([], "length")
        assert scored.prompt_scores == [
            score(row, token, 2) for row, token in zip(model.logits(IDS[:599]), IDS[1:], strict=False)
        ]
    assert_no_page_is_used(model)
    assert service.statistics()[:3] == (0, 0, 0)
    with pytest.raises(RuntimeError, match="closed"):
        submit("Once")


def test_closing_a_service_fails_what_has_not_ended(model, monkeypatch):
    monkeypatch.setattr(Request, "is_idle", True)
    news = queue.SimpleQueue()
    with Service(copy.copy(model)) as service:
        generation = service.submit([5], notify=lambda: news.put(None))
    with pytest.raises(RuntimeError, match="closed before the answer had ended"):
        read_all(generation, news)
