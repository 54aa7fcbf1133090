"""Where a tool format's parser puts the calls that it reads."""

import json
import secrets
from collections.abc import Mapping

from launcher.text.events import Arguments, CallBegun, CallEnded, Event
from launcher.text.reader import Malformed
from launcher.text.tools.signatures import Signature


class Calls:
    """The braces of the arguments are written here, the last only once the call is complete."""

    def __init__(self, tools: Mapping[str, Signature], limit: int | None, events: list[Event]):
        self.tools, self.events = tools, events
        self.complete = 0
        self.any_name = False  # a wrong name is the client's to report, unless this may be prose
        self.resume_at = 0  # where the text goes on if the next call is malformed
        self._limit, self._begun, self.is_open = limit, 0, False

    @property
    def is_full(self) -> bool:
        return self.room == 0

    @property
    def room(self) -> int | None:
        return None if self._limit is None else self._limit - self.complete

    def begin(self, name: str, own_id: str = "") -> Signature:
        """`own_id` is one that the model wrote. It ends ours, so that a history can show it."""
        if name not in self.tools and not self.any_name:
            raise Malformed
        call_id = "_".join(filter(None, ["call", secrets.token_hex(12), own_id]))
        self.events += [CallBegun(self._begun, call_id, name), Arguments("{")]
        self._begun, self.is_open = self._begun + 1, True
        return self.tools.get(name, {})

    def write(self, text: str) -> None:
        self.events.append(Arguments(text))

    def write_whole(self, arguments: object) -> None:
        """Takes an object, or the JSON of one."""
        try:
            while isinstance(arguments, str):
                arguments = json.loads(arguments or "{}")
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, RecursionError):
            raise Malformed from None
        if not isinstance(arguments, dict):
            raise Malformed
        self.write(text[1:-1].encode(errors="backslashreplace").decode())

    def end(self) -> None:
        self.events += [Arguments("}"), CallEnded()]
        self.complete, self.is_open = self.complete + 1, False

    def abandon(self) -> bool:
        """Whether a call was open."""
        was_open, self.is_open = self.is_open, False
        self.events += [CallEnded(complete=False)] if was_open else []
        return was_open

    def take(self, other: "Calls") -> None:
        self.events += other.events
        self.complete += other.complete
