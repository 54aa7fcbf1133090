"""Gathering an answer that is not streamed, in little memory.

Log-probabilities take a kilobyte or more for each token, so they wait on disk, already as JSON.
"""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import IO

from server.formats import Json

_PIECE = 16 * 1024
_TEXTS = ("text", "content", "reasoning", "reasoning_content")


class Whole(ExitStack):
    """Folds the chunks of a stream into the choices of one response."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: dict[int, Json] = {}
        self._spools: dict[str, IO[str]] = {}  # by the marker that stands in for each list
        self._marker = secrets.token_hex(16)

    def add(self, chunk: Json) -> None:
        choice = self._choices.setdefault(
            chunk["index"], {"index": chunk["index"], "logprobs": None}
        )
        choice["finish_reason"] = chunk["finish_reason"]
        target = choice.setdefault("message", {}) if "delta" in chunk else choice
        for name, value in chunk.get("delta", chunk).items():
            if name in _TEXTS:
                target[name] = target.get(name, "") + value
            elif name == "role":
                target[name] = value
            elif name == "tool_calls":
                calls = [{k: v for k, v in call.items() if k != "index"} for call in value]
                target[name] = target.get(name, []) + calls
        if chunk["finish_reason"] and "tool_calls" in target and not target["content"].strip():
            target["content"] = None
        for name, entries in (chunk["logprobs"] or {}).items():
            lists = choice["logprobs"] = choice["logprobs"] or {}
            if name not in lists:
                lists[name] = entries and self._new_spool()
            if entries:
                spool = self._spools[lists[name]]
                spool.write("," * bool(spool.tell()) + json.dumps(entries)[1:-1])

    def pieces(self, frame: Json) -> Iterator[str]:
        """The body, with the choices put into `frame`."""
        choices = [self._choices[index] for index in sorted(self._choices)]
        for part in re.split(f'"({self._marker}[0-9]+)"', json.dumps(frame | {"choices": choices})):
            if spool := self._spools.get(part):
                spool.seek(0)
                yield "["
                yield from iter(partial(spool.read, _PIECE), "")
                yield "]"
            else:
                yield part

    def _new_spool(self) -> str:
        marker = f"{self._marker}{len(self._spools)}"
        self._spools[marker] = self.enter_context(SpooledTemporaryFile(_PIECE, "w+"))  # noqa: SIM115
        return marker
