"""Apply a sequence's logits processors to its rows of a step, on top of its grammar's masks."""

from collections.abc import Sequence

from launcher.engine.protocol.request import Request
from launcher.engine.protocol.scheduler_output import Mask
from launcher.engine.scheduling.logits_processors.base import ALL_TOKENS, LogitsProcessor
from launcher.engine.scheduling.logits_processors.min_tokens import MinTokens
from launcher.engine.scheduling.logits_processors.thinking_budget import ThinkingBudget
from launcher.text.grammar.vocabulary import Vocabulary

# If a processor would leave no token, it yields to the grammar and to the processors before it.
PROCESSORS = (ThinkingBudget, MinTokens)


class ProcessorChain:
    """Implements `MaskFilter`. It lasts as long as its sequence, so preemption loses nothing."""

    def __init__(self, processors: list[LogitsProcessor], prompt_length: int) -> None:
        self._processors = processors
        self._num_seen = prompt_length

    @classmethod
    def for_request(
        cls, request: Request, vocabulary: Vocabulary | None
    ) -> "ProcessorChain | None":
        """Return the chain of the processors that `request` asks for, or None if there are none."""
        offers = (kind.for_request(request, vocabulary) for kind in PROCESSORS)
        processors: list[LogitsProcessor] = [offer for offer in offers if offer]
        return cls(processors, len(request.prompt)) if processors else None

    def may_restrict(self, tokens: Sequence[int], end: int) -> bool:
        self._catch_up(tokens)
        return any(processor.may_restrict(end - len(tokens)) for processor in self._processors)

    def restrict(
        self,
        masks: Sequence[Mask | None],
        tokens: Sequence[int],
        position: int,
        input_ids: Sequence[int],
        vocab_size: int,
    ) -> list[Mask | None]:
        self._catch_up(tokens)
        processors = self._processors
        restricted = []
        for index, (mask, token_id) in enumerate(zip(masks, input_ids, strict=True), position):
            if index >= len(tokens):
                processors = [processor.after(token_id) for processor in processors]
            restricted.append(_restricted(mask, processors, vocab_size))
        return restricted

    def _catch_up(self, tokens: Sequence[int]) -> None:
        for token_id in tokens[self._num_seen :]:
            self._processors = [processor.after(token_id) for processor in self._processors]
        self._num_seen = len(tokens)


def _restricted(
    mask: Mask | None, processors: Sequence[LogitsProcessor], vocab_size: int
) -> Mask | None:
    token_sets = [processor.allowed() for processor in processors]
    if all(token_set == ALL_TOKENS for token_set in token_sets):
        return mask
    allowed = (1 << vocab_size) - 1
    if mask is not None:
        allowed &= int.from_bytes(mask, "little")
    for token_set in token_sets:
        allowed = allowed & token_set or allowed
    return allowed.to_bytes(4 * -(-vocab_size // 32), "little")
