"""The messages between the server and the engine process."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import EngineOutput, Request
from launcher.engine.protocol.stats import EngineInfo, EngineStats
from launcher.text.grammar.vocabulary import Vocabulary


@dataclass(frozen=True)
class Start:
    """The server's first message. The engine replies with an `EngineInfo` or a `LaunchError`."""

    config: EngineConfig
    folders: list[Path]  # the model's, then the draft model's if there is one
    vocabulary: Vocabulary | None  # for grammars; None where nothing is sampled
    overhead_bytes: int | None = None  # as an earlier engine measured it, before any request
    earlier: EngineInfo | None = None  # of an engine whose checks and measurements still hold
    server_excess_bytes: int = 0  # what a server of several models takes above its estimate
    label: str = ""  # a prefix for each line of the log


@dataclass(frozen=True)
class Submit:
    """Adds requests. Those in one message still share their prompts and biases once unpickled."""

    requests: Sequence[Request]


@dataclass(frozen=True)
class Cancel:
    """Stops a request, whether it is waiting or running."""

    request_id: int


@dataclass(frozen=True)
class Lend:
    """Sets what the prompt cache may hold beyond the budget, in memory that other models leave.

    The engine is within the new amount by the time that it reports the message as taken.
    """

    loan_bytes: int


@dataclass(frozen=True)
class Stop:
    """The server's last message. The engine replies with a `Stop` once its cache is saved."""


@dataclass(frozen=True)
class Waiting:
    """Tells the server why a cluster has not started. `reason` is empty once all ranks are up."""

    reason: str


class Update(NamedTuple):
    """The engine's report of its progress. An empty one is a heartbeat."""

    outputs: Sequence[EngineOutput] = ()
    started: Sequence[int] = ()  # ids of requests that now run, and would be lost in a crash
    stats: EngineStats | None = None
    taken: int = 0  # how many messages the engine has acted on since its last update
