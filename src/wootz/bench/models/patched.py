"""Times the decoding of a patched transformers model beside the runner's on the same weights, and its own unpatched."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

import wootz as wz
from wootz.bench import peers
from wootz.bench.models.runners import Runner, Transformers, Wootz
from wootz.bench.models.speed import disagreement
from wootz.bench.models.subject import PATCHED, label
from wootz.bench.results import OURS, Measurement
from wootz.bench.timing import Contender, Timer

GROUP, RUNNER, UNPATCHED = "patched models", "wootz.llm", "unpatched"
QWEN = "Qwen3.5-0.8B-random-8-layers-16k-vocabulary"
_QWEN_CONFIG = {
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_CONTEXT, _STEPS = 32, 8


def measure(source: str, types: list[str], timer: Timer) -> Iterator[Measurement]:
    """Gives a measurement for each of these types of `PATCHED`."""
    blank = Measurement(GROUP, "decode", label(source), work=_STEPS, unit="tokens")
    if not peers.is_installed(peers.TRANSFORMERS):
        yield from (replace(blank, type=type, missing={OURS: "needs transformers"}) for type in types)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = _random_qwen(scratch) if source == QWEN else source
        unpatched = Transformers(folder, "bfloat16")
        for type in types:
            with peers.configured([peers.TRANSFORMERS]):
                measurement = _race(replace(blank, type=type), folder, unpatched, timer)
            yield measurement


def _race(measurement: Measurement, folder: str, unpatched: Runner, timer: Timer) -> Measurement:
    model = wz.llm.load(folder, quantize=PATCHED[measurement.type].get("quantize"))
    ours, runner = Transformers(folder, "bfloat16", PATCHED[measurement.type]), Wootz(model)
    ids = np.random.default_rng(0).integers(model.vocab_size, size=_CONTEXT).tolist()
    if fault := disagreement(ids, [ours], {RUNNER: runner}):
        return replace(measurement, fault=fault)

    def decoding(generator: Runner, steps: int) -> Contender:
        tokens = generator.generate([ids], 2 + steps * timer.rounds)
        next(tokens), next(tokens)  # the prefill, and the step that is recorded
        return Contender(lambda: [next(tokens) for _ in range(steps)], scale=_STEPS / steps)

    contenders = {OURS: decoding(ours, _STEPS), RUNNER: decoding(runner, _STEPS), UNPATCHED: decoding(unpatched, 4)}
    return replace(measurement, times=replace(timer, turn_seconds=0, patience=4 * timer.patience).race(contenders))


def _random_qwen(folder: str) -> str:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model("qwen3_5_text", **_QWEN_CONFIG)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder
