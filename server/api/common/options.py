"""What the bodies of all protocols share: how to sample, and when to stop."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, field_validator, model_validator

from launcher.engine.protocol.request import LogitBias, SamplingParams
from launcher.text.conversation import Conversation
from launcher.text.processor import SAMPLING_FIELDS, Processor
from launcher.text.prompt import BadPrompt, Prompt
from server.api.common.bodies import Many, Refusals, RoutedBody
from server.api.common.errors import invalid
from server.api.common.foreign_fields import FOREIGN_FIELDS, refuse_penalty_windows, with_our_names
from server.api.common.parts import ThinkingBudget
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


class GenerationBody(RoutedBody):
    """The base class of every request that runs the model, with its sampling options."""

    refused: ClassVar[Refusals] = FOREIGN_FIELDS
    params: ClassVar[dict[str, str]] = {}  # this protocol's names for Conversation fields

    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    max_output_tokens: Length | None = None
    min_tokens: Annotated[int, Field(ge=0, le=2**40)] = 0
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
        """Check the size first: pydantic would report an error for every entry before that."""
        if isinstance(biases, dict) and len(biases) > _MAX_BIASES:
            raise invalid(f"logit_bias may have at most {_MAX_BIASES} entries.", "logit_bias")
        return biases

    @abstractmethod
    def prompts(self, processor: Processor, max_model_len: int) -> list[Prompt]:
        """Return the request's prompts, or raise BadPrompt."""

    @abstractmethod
    def writer(self) -> Callable[[WriterContext], Writer]:
        """Return a factory for the response's writer: a class or a partial.

        It must hold only plain data, because it outlives the body and its size is counted against
        the memory for queued requests.
        """

    def completion_limit(self, processor: Processor) -> int | None:
        """Return the most tokens to generate: the client's limit by any name, or the default."""
        limit = self.max_completion_tokens or self.max_output_tokens or self.max_tokens
        return processor.defaults.max_tokens if limit is None else limit

    @property
    def alternatives(self) -> int | None:
        """How many top log-probabilities to report for each token. None turns logprobs off."""
        return None

    @property
    def thinking_budget(self) -> int | None:
        """The most tokens of reasoning: -1 for no limit, or None for the server's default."""
        return None

    @property
    def scores_prompt(self) -> bool:
        """Whether the request asks for the log-probabilities of the prompt's tokens."""
        return False

    def param(self, field: str) -> str:
        """Return this protocol's name for a Conversation field, for an error's `param`."""
        return self.params.get(field, field)

    def sampling(self, processor: Processor) -> SamplingParams:
        """Return the request's sampling parameters, with the model's defaults for unset ones."""
        bias = {int(token): value for token, value in self.logit_bias.items()}
        _check_tokens(processor, list(bias), "logit_bias")
        limit = self.completion_limit(processor)
        if limit is not None and self.min_tokens > limit:
            message = f"min_tokens is {self.min_tokens}, but the answer's limit is {limit} tokens."
            raise invalid(f"{message} Lower it, or raise the limit.", "min_tokens")
        return SamplingParams.over(
            processor.sampling_defaults,
            **self.model_dump(include=SAMPLING_FIELDS),
            seed=None if self.seed == _RANDOM_SEED else self.seed,
            logit_bias=LogitBias.of(bias) if bias else None,
            logprobs=self.alternatives,
            thinking_budget=self.thinking_budget,
            min_tokens=self.min_tokens,
        )

    def stop_tokens(self, processor: Processor) -> frozenset[int]:
        """Return the token ids that end the completion."""
        _check_tokens(processor, self.stop_token_ids, "stop_token_ids")
        return frozenset(self.stop_token_ids).union(
            () if self.ignore_eos else processor.stop_tokens
        )


def chat_fields(**advice: str) -> Refusals:
    """Return refusals of chat completions' fields, for use in another protocol.

    `advice` maps a field to that protocol's equivalent, which the error recommends.
    """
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
    """The base class of the requests whose prompt is a chat."""

    refused: ClassVar[Refusals] = GenerationBody.refused | {
        "add_special_tokens": ("`add_special_tokens` in a chat", [False]),
        "best_of": ("best_of", [1]),
        "documents": ("`documents` (use chat_template_kwargs)", [[]]),
        "echo": ("echo in a chat", [False]),
    }

    chat_template_kwargs: dict[str, object] = Field(default_factory=dict)
    thinking_token_budget: ThinkingBudget | None = None

    @property
    def thinking_budget(self) -> int | None:
        return self.thinking_token_budget

    @abstractmethod
    def conversation(self) -> Conversation:
        """Translate the body to a Conversation, or raise ApiError."""

    def prompts(self, processor: Processor, max_model_len: int) -> list[Prompt]:
        return [processor.encode_chat(self.conversation(), max_model_len)]

    def param(self, field: str) -> str:
        return "chat_template_kwargs" if field == "variables" else super().param(field)


def _check_tokens(processor: Processor, tokens: list[int], name: str) -> None:
    try:
        processor.checked_tokens([0, *tokens])
    except BadPrompt as error:
        raise invalid(f"{name}: {error}", name) from None
