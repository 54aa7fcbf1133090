"""What each client asks in one round of a benchmark."""

from dataclasses import dataclass

# Each workload's long length: the longest prompt, or the prefix that all prompts share.
WORKLOADS = {"uniform": 0, "mixed": 2048, "shared-prefix": 2000, "long-prompt": 12000}

_SHORTEST = 32


@dataclass(frozen=True)
class BenchRequest:
    prompt_tokens: int
    max_tokens: int
    shared_tokens: int = 0  # of the prompt, those that are the same in every request


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    prompt_tokens: int = 256
    max_tokens: int = 128
    long_tokens: int | None = None

    def asks(self) -> list[BenchRequest]:
        """One request for each client. They all arrive at once."""
        long, short = self.long_tokens or WORKLOADS[self.name], self.prompt_tokens
        if self.name == "shared-prefix":
            return [BenchRequest(long + _SHORTEST, self.max_tokens, long)] * self.clients
        lengths = [short] * self.clients
        if self.name == "long-prompt":
            lengths[0] = long
        elif self.name == "mixed":
            steps = [1 - client / max(self.clients - 1, 1) for client in range(self.clients)]
            lengths = [round(_SHORTEST * (long / _SHORTEST) ** step) for step in steps]
            lengths = lengths[::2] + lengths[1::2]
        return [BenchRequest(length, self.max_tokens) for length in lengths]

    @property
    def context(self) -> int:
        return max(ask.prompt_tokens + ask.max_tokens for ask in self.asks())
