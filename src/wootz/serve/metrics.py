"""What `/metrics` tells Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from wootz.dispatch.state import plans
from wootz.llm.service import Service
from wootz.serve.limits import Queue

_SECONDS = (0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES = {
    "running": "Choices in the engine's batch",
    "waiting": "Choices that wait for room in it",
    "pages_used": "Pages of the KV pool that requests hold",
    "pages_cached": "Pages that are kept for a later prompt",
    "pages_free": "Pages that hold nothing",
}
_TOTALS = {
    "steps": "Passes over the weights",
    "preemptions": "Choices that were set back for want of pages",
    "guessed_tokens": "Tokens that speculation guessed",
    "accepted_tokens": "Guesses that were right",
}


class Metrics(Collector):
    def __init__(self, service: Service, queue: Queue) -> None:
        self._service, self._queue = service, queue
        self.registry = registry = CollectorRegistry()
        self._requests = Counter("wootz_requests", "Requests that have ended", ["path", "status"], registry=registry)
        self._tokens = Counter("wootz_tokens", "Tokens of those requests", ["kind"], registry=registry)
        self._seconds = Histogram("wootz_request_seconds", "Time to an answer", buckets=_SECONDS, registry=registry)
        self.first_token = Histogram(
            "wootz_first_token_seconds", "Time to a first token", buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_request(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def count_tokens(self, prompt: int, cached: int, completion: int) -> None:
        for kind, count in (("prompt", prompt), ("cached", cached), ("completion", completion)):
            self._tokens.labels(kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        statistics = self._service.statistics()
        yield GaugeMetricFamily("wootz_queue", "Places that are taken in the queue", self._queue.taken)
        yield GaugeMetricFamily("wootz_plans", "Plans of op calls that are kept", len(plans))
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"wootz_{name}", text, getattr(statistics, name))
        for name, text in _TOTALS.items():
            yield CounterMetricFamily(f"wootz_{name}", text, getattr(statistics, name))
