"""The tokenizer's routes, in the shape that vLLM gave them and lm-eval expects."""

from abc import abstractmethod
from typing import ClassVar

from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt
from server.api.common.bodies import Refusals, RequestModel, TokenIds, unpack
from server.api.common.encoding import Json
from server.api.common.errors import invalid

_LEAST_LIMIT = 16_384  # clients tokenize a text that is over the context, in order to cut it


class QueryBody(RequestModel):
    """A body that the tokenizer answers alone."""

    model: str = ""

    @abstractmethod
    def answer(self, codec: Processor, context: int) -> Json: ...


class TokenizeBody(QueryBody):
    refused: ClassVar[Refusals] = {
        "messages": ("`messages` here (use /v1/messages/count_tokens)", []),
        "return_token_strs": ("`return_token_strs`", [False]),
    }

    prompt: str
    add_special_tokens: bool = True

    def answer(self, codec: Processor, context: int) -> Json:
        try:
            tokens = codec.encode(self.prompt, max(context, _LEAST_LIMIT), self.add_special_tokens)
        except BadPrompt as error:
            raise invalid(f"{error} Send it in pieces.", "prompt") from None
        return {"tokens": tokens, "count": len(tokens), "max_model_len": context}


class DetokenizeBody(QueryBody):
    refused: ClassVar[Refusals] = {"skip_special_tokens": ("`skip_special_tokens`", [False])}
    ids_field = "tokens"

    tokens: TokenIds

    def answer(self, codec: Processor, context: int) -> Json:
        try:
            tokens = unpack(self.tokens, max(context, _LEAST_LIMIT))
            return {"prompt": codec.decode(codec.checked(tokens)) if tokens else ""}
        except BadPrompt as error:
            raise invalid(str(error), "tokens") from None


def describe_tokenizer(codec: Processor) -> Json:
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {name: getattr(codec.tokenizer, name) for name in names}
