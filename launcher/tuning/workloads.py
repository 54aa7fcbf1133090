"""The workloads of a benchmark: the request that each client sends in one round."""

from dataclasses import dataclass

# The default `long_tokens` of each workload: its longest prompt, or the prefix that all share.
WORKLOADS = {"uniform": 0, "mixed": 2048, "shared-prefix": 2000, "long-prompt": 12000, "image": 0}

_MIN_PROMPT_TOKENS = 32


@dataclass(frozen=True)
class BenchRequest:
    """The token counts of one synthetic request."""

    prompt_tokens: int
    max_tokens: int
    shared_tokens: int = 0  # the length of the prefix that is the same in every request
    has_image: bool = False  # it is a chat, with a screenshot of its own before the prompt


@dataclass(frozen=True)
class Workload:
    """A named pattern of prompt lengths, for a number of concurrent clients."""

    name: str
    clients: int
    prompt_tokens: int = 256
    max_tokens: int = 128
    long_tokens: int | None = None

    def requests(self) -> list[BenchRequest]:
        """Return one request for each client. All are sent at once."""
        long_tokens = self.long_tokens or WORKLOADS[self.name]
        short_tokens = self.prompt_tokens
        if self.name == "shared-prefix":
            return [
                BenchRequest(long_tokens + _MIN_PROMPT_TOKENS, self.max_tokens, long_tokens)
            ] * self.clients
        if self.name == "image":
            return [BenchRequest(short_tokens, self.max_tokens, has_image=True)] * self.clients
        lengths = [short_tokens] * self.clients
        if self.name == "long-prompt":
            lengths[0] = long_tokens
        elif self.name == "mixed":  # lengths in a geometric series
            exponents = [1 - client / max(self.clients - 1, 1) for client in range(self.clients)]
            lengths = [
                round(_MIN_PROMPT_TOKENS * (long_tokens / _MIN_PROMPT_TOKENS) ** exponent)
                for exponent in exponents
            ]
            lengths = lengths[::2] + lengths[1::2]
        return [BenchRequest(length, self.max_tokens) for length in lengths]

    @property
    def context(self) -> int:
        """The context length that the longest request needs, apart from any image."""
        return max(request.prompt_tokens + request.max_tokens for request in self.requests())
