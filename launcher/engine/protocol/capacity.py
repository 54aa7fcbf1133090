"""The memory that is left for requests, and the words for a request that it cannot hold."""

from dataclasses import dataclass

from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import Failure, Request
from launcher.errors import DoesNotFit
from launcher.memory.costs import Costs
from launcher.memory.grammars import matcher_bytes
from launcher.memory.model_spec import whole_pages
from launcher.planning.budget import Budget
from launcher.planning.memory_estimate import longest
from launcher.settings.schema import MemorySettings
from launcher.settings.sizes import format_size


@dataclass(frozen=True)
class Capacity:
    available_bytes: int  # the budget, less the weights and the runtime
    max_model_len: int  # the longest request that is served
    costs: Costs
    draft: Costs | None
    min_chunk: int
    budget: Budget
    kv_budget_bytes: int | None = None
    shares_host_memory: bool = True

    @classmethod
    def of(cls, config: EngineConfig, costs: Costs, extra_bytes: int = 0) -> "Capacity":
        """`costs` and `extra_bytes` carry what was measured above the plan's estimates."""
        fit, budget = config.estimate, config.budget
        size = fit.room_bytes(fit.context_limit) - extra_bytes
        context = longest(
            fit.context_limit, lambda length: costs.request_bytes(length, fit.min_chunk) <= size
        )
        if not config.resolved.set_by_user("kv.max_context"):
            context = fit.longest_chat(costs, size, context)
        cap, shared = fit.settings.kv.budget, fit.hardware.shared
        return cls(size, context, costs, fit.draft, fit.min_chunk, budget, cap, shared)

    def check_holds(self, context: int) -> None:
        if self.max_model_len < context:
            needed = self.costs.request_bytes(context, self.min_chunk)
            raise DoesNotFit(
                f"As measured at start-up, {format_size(max(self.available_bytes, 0))} is left for "
                f"requests in the budget of {self.budget}, and one needs {format_size(needed)}. "
                f"Raise the budget by {format_size(needed - self.available_bytes)} or more."
            )

    def refusal(self, prompt_tokens: int, max_tokens: int | None) -> Failure | None:
        """Only a request that could never fit is refused."""
        total = prompt_tokens + (max_tokens or 1)
        if total <= self.max_model_len:
            return None
        needed = self.costs.request_bytes(total, self.min_chunk)
        cache = self.costs.model_spec.cache_bytes(total, self.min_chunk)
        cause = (
            f"Its cache would take {format_size(cache)}; kv.budget (--kv-cache-budget) allows "
            f"{format_size(self.kv_budget_bytes)}"
            if self.kv_budget_bytes and cache > self.kv_budget_bytes
            else f"It would take {format_size(needed)}; requests have "
            f"{format_size(self.available_bytes)} of the budget of {self.budget}"
        )
        message = (
            # Clients compact their history when they find the words of either opening.
            f"prompt is too long: {total} tokens > {self.max_model_len} maximum. This server's "
            f"maximum context length is {self.max_model_len} tokens (kv.max_context), but the "
            f"request needs {total}: {prompt_tokens} in the prompt and {max_tokens or 1} for the "
            "answer. "
            f"{cause}. Shorten the prompt{', or lower max_tokens' if max_tokens else ''}."
        )
        return Failure("context_length_exceeded", message)

    def grammar_bytes(self, request: Request, length: int) -> int:
        if not (request.grammar and self.shares_host_memory):
            return 0
        return matcher_bytes(request.grammar, max(length - len(request.prompt), 0))

    def context_for(self, request: Request) -> int:
        """Where the budget limits the context, a grammar takes a little of it."""

        def fits(length: int) -> bool:
            grammar = self.grammar_bytes(request, whole_pages(length))
            return (
                self.costs.request_bytes(length, self.min_chunk) + grammar <= self.available_bytes
            )

        return longest(self.max_model_len, fits) if request.grammar else self.max_model_len

    def grammar_refusal(self, request: Request) -> Failure | None:
        if (context := self.context_for(request)) > len(request.prompt):
            return None
        message = (
            f"prompt is too long: {len(request.prompt) + 1} tokens > {context} maximum. That is "
            f"the maximum context length beside this request's grammar, which takes "
            f"{format_size(self.grammar_bytes(request, 0))} of the budget of {self.budget}. "
            "Shorten the prompt or the schemas."
        )
        return Failure("context_length_exceeded", message)

    def held_too_long(self, needed_bytes: int, free_bytes: int, memory: MemorySettings) -> Failure:
        message = (
            f"The request waited {memory.max_wait:g} s (memory.max_wait) for memory that is in use "
            f"outside the engine. It needs {format_size(needed_bytes)}, and "
            f"{format_size(max(free_bytes, 0))} is free beside memory.host_reserve "
            f"({format_size(memory.host_reserve)}), within the budget of {self.budget}. Try again."
        )
        return Failure("memory_pressure", message)
