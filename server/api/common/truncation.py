"""`truncation: "auto"`: dropping the oldest messages of a history that the context cannot hold."""

from collections.abc import Sequence
from dataclasses import replace

from launcher.text.conversation import Conversation, Message
from launcher.text.processor import Processor
from launcher.text.prompt import Prompt, PromptTooLong
from server.api.common.transcript import turn_starts

# A truncated prompt leaves up to one part in this many of the context for the completion.
_COMPLETION_SHARE = 8


def encode_truncated(
    conversation: Conversation, processor: Processor, max_model_len: int, max_tokens: int | None
) -> Prompt:
    """Encode the most recent messages that fit.

    The opening instructions and the user's newest message always stay, and a call is dropped
    together with its results. Raises PromptTooLong if even the shortest history does not fit.
    """
    try:
        return processor.encode_chat(conversation, max_model_len - 1)
    except PromptTooLong:
        pass
    num_completion_tokens = max(
        min(max_tokens or max_model_len, max_model_len // _COMPLETION_SHARE), 1
    )
    messages = conversation.messages
    cuts = _cuts(messages)

    def encode(cut: int, limit: int) -> Prompt:
        return processor.encode_chat(
            replace(conversation, messages=_messages_from(messages, cut)), limit
        )

    prompt = None
    low = 0
    high = len(cuts)
    while low < high:
        middle = (low + high) // 2
        try:
            prompt = encode(cuts[middle], max_model_len - num_completion_tokens)
            high = middle
        except PromptTooLong:
            low = middle + 1
    return prompt or encode(cuts[-1] if cuts else 0, max_model_len)


def _cuts(messages: Sequence[Message]) -> list[int]:
    """Return the indexes at which a history may begin, in rising order."""
    loop = range(_newest_user(messages) + 1, len(messages))
    steps = [
        index
        for index in loop
        if messages[index].role == "assistant" and messages[index - 1].role != "assistant"
    ]
    return [*turn_starts(messages), *steps]


def _messages_from(messages: Sequence[Message], cut: int) -> list[Message]:
    """Return the messages from `cut` on, with the system prompt and the newest user message."""
    num_instructions = next(
        (index for index, message in enumerate(messages) if message.role != "system"), 0
    )
    newest_user = _newest_user(messages)
    return [
        message
        for index, message in enumerate(messages)
        if index < num_instructions or index == newest_user or index >= cut
    ]


def _newest_user(messages: Sequence[Message]) -> int:
    return max(turn_starts(messages), default=-1)
