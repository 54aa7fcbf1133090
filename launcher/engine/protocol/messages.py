"""What the server and the engine process say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import EngineOutput, Request
from launcher.engine.protocol.stats import EngineStats
from launcher.text.grammar.vocabulary import Vocabulary


@dataclass(frozen=True)
class Start:
    """The first message. The answer is a Readback, or a LaunchError."""

    config: EngineConfig
    folders: list[Path]
    vocabulary: Vocabulary | None  # a rank above 0 samples nothing
    overhead_bytes: int | None = None  # as an earlier engine measured it, before any request
    server_excess_bytes: int = 0  # what a server of several models takes above its estimate
    label: str = ""  # begins each line of the log


@dataclass(frozen=True)
class Submit:
    """Requests that travel together go on sharing their prompts and biases when they arrive."""

    requests: Sequence[Request]


@dataclass(frozen=True)
class Cancel:
    request_id: int


@dataclass(frozen=True)
class Stop:
    """The last message. The engine answers with one when it has nothing left to save."""


@dataclass(frozen=True)
class Waiting:
    """What keeps a cluster from starting. It is empty once every rank is there."""

    reason: str


class Update(NamedTuple):
    """An empty one shows that the engine is alive."""

    outputs: Sequence[EngineOutput] = ()
    started: Sequence[int] = ()  # requests that would be lost with this process
    stats: EngineStats | None = None
    taken: int = 0  # how many messages the engine has acted on since its last update
