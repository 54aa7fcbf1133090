"""What is kept of a request's body while the request waits and runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.images import ImageItem, Pixels
from launcher.engine.protocol.request import SamplingParams
from launcher.images.items import image_items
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
    """A validated, tokenized request. It is much smaller than the parsed body, which is dropped."""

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
    mm_items: tuple[ImageItem, ...]  # only a chat has any, and it has one prompt

    @classmethod
    def of(
        cls,
        body: GenerationBody,
        processor: Processor,
        capacity: Capacity,
        pictures: Sequence[Pixels] = (),
    ) -> "PreparedRequest":
        """Tokenize a body's prompts, or raise ApiError if they are invalid or too long."""
        try:
            prompts = body.prompts(processor, capacity.max_model_len)
            longest_prompt = max(len(prompt.tokens) for prompt in prompts)
        except PromptTooLong as error:  # tokenizing stopped early; the check below refuses it
            longest_prompt = max(error.tokens, capacity.max_model_len)
        except BadPrompt as error:
            raise invalid(str(error), body.param(error.field)) from None
        if refusal := capacity.refusal(longest_prompt, None):
            raise ApiError.of(refusal)
        return cls(
            prompts,
            body.n,
            body.sampling(processor),
            body.completion_limit(processor),
            [body.stop] if isinstance(body.stop, str) else body.stop,
            body.stop_tokens(processor),
            body.scores_prompt,
            body.stream,
            body.writer(),
            body.cache_salt,
            body.include_reasoning,
            image_items(prompts[0], pictures),
        )

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def bytes(self) -> int:
        """The memory that it holds in the server and the engine, before any completion grows."""
        sent_bytes = size_of(
            [self.prompts, self.sampling, self.stop_tokens, self.cache_salt, self.mm_items]
        )
        return (
            _COPIES * sent_bytes + size_of([self.stop, self.writer]) + self.choices * _CHOICE_BYTES
        )
