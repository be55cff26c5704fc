"""What `/metrics` reports to Prometheus."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gemcut.models.batching.engine import Engine

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_COUNTERS = {
    "prompt_tokens": "Tokens in the prompts that have started.",
    "cached_tokens": "Those of them that the prefix cache held.",
    "new_tokens": "Tokens generated.",
    "preemptions": "Times that a request lost its pages, to be computed again.",
    "drafted_tokens": "Tokens guessed by speculation.",
    "accepted_tokens": "Those of them that were right.",
}
_GAUGES = {
    "running": "Sequences that hold pages.",
    "waiting": "Sequences that wait for pages or for a place.",
    "cache_tokens": "Tokens that the KV cache has room for.",
    "cache_usage": "The share of the KV cache that running sequences hold.",
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine, self.registry = engine, CollectorRegistry()
        self.registry.register(self)
        self.requests = Counter(
            "gemcut_requests", "Completion requests that have ended.", ["status"], registry=self.registry
        )
        self.first_token, self.duration = (
            Histogram(f"gemcut_{name}_seconds", meaning, buckets=_SECONDS, registry=self.registry)
            for name, meaning in (
                ("first_token", "From a request's arrival to its first token."),
                ("request", "From a request's arrival to its last token."),
            )
        )

    def collect(self) -> Iterator[Metric]:
        stats = vars(self._engine.stats())
        for family, meanings in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
            for name, meaning in meanings.items():
                yield family(f"gemcut_{name}", meaning, stats[name])
