"""The scheduler's state for one request."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field

from launcher.engine.protocol.request import EngineOutput, Finish, Request, Token
from launcher.engine.protocol.scheduler_output import BlockTable, SamplingState
from launcher.engine.protocol.stats import Wait
from launcher.engine.scheduling.grammar_matchers import GrammarMatcher
from launcher.engine.scheduling.image_tokens import with_hashes
from launcher.engine.scheduling.logits_processors.chain import ProcessorChain


@dataclass(eq=False)
class Sequence:
    """A request's tokens, blocks and progress, from its arrival until it finishes."""

    request: Request
    arrival: int  # a serial number
    turn: int  # its order in the waiting queue; at first the same as `arrival`
    tokens: "array[int]"  # prompt and completion; shared with the request until the first start
    max_length: int  # of prompt and completion together
    block_table: BlockTable
    key: int = -1  # identifies it to the executor; it gets a new one at every start
    num_computed_tokens: int = 0  # tokens whose state is in its blocks, or scheduled to be
    num_reserved_tokens: int = 0  # tokens for which memory is reserved
    cached_tokens: int = 0  # the prompt-cache hit at its first start, as reported to the client
    num_prompt_logprobs: int = 0  # how many have been output so far
    snapshot_at: list[int] = field(default_factory=list)  # positions still to snapshot, ascending
    has_waited_for_prefix: bool = False  # if so, it waits for the rest too, however short
    num_restores: int = 0  # restores from disk that were begun for it since it last started
    is_finished: bool = False
    num_failed_steps: int = 0
    isolated_until: int = 0  # after a failed step, it runs alone until it has this many tokens
    held_since: float | None = None  # since when other programs' memory has kept it from starting
    waits_for: Wait | None = None  # the reason that admission last gave
    phase_start: tuple[float, int] = (0, 0)  # the time and position when prefill or decode began
    is_decoding: bool = False  # it has sampled a token since it last started
    matcher: GrammarMatcher | None = None  # set while it runs, if the request has a grammar
    num_late_masks: int = 0
    processors: ProcessorChain | None = None
    prefill_limit: int | None = None  # where its next picture starts, if that is not yet encoded
    rope_shift: int = 0  # after all of its pictures; see `ScheduledSeq.rope_shift`

    @property
    def has_started(self) -> bool:
        """Whether the sequence has ever run. A waiting one that has was preempted or requeued."""
        return self.key >= 0

    @property
    def cache_tokens(self) -> "array[int]":
        """Its tokens as every cache must know them, with each picture's hash in its place."""
        return with_hashes(self.tokens, self.request.mm_items)

    @property
    def sampling_state(self) -> SamplingState:
        return SamplingState(self.key, self.request, self.tokens, self.matcher, self.processors)

    @property
    def awaits_mask(self) -> bool:
        """Whether the sequence must skip decoding, because its grammar mask is not ready."""
        return self.matcher is not None and not self.matcher.is_ready

    @property
    def has_slow_masks(self) -> bool:
        """Whether its grammar masks take too long to compute while the model runs the step."""
        return self.matcher is not None and (self.matcher.is_slow or self.matcher.is_costly)

    @property
    def group(self) -> Hashable:
        """The unit of fair scheduling: all sequences of one HTTP request have the same group."""
        request = self.request
        return ("alone", request.id) if request.group is None else request.group

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether some prompt logprobs are still due. The prompt cache cannot supply them."""
        return (
            self.request.prompt_logprobs and self.num_prompt_logprobs < len(self.request.prompt) - 1
        )

    @property
    def is_isolated(self) -> bool:
        """Whether the sequence must run alone, because it was part of a failed step."""
        return len(self.tokens) < self.isolated_until

    @property
    def num_prefill_tokens_left(self) -> int:
        """The tokens left to prefill. The last token is not one: it goes in the decode batch."""
        return max(len(self.tokens) - 1 - self.num_computed_tokens, 0)

    @property
    def largest_image_left(self) -> int:
        """The length in tokens of the largest picture that is not yet prefilled, or 0."""
        items = self.request.mm_items
        return max(
            (item.length for item in items if item.end > self.num_computed_tokens), default=0
        )

    @property
    def max_chunk_size(self) -> int:
        """The limit for the next prefill chunk, which stops at a snapshot or `prefill_limit`."""
        end = self.snapshot_at[0] if self.snapshot_at else len(self.tokens) - 1
        if self.prefill_limit is not None:
            end = min(end, self.prefill_limit)
        return max(end - self.num_computed_tokens, 0)

    @property
    def snapshot_due(self) -> bool:
        return bool(self.snapshot_at) and self.snapshot_at[0] == self.num_computed_tokens

    def append_output(
        self, prompt_logprobs: list[Token], sampled: list[Token], now: float
    ) -> list[EngineOutput]:
        """Record one step's results, and return the outputs for the client.

        `sampled` has several tokens if draft tokens were accepted. Any after a stop are dropped.
        """
        outputs = []
        request = self.request
        if prompt_logprobs:
            # After a preemption, a chunk may cover tokens whose logprobs were already output.
            end = min(self.num_computed_tokens, len(request.prompt) - 1)
            num_new = end - self.num_prompt_logprobs
            new_logprobs = prompt_logprobs[max(len(prompt_logprobs) - num_new, 0) :]
            if new_logprobs:
                outputs.append(EngineOutput(request.id, prompt_tokens=new_logprobs))
                self.num_prompt_logprobs = end
        for index, token in enumerate(sampled):
            self.tokens.append(token.id)
            if index > 0:  # the token before was an accepted draft token, so its state is computed
                self.num_computed_tokens += 1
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
            self.is_decoding = True
            self.phase_start = (now, len(self.tokens))
        return outputs
