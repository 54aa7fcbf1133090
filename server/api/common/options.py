"""What the bodies of all protocols share: how to sample, and when to stop."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, field_validator, model_validator

from launcher.engine.protocol.request import LogitBias, SamplingParams
from launcher.text.conversation import Conversation
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt, Prompt
from server.api.common.bodies import Many, Refusals, RequestModel
from server.api.common.errors import invalid
from server.api.common.foreign_fields import FOREIGN_FIELDS, refuse_penalty_windows, with_our_names
from server.api.common.writer import Writer, WriterContext

MAX_CHOICES = 128

Length = Annotated[int, Field(ge=1, le=2**40)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_RANDOM_SEED = -1
_MAX_BIASES = 4096
_MAX_SALT_CHARACTERS = 256
_SAMPLING_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


class GenerationBody(RequestModel):
    refused: ClassVar[Refusals] = FOREIGN_FIELDS
    params: ClassVar[dict[str, str]] = {}  # its own names for the parts of a Conversation

    model: str = ""
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    max_output_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = Field(
        default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    stop_token_ids: Many[int] = Field(default_factory=list, max_length=32)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = _RANDOM_SEED
    n: Annotated[int, Field(ge=1, le=1)] = 1
    stream: bool = False
    ignore_eos: bool = False
    include_reasoning: bool = True
    cache_salt: Annotated[str, Field(max_length=_MAX_SALT_CHARACTERS)] = ""

    @model_validator(mode="before")
    @classmethod
    def _read_foreign_fields(cls, data: Any) -> Any:
        if isinstance(data, dict):
            data = with_our_names(data)
            refuse_penalty_windows(data)
        return data

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: object) -> object:
        """Count first: pydantic would report a fault for every entry before it counted them."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise invalid(f"logit_bias may have at most {_MAX_BIASES} entries.", "logit_bias")
        return biases

    @abstractmethod
    def prompts(self, codec: Processor, context: int) -> list[Prompt]: ...

    @abstractmethod
    def writer(self) -> Callable[[WriterContext], Writer]:
        """A class or a partial, with plain data only: it outlives the body, and is charged."""

    @property
    def answer_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_output_tokens or self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many to report beside each token; None reports no log-probabilities."""
        return None

    @property
    def scores_prompt(self) -> bool:
        return False

    def param(self, field: str) -> str:
        return self.params.get(field, field)

    def sampling(self, codec: Processor) -> SamplingParams:
        bias = {int(token): value for token, value in self.logit_bias.items()}
        _check_tokens(codec, list(bias), "logit_bias")
        return SamplingParams.over(
            codec.sampling_defaults,
            **self.model_dump(include=_SAMPLING_FIELDS),
            seed=None if self.seed == _RANDOM_SEED else self.seed,
            logit_bias=LogitBias.of(bias) if bias else None,
            logprobs=self.alternatives,
        )

    def stop_tokens(self, codec: Processor) -> frozenset[int]:
        _check_tokens(codec, self.stop_token_ids, "stop_token_ids")
        return frozenset(self.stop_token_ids).union(() if self.ignore_eos else codec.stop_tokens)


def chat_fields(**advice: str) -> Refusals:
    """Refuse the fields of chat completions in another protocol, which has its own for them."""
    harmless: dict[str, list[Any]] = {
        "add_generation_prompt": [True],
        "continue_final_message": [False],
        "enable_thinking": [],
        "logprobs": [False],
        "reasoning_effort": [],
        "response_format": [{"type": "text"}],
        "top_logprobs": [0],
    }
    return {
        name: (f"`{name}` here (use {advice.get(name, '/v1/chat/completions')})", values)
        for name, values in harmless.items()
    }


class ConversationBody(GenerationBody):
    refused: ClassVar[Refusals] = GenerationBody.refused | {
        "add_special_tokens": ("`add_special_tokens` in a chat", [False]),
        "best_of": ("best_of", [1]),
        "documents": ("`documents` (use chat_template_kwargs)", [[]]),
        "echo": ("echo in a chat", [False]),
    }

    chat_template_kwargs: dict[str, object] = Field(default_factory=dict)

    @abstractmethod
    def conversation(self) -> Conversation: ...

    def prompts(self, codec: Processor, context: int) -> list[Prompt]:
        return [codec.encode_chat(self.conversation(), context)]

    def param(self, field: str) -> str:
        return "chat_template_kwargs" if field == "variables" else super().param(field)


def _check_tokens(codec: Processor, tokens: list[int], name: str) -> None:
    try:
        codec.checked([0, *tokens])
    except BadPrompt as error:
        raise invalid(f"{name}: {error}", name) from None
