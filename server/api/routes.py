"""The path of each protocol."""

from server.api import chat, completions, messages, responses, tokenizer
from server.api.common.encoding import Json
from server.api.common.errors import ApiError
from server.api.common.media import MAX_MEDIA_BYTES
from server.api.common.options import ConversationBody, GenerationBody

GENERATING: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": chat.ChatBody,
    "/v1/completions": completions.CompletionBody,
    "/v1/responses": responses.ResponseBody,
    "/v1/messages": messages.MessagesBody,
}
QUERYING: dict[str, type[tokenizer.QueryBody]] = {
    "/v1/messages/count_tokens": messages.CountBody,
    "/tokenize": tokenizer.TokenizeBody,
    "/detokenize": tokenizer.DetokenizeBody,
}


def error_body(error: ApiError, path: str) -> Json:
    return messages.error_body(error) if "/messages" in path else error.body


def media_bytes(path: str) -> int:
    """Return how much media a body may carry beyond server.max_body. Only a history holds any."""
    kind = GENERATING.get(path) or QUERYING.get(path)
    return MAX_MEDIA_BYTES if kind and issubclass(kind, ConversationBody) else 0
