"""`min_tokens`: ban the stop tokens until the completion is long enough."""

from dataclasses import dataclass

from launcher.engine.protocol.request import Request
from launcher.engine.scheduling.logits_processors.base import ALL_TOKENS, TokenSet
from launcher.text.grammar.vocabulary import Vocabulary


@dataclass(frozen=True)
class MinTokens:
    """A `LogitsProcessor` that counts down the tokens which must come before a stop token."""

    num_tokens_left: int
    stop_tokens: frozenset[int]

    @classmethod
    def for_request(cls, request: Request, vocabulary: Vocabulary | None) -> "MinTokens | None":
        min_tokens = request.sampling.min_tokens
        return cls(min_tokens, request.stop_tokens) if min_tokens and request.stop_tokens else None

    def after(self, token_id: int) -> "MinTokens":
        return MinTokens(self.num_tokens_left - 1, self.stop_tokens)

    def allowed(self) -> TokenSet:
        if self.num_tokens_left <= 0:
            return ALL_TOKENS
        return ~sum(1 << token_id for token_id in self.stop_tokens)

    def may_restrict(self, num_unknown_tokens: int) -> bool:
        return self.num_tokens_left > 0
