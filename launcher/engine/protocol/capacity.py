"""The memory and context length available to requests, and the errors for exceeding them."""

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
    """What a started engine can serve. The scheduler and the server both check requests here."""

    available_bytes: int  # the budget, less the weights and the runtime
    max_model_len: int  # the most tokens in a request, prompt and completion together
    costs: Costs
    draft: Costs | None  # the draft model's costs
    min_chunk: int  # the smallest prefill chunk, in tokens
    budget: Budget
    kv_budget_bytes: int | None = None
    shares_host_memory: bool = True  # if so, grammar matchers count against the budget

    @classmethod
    def of(cls, config: EngineConfig, costs: Costs, extra_bytes: int = 0) -> "Capacity":
        """Work out the capacity from the plan's estimate and the measurements at start-up.

        `costs` and `extra_bytes` carry what was measured above the estimate. Unless the user set
        the context length, it is lowered until a chat of nearly that length keeps its snapshot.
        """
        estimate = config.estimate
        available_bytes = estimate.available_bytes(estimate.context_limit) - extra_bytes
        context = longest(
            estimate.context_limit,
            lambda length: costs.request_bytes(length, estimate.min_chunk) <= available_bytes,
        )
        if not config.resolved.set_by_user("kv.max_context"):
            context = estimate.longest_chat(costs, available_bytes, context)
        return cls(
            available_bytes,
            context,
            costs,
            estimate.draft,
            estimate.min_chunk,
            config.budget,
            kv_budget_bytes=estimate.settings.kv.budget,
            shares_host_memory=estimate.hardware.shared,
        )

    def check_holds(self, context: int) -> None:
        """Raise DoesNotFit unless a request of `context` tokens can be served."""
        if self.max_model_len < context:
            needed_bytes = self.costs.request_bytes(context, self.min_chunk)
            raise DoesNotFit(
                f"As measured at start-up, {format_size(max(self.available_bytes, 0))} is left for "
                f"requests in the budget of {self.budget}, and one needs "
                f"{format_size(needed_bytes)}. "
                f"Raise the budget by {format_size(needed_bytes - self.available_bytes)} or more."
            )

    def refusal(self, prompt_tokens: int, max_tokens: int | None) -> Failure | None:
        """Return the failure for a request that could never fit, or None if it could."""
        total = prompt_tokens + (max_tokens or 1)
        if total <= self.max_model_len:
            return None
        needed_bytes = self.costs.request_bytes(total, self.min_chunk)
        cache_bytes = self.costs.model_spec.cache_bytes(total, self.min_chunk)
        cause = (
            f"Its cache would take {format_size(cache_bytes)}; kv.budget (--kv-cache-budget) "
            f"allows {format_size(self.kv_budget_bytes)}"
            if self.kv_budget_bytes and cache_bytes > self.kv_budget_bytes
            else f"It would take {format_size(needed_bytes)}; requests have "
            f"{format_size(self.available_bytes)} of the budget of {self.budget}"
        )
        message = (
            # Clients look for "prompt is too long" or "maximum context length", and then compact
            # their history.
            f"prompt is too long: {total} tokens > {self.max_model_len} maximum. This server's "
            f"maximum context length is {self.max_model_len} tokens (kv.max_context), but the "
            f"request needs {total}: {prompt_tokens} in the prompt and {max_tokens or 1} for the "
            "answer. "
            f"{cause}. Shorten the prompt{', or lower max_tokens' if max_tokens else ''}."
        )
        return Failure("context_length_exceeded", message)

    def grammar_bytes(self, request: Request, length: int) -> int:
        """Return what the request's grammar matcher takes from the budget at `length` tokens."""
        if not (request.grammar and self.shares_host_memory):
            return 0
        return matcher_bytes(request.grammar, max(length - len(request.prompt), 0))

    def context_for(self, request: Request) -> int:
        """Return the context limit of `request`. Its grammar's memory may lower it a little."""

        def fits(length: int) -> bool:
            grammar_bytes = self.grammar_bytes(request, whole_pages(length))
            return (
                self.costs.request_bytes(length, self.min_chunk) + grammar_bytes
                <= self.available_bytes
            )

        return longest(self.max_model_len, fits) if request.grammar else self.max_model_len

    def grammar_refusal(self, request: Request) -> Failure | None:
        """Return the failure for a prompt that does not fit beside its grammar, or None."""
        context = self.context_for(request)
        if context > len(request.prompt):
            return None
        message = (
            f"prompt is too long: {len(request.prompt) + 1} tokens > {context} maximum. That is "
            f"the maximum context length beside this request's grammar, which takes "
            f"{format_size(self.grammar_bytes(request, 0))} of the budget of {self.budget}. "
            "Shorten the prompt or the schemas."
        )
        return Failure("context_length_exceeded", message)

    def held_too_long(self, needed_bytes: int, free_bytes: int, memory: MemorySettings) -> Failure:
        """Return the failure for a request that waited too long for other programs' memory."""
        message = (
            f"The request waited {memory.max_wait:g} s (memory.max_wait) for memory that is in use "
            f"outside the engine. It needs {format_size(needed_bytes)}, and "
            f"{format_size(max(free_bytes, 0))} is free beside memory.host_reserve "
            f"({format_size(memory.host_reserve)}), within the budget of {self.budget}. Try again."
        )
        return Failure("memory_pressure", message)
