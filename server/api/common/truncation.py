"""`truncation: "auto"`: dropping the oldest messages of a history that the context cannot hold."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.text.conversation import Conversation, Message
from launcher.text.processor import Processor
from launcher.text.prompt import Prompt, PromptTooLong
from server.api.common.transcript import turn_starts

_ANSWER_SHARE = 8  # a truncated prompt leaves up to this fraction of the context to the answer


def encode_truncated(
    conversation: Conversation, codec: Processor, context: int, max_tokens: int | None
) -> Prompt:
    """Encode the most recent messages that fit.

    The opening instructions and the user's newest message always stay, and a call is dropped
    together with its results. Raises PromptTooLong if even the shortest history does not fit.
    """
    try:
        return codec.encode_chat(conversation, context - 1)
    except PromptTooLong:
        pass
    answer_tokens = max(min(max_tokens or context, context // _ANSWER_SHARE), 1)
    messages = conversation.messages
    cuts = _cuts(messages)

    def encode(cut: int, limit: int) -> Prompt:
        return codec.encode_chat(replace(conversation, messages=_from(messages, cut)), limit)

    prompt = None
    low = 0
    high = len(cuts)
    while low < high:
        middle = (low + high) // 2
        try:
            prompt = encode(cuts[middle], context - answer_tokens)
            high = middle
        except PromptTooLong:
            low = middle + 1
    return prompt or encode(cuts[-1] if cuts else 0, context)


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Return the indexes at which a history may begin, in rising order."""
    loop = range(_newest_user(messages) + 1, len(messages))
    steps = [i for i in loop if messages[i].role == "assistant" != messages[i - 1].role]
    return [*turn_starts(messages), *steps]


def _from(messages: Sequence[Message], cut: int) -> list[Message]:
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), 0)
    newest_user = _newest_user(messages)
    return [
        message
        for index, message in enumerate(messages)
        if index < opening or index == newest_user or index >= cut
    ]


def _newest_user(messages: Sequence[Message]) -> int:
    return max(turn_starts(messages), default=-1)
