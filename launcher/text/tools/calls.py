"""Where a tool format's parser puts the calls that it reads."""

import secrets
from collections.abc import Mapping

from launcher.text.parsing.events import Arguments, CallBegun, CallEnded, Event
from launcher.text.parsing.reader import Malformed
from launcher.text.tools.names import ToolNames
from launcher.text.tools.signatures import ANY_VALUE, Signature
from launcher.text.tools.values import to_json


class Calls:
    """The braces of the arguments are written here, the last only once the call is complete.

    `held` says that a grammar wrote the text. A parser must then repair nothing, since what looks
    like a slip is part of a string.
    """

    def __init__(
        self,
        tools: Mapping[str, Signature],
        limit: int | None,
        events: list[Event],
        held: bool = False,
    ) -> None:
        self.tools = tools
        self.names = ToolNames(tools)
        self.events = events
        self.held = held
        self.complete = 0
        self.is_open = False
        self.any_name = False  # a wrong name is the client's to report, unless this may be prose
        self.resume_at = 0  # where the text goes on if the next call is malformed
        self._limit = limit
        self._begun = 0

    @property
    def is_full(self) -> bool:
        return self.room == 0

    @property
    def room(self) -> int | None:
        return None if self._limit is None else self._limit - self.complete

    def resolve(self, name: str) -> str:
        """Return the name to deliver for one that the model wrote, or raise Malformed."""
        offered = self.names.resolve(name)
        if offered is None and not (self.any_name and name and name.isprintable()):
            raise Malformed
        return name if offered is None else offered

    def begin(self, name: str, own_id: str = "") -> Signature:
        """`own_id` is one that the model wrote. It ends ours, so that a history can show it."""
        name = self.resolve(name)
        call_id = "_".join(filter(None, ["call", secrets.token_hex(12), own_id]))
        self.events += [CallBegun(self._begun, call_id, name), Arguments("{")]
        self._begun += 1
        self.is_open = True
        return self.tools.get(name, ANY_VALUE)

    def write(self, text: str) -> None:
        self.events.append(Arguments(text))

    def write_whole(self, arguments: str) -> None:
        """Write all arguments from the text of an object, or raise Malformed."""
        text = to_json(arguments or "{}")
        if not text.startswith("{"):
            raise Malformed
        self.write(text[1:-1])

    def end(self) -> None:
        self.events += [Arguments("}"), CallEnded()]
        self.complete += 1
        self.is_open = False

    def abandon(self) -> bool:
        """Whether a call was open."""
        was_open, self.is_open = self.is_open, False
        self.events += [CallEnded(complete=False)] if was_open else []
        return was_open

    def draft(self) -> "Calls":
        """Return a place for the next calls, which reach the client only through `take`."""
        draft = Calls(self.tools, None, [], self.held)
        draft.names = self.names
        draft._begun = self._begun
        return draft

    def take(self, draft: "Calls") -> None:
        """Deliver a draft's calls, as many as there is room for."""
        for event in draft.events:
            if self.is_full:
                break
            self.events.append(event)
            self.complete += event == CallEnded()
        self._begun = draft._begun
