"""OpenVINO GenAI reads the same GGUF file. This drives the engine behind its `LLMPipeline`, a step at a time."""

import importlib
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from wootz.backends.cpu import threads
from wootz.bench.models.runners import Prompts


def _quietly_imported(name: str) -> Any:
    """Importing OpenVINO reports to its makers and writes in the home folder, unless its telemetry is absent."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    return importlib.import_module(name)


class Pipeline:
    """It has paged attention, and the precision that OpenVINO chooses. Without a cache folder it writes no file."""

    def __init__(self, path: Path) -> None:
        self._genai, self._tensor = _quietly_imported("openvino_genai"), _quietly_imported("openvino").Tensor
        scheduler = self._genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = sys.maxsize  # a prompt is one pass, as in `LLMPipeline`
        properties = {"INFERENCE_NUM_THREADS": threads.count()}
        self._engine = self._genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)
        self._request_ids = itertools.count()

    def generate(self, prompts: Prompts, tokens: int) -> Iterator[list[int]]:
        config = self._genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        requests = [
            self._engine.add_request(next(self._request_ids), self._tensor(np.array([ids], np.int64)), config)
            for ids in prompts
        ]
        try:
            for _ in range(tokens):
                self._engine.step()
                yield [request.read()[0].generated_ids[-1] for request in requests]
        finally:  # or else they would go on beside the next prompts
            for request in requests:
                request.cancel()
