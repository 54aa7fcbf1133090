"""The path of each protocol."""

from server.api import chat, completions, messages, responses, tokenizer
from server.api.encoding import Json
from server.api.errors import ApiError
from server.api.options import GenerationBody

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
