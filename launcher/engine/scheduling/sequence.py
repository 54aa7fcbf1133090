"""A request as the scheduler tracks it."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from launcher.engine.protocol.request import EngineOutput, Finish, Request, Token
from launcher.engine.protocol.scheduler_output import BlockTable, SamplingState
from launcher.engine.protocol.stats import Wait
from launcher.engine.scheduling.grammar_matchers import GrammarMatcher


@dataclass(eq=False)
class Sequence:
    request: Request
    arrival: int
    turn: int  # its place in the queue
    tokens: "array[int]"  # the prompt, then the answer so far; the request's own until it starts
    max_length: int
    block_table: BlockTable
    key: int = -1  # a new number each time that it starts
    num_computed_tokens: int = 0  # tokens that its blocks hold
    num_reserved_tokens: int = 0  # tokens that its reservation covers
    cached_tokens: int = 0
    num_prompt_logprobs: int = 0  # prompt tokens whose log-probabilities were given out
    snapshot_at: list[int] = field(default_factory=list)
    has_waited_for_prefix: bool = False  # it began to wait for a prefix, so it waits for all of it
    num_restores: int = 0  # begun for it from the disk, since it last ran
    is_finished: bool = False
    failed_steps: int = 0
    isolated_until: int = 0  # after a failed step, it has steps to itself until it is this long
    held_since: float | None = None  # since when other programs have kept it from starting
    waits_for: Wait | None = None  # as admission last found
    pace_from: tuple[float, int] = 0, 0  # time and length when reading or answering began
    is_decoding: bool = False  # it has been given a token since it started
    matcher: GrammarMatcher | None = None  # while it runs, if its request has a grammar
    num_late_masks: int = 0

    @property
    def sampling_state(self) -> SamplingState:
        return SamplingState(self.key, self.request, self.tokens, self.matcher)

    @property
    def awaits_mask(self) -> bool:
        """Whether it must not decode in this step, because its grammar is still at work."""
        return self.matcher is not None and not self.matcher.is_ready

    @property
    def has_slow_masks(self) -> bool:
        return self.matcher is not None and (self.matcher.is_slow or self.matcher.is_costly)

    @property
    def group(self) -> Hashable:
        request = self.request
        return ("alone", request.id) if request.group is None else request.group

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether log-probabilities of its prompt are still due. The cache holds none."""
        return (
            self.request.prompt_logprobs and self.num_prompt_logprobs < len(self.request.prompt) - 1
        )

    @property
    def is_isolated(self) -> bool:
        return len(self.tokens) < self.isolated_until

    @property
    def num_prefill_tokens_left(self) -> int:
        """Tokens left to prefill. The last one is always fed with the decoding rows."""
        return max(len(self.tokens) - 1 - self.num_computed_tokens, 0)

    @property
    def next_chunk(self) -> int:
        """The most that one chunk may read: it stops where a snapshot is due."""
        return (
            self.snapshot_at[0] - self.num_computed_tokens
            if self.snapshot_at
            else self.num_prefill_tokens_left
        )

    @property
    def snapshot_due(self) -> bool:
        return self.snapshot_at[:1] == [self.num_computed_tokens]

    def append_output(
        self, scored: list[Token], sampled: list[Token], now: float
    ) -> list[EngineOutput]:
        """Take a step's results: a chunk's log-probabilities, and one new token or several."""
        outputs, request = [], self.request
        if scored:  # after a pause, a chunk may cover tokens again
            end = min(self.num_computed_tokens, len(request.prompt) - 1)
            if new := scored[max(len(scored) - (end - self.num_prompt_logprobs), 0) :]:
                outputs.append(EngineOutput(request.id, prompt_tokens=new))
                self.num_prompt_logprobs = end
        for index, token in enumerate(sampled):
            self.tokens.append(token.id)
            self.num_computed_tokens += bool(index)
            finish: Finish | None = None
            if token.id in request.stop_tokens:
                finish = "stop"
            elif len(self.tokens) >= self.max_length:
                finish = "length"
            outputs.append(EngineOutput(request.id, token, finish, None, self.cached_tokens))
            if finish:
                self.is_finished = True
                break
        if sampled and not self.is_decoding:
            self.is_decoding, self.pace_from = True, (now, len(self.tokens))
        return outputs
