"""Prometheus metrics. No label takes its value from a request."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from server.allowance import Allowance
from server.supervisor import Supervisor

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300)
_COUNTS = {
    "prompt_cache_hits": "Requests that reused a prefix.",
    "reused_tokens": "Prompt tokens that came from the prompt cache.",
    "pauses": "Requests that were paused, for memory or to give up a row.",
    "draft_tokens": "Tokens that were guessed, by the draft model or by lookup.",
    "accepted_tokens": "Guesses that the model agreed with.",
}


class Metrics(Collector):
    def __init__(self, budget_bytes: int, supervisor: Supervisor, allowance: Allowance) -> None:
        self._allowance = allowance
        self._budget_bytes, self._supervisor = budget_bytes, supervisor
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(name, text, namespace="launch", buckets=_SECONDS, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, namespace="launch", registry=registry)

        self.first_token = histogram(
            "time_to_first_token_seconds", "From intake to the first token."
        )
        self.inter_token = histogram("inter_token_seconds", "Between two tokens of an answer.")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts of answered requests.")
        self.completion_tokens = counter("completion_tokens", "Tokens in answers.")
        self.requests = counter(
            "requests", "Requests by status; 499 is a client that left.", "status"
        )
        self.refusals = counter("refusals", "Requests that got an error, by its code.", "code")

    def collect(self) -> Iterator[Metric]:
        supervisor, stats = self._supervisor, self._supervisor.stats
        waiting = stats.waiting if supervisor.ready else len(supervisor.tickets)
        for name, text, value in (
            ("budget_bytes", "The budget.", self._budget_bytes),
            (
                "footprint_bytes",
                "All that our processes take from the pool.",
                stats.footprint_bytes,
            ),
            ("mlx_active_bytes", "MLX buffers in use.", stats.active_bytes),
            ("mlx_cached_bytes", "Freed buffers that MLX keeps.", stats.cached_bytes),
            ("mlx_peak_bytes", "The peak of the buffers in use.", stats.peak_bytes),
            ("reserved_bytes", "Reservations of the running requests.", stats.reserved_bytes),
            ("prompt_cache_bytes", "What the prompt cache holds.", stats.prompt_cache_bytes),
            ("queue_bytes", "What requests hold outside the caches.", self._allowance.used_bytes),
            ("running_requests", "Requests in the batch.", stats.running),
            ("waiting_requests", "Requests in the queue.", waiting),
        ):
            yield GaugeMetricFamily(f"launch_{name}", text, value)
        for name, text in _COUNTS.items():
            yield CounterMetricFamily(f"launch_{name}", text, stats.counts[name])
        yield CounterMetricFamily("launch_engine_restarts", "Engine restarts.", supervisor.restarts)
        clears = CounterMetricFamily(
            "launch_cache_clears", "Buffer cache clears.", labels=["cause"]
        )
        for cause in ("interval", "memory", "emergency"):
            clears.add_metric([cause], stats.clears[cause])
        yield clears
