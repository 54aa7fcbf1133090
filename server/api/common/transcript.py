"""Collecting a history's messages, by the rules that all three chat protocols share."""

import re
from collections.abc import Sequence
from dataclasses import replace

from launcher.text.conversation import Message
from server.api.common.content import IMAGE_TYPES, PICTURE, text_of, unreadable_part
from server.api.common.encoding import Json
from server.api.common.errors import ApiError

# Claude Code's first system block. Its checksum changes, which would defeat the prompt cache.
# A proxy may have joined it to the next block, so it ends with its last `name=value;`.
_BILLING_HEADER = re.compile(
    r"\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*;)++(?: *[\w-]+=\S*)?|.*)\s*"
)

Content = str | Sequence[Json]


class NoVision(ApiError):
    """The user has sent an image to a model that reads only text."""


class Transcript:
    """Collects a history's messages, and refuses unreadable media only in the newest user message.

    There the user can still remove it. Media anywhere else is replaced by a note, because the
    client would send it again with every request, and a refusal would end the conversation.
    """

    def __init__(self, param: str) -> None:
        self._param = param
        self._messages: list[Message] = []
        self._after_result = False
        self._attachment: Json | None = None  # the user's newest unreadable part
        self._num_replies_since_attachment = 0

    @property
    def ends_with_text(self) -> bool:
        """Whether the last message is the assistant's, and holds no call."""
        last = self._messages[-1] if self._messages else None
        return bool(last and last.role == "assistant" and not last.calls)

    def add(self, message: Message) -> None:
        self._messages.append(message)
        if message.role == "assistant":
            self._after_result = False
            self._num_replies_since_attachment += 1
        elif message.role != "system":
            self._after_result = message.role == "tool" or message.reminder
            self._attachment = None

    def add_user(
        self, content: Content, between: str = "", name: str = "", beside_result: bool = False
    ) -> None:
        """Add a user message. Media right after a tool result counts as that tool's output.

        Agents send it that way where their protocol allows no image in a result. `between`
        separates the content's parts.
        """
        parts = () if isinstance(content, str) else content
        attachment = unreadable_part(parts)
        has_media = attachment or any(part["type"] == PICTURE for part in parts)
        reminder = beside_result or bool(has_media and self._after_result)
        self.add(Message("user", text_of(content, between), name=name, reminder=reminder))
        if not reminder:
            self._attachment = attachment
            self._num_replies_since_attachment = 0

    def add_system(self, content: Content, between: str = "", name: str = "") -> None:
        """Add a system message, without Claude Code's billing header."""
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
        """Return the messages, or refuse media that the model has not yet replied to.

        With `continue_last`, the last assistant message is unfinished and does not count as a
        reply.
        """
        num_unfinished = 1 if continue_last else 0
        if self._attachment and self._num_replies_since_attachment <= num_unfinished:
            raise _refusal(self._attachment, self._param)
        return self._messages


def _refusal(part: Json, param: str) -> ApiError:
    """Return the error for a part. On its first four words, Claude Code removes the attachment."""
    kind = part["type"]
    if kind == PICTURE:
        return ApiError(400, "invalid_image", f"Could not process image: {part['fault']}", param)
    what = "PDF" if kind == "document" else kind[:40]
    if kind in IMAGE_TYPES:
        cause = "holds images, and this model can read only text. Leave them out."
        return NoVision(
            400, "unsupported", f"Could not process {what}: the newest message {cause}", param
        )
    cause = "holds audio, video or a binary file, which this server cannot read. Leave it out."
    return ApiError(
        400, "unsupported", f"Could not process {what}: the newest message {cause}", param
    )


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
