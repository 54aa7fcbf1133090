"""The tokenizer's routes, in the shape that vLLM gave them and lm-eval expects."""

from abc import abstractmethod
from typing import Any, ClassVar, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt
from server.api.chat import ChatBody
from server.api.common.bodies import Refusals, RoutedBody, TokenIds, unpack, validate
from server.api.common.encoding import Json
from server.api.common.errors import invalid

# Clients tokenize a text that is longer than the context, in order to truncate it.
_MIN_TOKEN_LIMIT = 16_384


class QueryBody(RoutedBody):
    """A request that needs only the tokenizer, and not the engine."""

    @abstractmethod
    def answer(self, processor: Processor, max_model_len: int) -> Json:
        """Return the response's JSON. Raise ApiError for a bad request."""


class TokenizeBody(QueryBody):
    """The request body of POST /tokenize: a `prompt`, or the fields of a chat completion."""

    refused: ClassVar[Refusals] = {
        "return_token_strs": ("`return_token_strs`", [False]),
    }

    prompt: str
    add_special_tokens: bool = True
    _chat: ChatBody | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _read_chat(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(data, dict) or data.get("messages") is None:
            return handler(data)
        if data.get("prompt") is not None:
            raise invalid("Send `prompt` or `messages`, and not both.", "messages")
        body = handler(data | {"prompt": ""})
        body._chat = validate(ChatBody, data)
        return body

    def contents(self) -> list[object]:
        return self._chat.contents() if self._chat else []

    def answer(self, processor: Processor, max_model_len: int) -> Json:
        limit = max(max_model_len, _MIN_TOKEN_LIMIT)
        chat = self._chat
        try:
            if chat:
                tokens = processor.encode_chat(chat.conversation(), limit).tokens.tolist()
            else:
                tokens = processor.encode(self.prompt, limit, self.add_special_tokens)
        except BadPrompt as error:
            if chat:
                raise invalid(str(error), chat.param(error.field)) from None
            raise invalid(f"{error} Send it in pieces.", "prompt") from None
        return {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}


class DetokenizeBody(QueryBody):
    """The request body of POST /detokenize."""

    refused: ClassVar[Refusals] = {"skip_special_tokens": ("`skip_special_tokens`", [False])}
    ids_field = "tokens"

    tokens: TokenIds

    def answer(self, processor: Processor, max_model_len: int) -> Json:
        try:
            tokens = unpack(self.tokens, max(max_model_len, _MIN_TOKEN_LIMIT))
            return {"prompt": processor.decode(processor.checked_tokens(tokens)) if tokens else ""}
        except BadPrompt as error:
            raise invalid(str(error), "tokens") from None


def describe_tokenizer(processor: Processor) -> Json:
    """Return the tokenizer's special tokens and chat template."""
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {name: getattr(processor.tokenizer, name) for name in names}
