"""The collector to which a tool format's parser reports the calls that it reads."""

import secrets
from collections.abc import Mapping

from launcher.text.parsing.events import Arguments, CallBegun, CallEnded, Event
from launcher.text.parsing.reader import Malformed
from launcher.text.tools.names import ToolNames
from launcher.text.tools.signatures import ANY_VALUE, Signature
from launcher.text.tools.values import to_json


class Calls:
    """Turns a parser's `begin`, `write` and `end` into events, and counts the calls.

    This class writes the braces around the arguments. The closing one comes only when the call is
    complete, so an incomplete call is never valid JSON.

    `is_constrained` says that a grammar constrained the text. Its syntax is then valid, so a
    parser must repair nothing: what looks like a stray delimiter is the text of a string argument.
    """

    def __init__(
        self,
        tools: Mapping[str, Signature],
        limit: int | None,
        events: list[Event],
        is_constrained: bool = False,
    ) -> None:
        self.tools = tools
        self.names = ToolNames(tools)
        self.events = events
        self.is_constrained = is_constrained
        self.num_complete = 0
        self.is_open = False
        # True: deliver a call of an unknown tool, so that the client can tell the model its
        # mistake. False where the text may be prose that only looks like a call.
        self.accepts_any_name = False
        self.resume_at = 0  # the text offset that a parser returns to after a malformed call
        self._limit = limit
        self._num_begun = 0

    @property
    def is_full(self) -> bool:
        return self.num_calls_left == 0

    @property
    def num_calls_left(self) -> int | None:
        """How many more calls the request allows, or None if there is no limit."""
        return None if self._limit is None else self._limit - self.num_complete

    def resolve(self, name: str) -> str:
        """Return the name to deliver for one that the model wrote, or raise Malformed."""
        offered = self.names.resolve(name)
        if offered is None and not (self.accepts_any_name and name and name.isprintable()):
            raise Malformed
        return name if offered is None else offered

    def begin(self, name: str, model_call_id: str = "") -> Signature:
        """Begin a call, and return the tool's argument types. Raise Malformed for a bad name.

        `model_call_id` is an id that the model wrote. It becomes the end of our id, so that it can
        be recovered when the client sends the call back.
        """
        name = self.resolve(name)
        call_id = "_".join(filter(None, ["call", secrets.token_hex(12), model_call_id]))
        self.events += [CallBegun(self._num_begun, call_id, name), Arguments("{")]
        self._num_begun += 1
        self.is_open = True
        return self.tools.get(name, ANY_VALUE)

    def write(self, text: str) -> None:
        """Emit the next piece of the arguments' JSON, without the outer braces."""
        self.events.append(Arguments(text))

    def write_arguments(self, arguments: str) -> None:
        """Write all arguments from the text of an object, or raise Malformed."""
        text = to_json(arguments or "{}")
        if not text.startswith("{"):
            raise Malformed
        self.write(text[1:-1])

    def end(self) -> None:
        """End the open call as complete."""
        self.events += [Arguments("}"), CallEnded()]
        self.num_complete += 1
        self.is_open = False

    def abandon(self) -> bool:
        """End the open call as incomplete. Return whether a call was open."""
        was_open = self.is_open
        self.is_open = False
        if was_open:
            self.events.append(CallEnded(complete=False))
        return was_open

    def tentative(self) -> "Calls":
        """Return a collector for the next calls, which reach the client only through `commit`."""
        tentative = Calls(self.tools, None, [], self.is_constrained)
        tentative.names = self.names
        tentative._num_begun = self._num_begun
        return tentative

    def commit(self, tentative: "Calls") -> None:
        """Deliver the calls of a tentative collector, up to the request's limit."""
        for event in tentative.events:
            if self.is_full:
                break
            self.events.append(event)
            if event == CallEnded():
                self.num_complete += 1
        self._num_begun = tentative._num_begun
