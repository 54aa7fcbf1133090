"""Prometheus metrics. No label takes its value from a request.

With [models], what belongs to one model has the label `model`. A single model's series have none.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from launcher.planning.plan import Plan
from server.http.request_memory import QueueMemory
from server.models.registry import ModelRegistry
from server.models.served_model import ServedModel

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 300)
_GAUGES = {  # by name: the help text, and the field of EngineStats
    "mlx_active_bytes": ("MLX buffers in use.", "active_bytes"),
    "mlx_cached_bytes": ("Freed buffers that MLX keeps.", "cached_bytes"),
    "mlx_peak_bytes": ("The peak of the buffers in use.", "peak_bytes"),
    "reserved_bytes": ("Reservations of the running requests.", "reserved_bytes"),
    "prompt_cache_bytes": ("What the prompt cache holds.", "prompt_cache_bytes"),
    "running_requests": ("Requests in the batch.", "running"),
}
_COUNTS = {
    "prompt_cache_hits": "Requests that reused a prefix.",
    "reused_tokens": "Prompt tokens that came from the prompt cache.",
    "pauses": "Requests that were paused, for memory or to give up a row.",
    "failed_steps": "Steps in which the model raised. Their requests then ran one at a time.",
    "late_masks": "Times that a step went on without a grammar's mask, which was too slow.",
    "drafts": "Drafts that were verified. A draft is one request's guesses in one step.",
    "accepted_drafts": "Drafts whose first guess the model agreed with.",
    "draft_tokens": "Tokens that were guessed, by a draft head, a draft model or lookup.",
    "accepted_tokens": "Guesses that the model agreed with.",
    "pooled_texts": "Texts that were embedded, and documents that were scored.",
    "pooling_steps": "The batches in which those ran.",
    "padding_tokens": "Tokens that only padded those batches.",
    "disk_restores": "Prefixes that came back from the disk.",
    "disk_skipped_restores": "Prefixes on disk that were prefilled, since that was faster.",
    "disk_written_bytes": "What the prompt cache has written to disk.",
    "disk_dropped_entries": "Entries whose writing was given up, for their memory.",
    "disk_errors": "Writes and restores that failed.",
    "link_transfers": "In a cluster, the tensors that rank 0 received or summed with the others.",
    "link_bytes": "The size of those tensors.",
    "link_wait_microseconds": "In a pipeline, how long rank 0 waited for those tensors.",
    "order_bytes": "What rank 0 sent to the other ranks to describe their steps.",
}

Series = TypeVar("Series", Counter, Histogram)


class Metrics(Collector):
    """The server's counters and histograms, and the gauges that are read at each scrape."""

    def __init__(
        self,
        plan: Plan,
        models: ModelRegistry,
        queue_memory: QueueMemory,
        read_footprint: Callable[[], int],
    ) -> None:
        self._read_footprint = read_footprint
        self._budget_bytes = plan.budget.bytes
        self._models = models
        self._queue_memory = queue_memory
        self._labels = ["model"] if plan.multi_model else []
        self.registry = registry = CollectorRegistry()
        registry.register(self)

        def histogram(name: str, help_text: str) -> Histogram:
            return Histogram(
                name, help_text, self._labels, "launch", buckets=_SECONDS, registry=registry
            )

        def counter(name: str, help_text: str, *labels: str) -> Counter:
            return Counter(name, help_text, [*self._labels, *labels], "launch", registry=registry)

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
        for model in models:  # start at zero, or Prometheus would miss the first increase
            for latencies in (self.first_token, self.inter_token):
                self.of(model, latencies)
            for tokens in (self.prompt_tokens, self.completion_tokens):
                self.of(model, tokens)

    def of(self, model: ServedModel | None, metric: Series, *labels: str) -> Series:
        """Return the series of `metric` for this model and these further labels."""
        values = [*self._values(model), *labels]
        return metric.labels(*values) if values else metric

    def collect(self) -> Iterator[Metric]:
        """Yield the values that come from the engines' latest statistics."""
        for name, help_text, value in (
            ("budget_bytes", "The budget.", self._budget_bytes),
            (
                "footprint_bytes",
                "All that our processes take from the pool.",
                self._read_footprint(),
            ),
            (
                "queue_bytes",
                "What requests hold outside the caches.",
                self._queue_memory.used_bytes,
            ),
        ):
            yield GaugeMetricFamily(f"launch_{name}", help_text, value)
        gauge = partial(self._family, GaugeMetricFamily)
        counter = partial(self._family, CounterMetricFamily)
        for name, (help_text, field) in _GAUGES.items():
            yield gauge(name, help_text, partial(_stat, field))
        yield gauge(
            "waiting_requests", "Requests in the queue.", lambda model: model.engine_client.waiting
        )
        for name, help_text in _COUNTS.items():
            yield counter(name, help_text, partial(_count, name))
        yield counter(
            "engine_restarts", "Engine restarts.", lambda model: model.engine_client.restarts
        )
        clears = CounterMetricFamily(
            "launch_cache_clears", "Buffer cache clears.", labels=[*self._labels, "cause"]
        )
        for model in self._models:
            for cause in ("interval", "memory", "emergency"):
                clears.add_metric(
                    [*self._values(model), cause], model.engine_client.stats.clears[cause]
                )
        yield clears
        gauge = partial(gauge, named=True)
        counter = partial(counter, named=True)
        yield gauge(
            "model_loaded", "1 while its engine is ready.", lambda model: model.engine_client.ready
        )
        yield gauge(
            "model_share_bytes", "Its part of the budget.", lambda model: model.plan.budget.bytes
        )
        yield gauge(
            "model_footprint_bytes", "What it uses of that.", partial(_stat, "footprint_bytes")
        )
        yield counter(
            "model_loads", "Engines that became ready.", lambda model: model.engine_client.loads
        )
        yield counter(
            "model_failures", "Times that it could not be kept up.", lambda model: model.failures
        )

    def _family(
        self,
        kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
        name: str,
        help_text: str,
        read: Callable[[ServedModel], float],
        named: bool = False,
    ) -> Metric:
        """Return a metric with one value for each model. `named` labels even a single model."""
        family = kind(f"launch_{name}", help_text, labels=["model"] if named else self._labels)
        for model in self._models:
            family.add_metric([model.name] if named else self._values(model), read(model))
        return family

    def _values(self, model: ServedModel | None) -> list[str]:
        return [model.name if model else "" for _ in self._labels]


def _stat(field: str, model: ServedModel) -> int:
    return int(getattr(model.engine_client.stats, field))


def _count(name: str, model: ServedModel) -> int:
    return model.engine_client.stats.counts[name]
