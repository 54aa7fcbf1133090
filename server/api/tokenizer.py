"""The tokenizer's routes, in the shape that vLLM gave them and lm-eval expects."""

from abc import abstractmethod
from typing import ClassVar

from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt
from server.api.common.bodies import Refusals, RequestModel, TokenIds, unpack
from server.api.common.encoding import Json
from server.api.common.errors import invalid

# Clients tokenize a text that is longer than the context, in order to truncate it.
_MIN_TOKEN_LIMIT = 16_384


class QueryBody(RequestModel):
    """A request that needs only the tokenizer, and not the engine."""

    model: str = ""

    @abstractmethod
    def answer(self, processor: Processor, max_model_len: int) -> Json:
        """Return the response's JSON. Raise ApiError for a bad request."""


class TokenizeBody(QueryBody):
    """The request body of POST /tokenize."""

    refused: ClassVar[Refusals] = {
        "messages": ("`messages` here (use /v1/messages/count_tokens)", []),
        "return_token_strs": ("`return_token_strs`", [False]),
    }

    prompt: str
    add_special_tokens: bool = True

    def answer(self, processor: Processor, max_model_len: int) -> Json:
        try:
            tokens = processor.encode(
                self.prompt, max(max_model_len, _MIN_TOKEN_LIMIT), self.add_special_tokens
            )
        except BadPrompt as error:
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
