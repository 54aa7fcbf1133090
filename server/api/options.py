"""What the bodies of all protocols share: how to sample, and when to stop."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field, model_validator

from launcher.engine.protocol.request import Biases, Sampling
from launcher.text.codec import Codec
from launcher.text.conversation import Conversation
from launcher.text.prompt import BadPrompt, Prompt
from server.api.bodies import Many, Object, Refusals
from server.api.errors import invalid, unsupported
from server.api.writer import Writer, WriterContext

MAX_CHOICES = 128

Length = Annotated[int, Field(ge=1, le=2**40)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
_Stop = Annotated[str, Field(max_length=256)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Share = Annotated[float, Field(ge=0, le=1)]
_RANDOM_SEED = -1
_MAX_SALT_CHARACTERS = 256
_NO_PENALTY = {"presence": 0, "frequency": 0, "repetition": 1}
_SAMPLING_FIELDS = {"temperature", "top_p", "top_k", "min_p"} | {
    f"{kind}_penalty" for kind in _NO_PENALTY
}
# Other servers' own fields, each with the values that ask for nothing.
_FOREIGN: dict[str, list[object]] = {
    "adapters": [""],
    "lora": [[]],
    "xtc_probability": [0],
    "typical_p": [1],
    "mirostat": [0],
    "dry_multiplier": [0],
    "min_tokens": [0],
    "use_beam_search": [False],
    "bad_words": [[]],
    "allowed_token_ids": [[]],
    "truncate_prompt_tokens": [],
    "include_stop_str_in_output": [False],
    "chat_template": [""],
    "prompt_logprobs": [],
}
_GRAMMARS = (
    "guided_json guided_regex guided_choice guided_grammar grammar json_schema structured_outputs"
)


class GenerationBody(Object):
    refused: ClassVar[Refusals] = {
        **{name: (f"`{name}`", harmless) for name, harmless in _FOREIGN.items()},
        **{name: (f"`{name}` (use response_format)", [""]) for name in _GRAMMARS.split()},
    }
    params: ClassVar[dict[str, str]] = {}  # its own names for the parts of a Conversation

    model: str = ""
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: _Share | None = None
    top_k: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    min_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^-?[0-9]{1,18}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default_factory=dict, max_length=4096)
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] = Field(
        default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    stop_token_ids: Many[int] = Field(default_factory=list, max_length=32)
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] = _RANDOM_SEED
    n: Annotated[int, Field(ge=1, le=1)] = 1
    stream: bool = False
    ignore_eos: bool = False
    cache_salt: Annotated[str, Field(max_length=_MAX_SALT_CHARACTERS)] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_penalty_windows(cls, data: Any) -> Any:
        """mlx-lm's clients send these always, and without its penalty one changes nothing."""
        for kind, off in _NO_PENALTY.items() if isinstance(data, dict) else ():
            window = f"{kind}_context_size"
            if data.get(window) is not None and data.get(f"{kind}_penalty") not in (None, off):
                raise unsupported(f"`{window}`", window)
        return data

    @abstractmethod
    def prompts(self, codec: Codec, context: int) -> list[Prompt]: ...

    @abstractmethod
    def writer(self) -> Callable[[WriterContext], Writer]:
        """A class or a partial, with plain data only: it outlives the body, and is charged."""

    @property
    def answer_limit(self) -> int | None:
        return self.max_tokens

    @property
    def alternatives(self) -> int | None:
        """How many to report beside each token; None reports no log-probabilities."""
        return None

    @property
    def scores_prompt(self) -> bool:
        return False

    def param(self, field: str) -> str:
        return self.params.get(field, field)

    def sampling(self, codec: Codec) -> Sampling:
        bias = {int(token): value for token, value in self.logit_bias.items()}
        _check_tokens(codec, list(bias), "logit_bias")
        return Sampling.over(
            codec.sampling_defaults,
            **self.model_dump(include=_SAMPLING_FIELDS),
            seed=None if self.seed == _RANDOM_SEED else self.seed,
            logit_bias=Biases.of(bias) if bias else None,
            logprobs=self.alternatives,
        )

    def stop_tokens(self, codec: Codec) -> frozenset[int]:
        _check_tokens(codec, self.stop_token_ids, "stop_token_ids")
        return frozenset(self.stop_token_ids).union(() if self.ignore_eos else codec.stop_tokens)


class ConversationBody(GenerationBody):
    chat_template_kwargs: dict[str, object] = Field(default_factory=dict)

    @abstractmethod
    def conversation(self) -> Conversation: ...

    def prompts(self, codec: Codec, context: int) -> list[Prompt]:
        return [codec.encode_chat(self.conversation(), context)]

    def param(self, field: str) -> str:
        return "chat_template_kwargs" if field == "variables" else super().param(field)


def _check_tokens(codec: Codec, tokens: list[int], name: str) -> None:
    try:
        codec.checked([0, *tokens])
    except BadPrompt as error:
        raise invalid(f"{name}: {error}", name) from None
