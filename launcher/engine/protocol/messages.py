"""What the server and the engine process say to each other, as length-prefixed pickles."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from launcher.engine.protocol.request import Output
from launcher.engine.protocol.stats import Stats
from launcher.planning.plan import Plan

LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Start:
    """The first message. The answer is a Readback, or a LaunchError."""

    plan: Plan
    folders: list[Path]


@dataclass(frozen=True)
class Cancel:
    request_id: int


class Update(NamedTuple):
    """An empty one shows that the engine is alive."""

    outputs: Sequence[Output] = ()
    started: Sequence[int] = ()  # requests that would be lost with this process
    stats: Stats | None = None


def frame(message: object) -> bytes:
    data = pickle.dumps(message)
    return LENGTH.pack(len(data)) + data
