"""The result format of `bench`, `tune` and `soak`.

The field names of Round, Run and Workload are keys in the stored JSON, and must not change.
"""

import json
import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from launcher import __version__, atomic
from launcher.hardware.gauge import Reading
from launcher.planning.plan import Plan
from launcher.reports.explain import explain
from launcher.settings.declarations import MASK, SECRETS
from launcher.tuning.workloads import Workload

SCHEMA = 1

_SECRET_FLAGS = {secret.flag for secret in SECRETS}


@dataclass
class Sample:
    """The timing of one request. `outcome` is ok, cancelled, refused or lost."""

    began: float
    arrivals: list[float] = field(default_factory=list)  # when each token arrived
    tokens: int = 0
    prompt_tokens: int = 0
    outcome: str = "lost"
    detail: str = ""


@dataclass(frozen=True)
class Round:
    """The statistics of one burst of requests."""

    seconds: float
    tokens: int
    tokens_per_second: float
    request_tokens_per_second: float | None = None
    first_token_p50_seconds: float | None = None
    first_token_p95_seconds: float | None = None
    inter_token_p50_seconds: float | None = None
    inter_token_p95_seconds: float | None = None
    inter_token_max_seconds: float | None = None
    failures: int = 0
    peak_footprint_bytes: int | None = None
    peak_rss_bytes: int | None = None
    min_available_bytes: int | None = None

    @classmethod
    def of(cls, samples: Sequence[Sample], seconds: float, worst: Reading | None) -> "Round":
        """Compute a round from its samples. `worst` has the worst memory readings meanwhile."""
        served = [sample for sample in samples if sample.arrivals]
        first_token_seconds = [sample.arrivals[0] - sample.began for sample in served]
        gaps = [gap for sample in served for gap in np.diff(sample.arrivals)]
        rates = [sample.tokens / (sample.arrivals[-1] - sample.began) for sample in served]
        num_tokens = sum(sample.tokens for sample in samples)
        return cls(
            seconds=seconds,
            tokens=num_tokens,
            tokens_per_second=num_tokens / seconds,
            request_tokens_per_second=_percentile(rates, 50),
            first_token_p50_seconds=_percentile(first_token_seconds, 50),
            first_token_p95_seconds=_percentile(first_token_seconds, 95),
            inter_token_p50_seconds=_percentile(gaps, 50),
            inter_token_p95_seconds=_percentile(gaps, 95),
            inter_token_max_seconds=_percentile(gaps, 100),
            failures=sum(sample.outcome in ("refused", "lost") for sample in samples),
            peak_footprint_bytes=worst.footprint_bytes if worst else None,
            peak_rss_bytes=worst.rss_bytes if worst else None,
            min_available_bytes=worst.available_bytes if worst else None,
        )


@dataclass
class Run:
    """The rounds of one server, or of one set of values, on one workload."""

    label: str
    workload: Workload
    settings: dict[str, Any] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    note: str = ""

    @property
    def summary(self) -> dict[str, Any]:
        """Each figure's median over the rounds. Memory takes the worst, and failures the sum."""
        summary: dict[str, Any] = {}
        for name in Round.__dataclass_fields__:
            figures = (getattr(measured, name) for measured in self.rounds)
            values = [value for value in figures if value is not None]
            first_word = name.split("_")[0]
            combine: Any = {"failures": sum, "peak": max, "min": min}.get(first_word, median)
            summary[name] = combine(values) if values else None
        rates = [measured.tokens_per_second for measured in self.rounds]
        return summary | {"tokens_per_second_range": [min(rates), max(rates)] if rates else None}


@dataclass
class Result:
    """Everything that one command measured. `kind` is bench, tune or soak."""

    kind: str
    plan: Plan | None  # None when another server was measured
    runs: list[Run] = field(default_factory=list)
    memory: list[dict[str, Any]] = field(default_factory=list)  # readings over time
    details: dict[str, Any] = field(default_factory=dict)  # specific to `kind`
    secret: str | None = field(default=None, repr=False)  # the API key to mask, if there is no plan

    def document(self) -> dict[str, Any]:
        """Return the result as a JSON document."""
        plan = explain(self.plan) if self.plan else None
        return {
            "schema": SCHEMA,
            "kind": self.kind,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "command": command_line(
                self.plan.settings.server.api_key if self.plan else self.secret
            ),
            "versions": versions(),
            "hardware": plan and plan["hardware"],
            "plan": plan,
            "runs": [asdict(run) | {"summary": run.summary} for run in self.runs],
            "memory": self.memory,
            "details": self.details,
        }

    def write(self, path: Path) -> None:
        atomic.write_text(path, json.dumps(self.document(), indent=1) + "\n")


def command_line(secret: str | None) -> str:
    """Return this process's command line, with `secret` and the values of secret flags masked."""
    words = []
    follows_secret_flag = False
    for word in sys.argv[1:]:
        flag, equals, _ = word.partition("=")
        masked = f"{flag}={MASK}" if equals and flag in _SECRET_FLAGS else word
        words.append(MASK if follows_secret_flag or word == secret else masked)
        follows_secret_flag = word in _SECRET_FLAGS
    return shlex.join(["launch", *words])


def versions() -> dict[str, str]:
    installed = {name: metadata.version(name) for name in ("mlx", "mlx-lm")}
    return {"mlx-launcher": __version__, **installed, "python": platform.python_version()}


def _percentile(values: Sequence[float], percent: int) -> float | None:
    return float(np.percentile(values, percent)) if values else None
