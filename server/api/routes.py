"""The URL path of each protocol. QUERYING paths need only the tokenizer."""

from launcher.memory.pooling_spec import Task
from server.api import chat, completions, messages, pooling, responses, tokenizer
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
POOLING: dict[str, type[pooling.PoolingBody]] = {
    "/v1/embeddings": pooling.EmbeddingBody,
    "/v1/rerank": pooling.RerankBody,
    "/v2/rerank": pooling.RerankBody,  # where Cohere's ClientV2 sends the same fields
}
QUERYING: dict[str, type[tokenizer.QueryBody]] = {
    "/v1/messages/count_tokens": messages.CountBody,
    "/tokenize": tokenizer.TokenizeBody,
    "/detokenize": tokenizer.DetokenizeBody,
}


def paths_for(task: Task) -> list[str]:
    """Return the paths that run a model with this task."""
    return [path for path, body_type in POOLING.items() if body_type.task == task] or [*GENERATING]


def error_body(error: ApiError, path: str) -> Json:
    """Return an error's JSON in the shape of the protocol at `path`."""
    return messages.error_body(error) if "/messages" in path else error.body


def media_bytes(path: str) -> int:
    """Return how many bytes of media a body may carry beyond server.max_body. Only chats may."""
    body_type = GENERATING.get(path) or QUERYING.get(path)
    is_chat = body_type and issubclass(body_type, ConversationBody | tokenizer.TokenizeBody)
    return MAX_MEDIA_BYTES if is_chat else 0
