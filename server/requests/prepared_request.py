"""From a body to a job: what is kept of a request while it waits and runs."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.request import SamplingParams
from launcher.settings.sizes import KIB
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt, Prompt, PromptTooLong
from server.api.common.errors import ApiError, invalid
from server.api.common.options import GenerationBody
from server.api.common.writer import Writer, WriterContext
from server.http.request_memory import size_of

_COPIES = 3  # ours, the one on its way to the engine, and the engine's
_CHOICE_BYTES = 6 * KIB  # its objects in both processes, and the start of its answer


@dataclass(frozen=True)
class PreparedRequest:
    prompts: list[Prompt]
    n: int
    sampling: SamplingParams
    max_tokens: int | None
    stop: list[str]
    stop_tokens: frozenset[int]
    scores_prompt: bool
    stream: bool
    writer: Callable[[WriterContext], Writer]
    cache_salt: str
    include_reasoning: bool

    @classmethod
    def of(cls, body: GenerationBody, codec: Processor, room: Capacity) -> "PreparedRequest":
        try:
            prompts = body.prompts(codec, room.max_model_len)
            longest = max(len(prompt.tokens) for prompt in prompts)
        except PromptTooLong as error:
            longest = max(error.tokens, room.max_model_len)
        except BadPrompt as error:
            raise invalid(str(error), body.param(error.field)) from None
        if refusal := room.refusal(longest, None):
            raise ApiError.of(refusal)
        return cls(
            prompts,
            body.n,
            body.sampling(codec),
            body.answer_limit,
            [body.stop] if isinstance(body.stop, str) else body.stop,
            body.stop_tokens(codec),
            body.scores_prompt,
            body.stream,
            body.writer(),
            body.cache_salt,
            body.include_reasoning,
        )

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def bytes(self) -> int:
        """All that it holds in both processes before its answers grow."""
        sent = size_of([self.prompts, self.sampling, self.stop_tokens, self.cache_salt])
        return _COPIES * sent + size_of([self.stop, self.writer]) + self.choices * _CHOICE_BYTES
