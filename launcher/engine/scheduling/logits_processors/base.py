"""The interface of a logits processor."""

from typing import Protocol, Self

# A set of token ids, with a bit for each. `~banned` is the set of all other tokens.
TokenSet = int
ALL_TOKENS: TokenSet = -1


class LogitsProcessor(Protocol):
    """One rule, in its state after some tokens of a completion.

    It is immutable, so the state after a draft token is simply dropped if that token is rejected.
    """

    def after(self, token_id: int) -> Self:
        """Return the state after one more token."""

    def allowed(self) -> TokenSet:
        """Return the tokens that may come next."""

    def may_restrict(self, num_unknown_tokens: int) -> bool:
        """Return whether `allowed` may leave out a token, now or after up to this many more.

        If so, sampling must wait until the host has those tokens.
        """
