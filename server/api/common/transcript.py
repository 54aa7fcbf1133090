"""Collecting a history's messages, by the rules that all three chat protocols share."""

import re
from collections.abc import Sequence
from dataclasses import replace

from launcher.text.conversation import Message
from server.api.common.content import text_of, unreadable_type
from server.api.common.encoding import Json
from server.api.common.errors import ApiError

# Claude Code's first system block. Its checksum changes, which would defeat the prompt cache.
# A proxy may have joined it to the next block, so it ends with its last `name=value;`.
_BILLING_HEADER = re.compile(
    r"\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*;)++(?: *[\w-]+=\S*)?|.*)\s*"
)

Content = str | Sequence[Json]


class Transcript:
    """Media is refused only where the user has just attached it, and can still take it back.

    Anywhere else the client would send it again with every request, and the session would be lost.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._messages: list[Message] = []
        self._after_result = False
        self._attachment: str | None = None  # the type of the user's newest unreadable part
        self._answers_since_attachment = 0

    @property
    def ends_with_text(self) -> bool:
        """Whether the last message is the assistant's, and holds no call."""
        last = self._messages[-1] if self._messages else None
        return bool(last and last.role == "assistant" and not last.calls)

    def add(self, message: Message) -> None:
        self._messages.append(message)
        if message.role == "assistant":
            self._after_result = False
            self._answers_since_attachment += 1
        elif message.role != "system":
            self._after_result = message.role == "tool" or message.reminder
            self._attachment = None

    def add_user(
        self, content: Content, between: str = "", name: str = "", beside_result: bool = False
    ) -> None:
        """Add a user's message. Media right after a tool's result counts as that tool's.

        Agents send it so where their protocol has no image in a result.
        """
        attachment = None if isinstance(content, str) else unreadable_type(content)
        reminder = beside_result or bool(attachment and self._after_result)
        self.add(Message("user", text_of(content, between), name=name, reminder=reminder))
        if not reminder:
            self._attachment = attachment
            self._answers_since_attachment = 0

    def add_system(self, content: Content, between: str = "", name: str = "") -> None:
        """Add instructions, without the client's metadata."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        kept = []
        for part in parts:
            text = part.get("text")
            header = _BILLING_HEADER.match(text) if isinstance(text, str) else None
            if not header:
                kept.append(part)
            elif rest := header.string[header.end() :]:
                kept.append({"type": "text", "text": rest})
        if kept or not parts:
            self.add(Message("system", text_of(kept, between), name=name))

    def finish(self, continue_last: bool = False) -> list[Message]:
        """Return the messages. With `continue_last`, the last one is no answer yet."""
        if self._attachment and self._answers_since_attachment <= continue_last:
            what = "PDF" if self._attachment == "document" else self._attachment[:40]
            message = (
                # On the first four words, Claude Code takes the attachment out of its history.
                f"Could not process {what}: the newest message holds images, audio or files, and "
                "this model can read only text. Leave them out."
            )
            raise ApiError(400, "unsupported", message, self._param)
        return self._messages


def turn_starts(messages: Sequence[Message]) -> list[int]:
    """Return the indexes of the messages that the user wrote."""
    return [
        index
        for index, message in enumerate(messages)
        if message.role == "user" and not message.reminder
    ]


def without_old_reasoning(messages: Sequence[Message], kept_turns: int) -> list[Message]:
    """Drop the reasoning of all but the last `kept_turns` turns."""
    starts = [0, *turn_starts(messages), len(messages)]
    first_kept = starts[max(len(starts) - 1 - kept_turns, 0)]
    older = [replace(message, reasoning="") for message in messages[:first_kept]]
    return [*older, *messages[first_kept:]]
