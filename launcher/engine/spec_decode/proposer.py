"""The interface between the executor and whatever proposes draft tokens on the device."""

from collections.abc import Callable, Sequence

import mlx.core as mx

from launcher.engine.model.runner import ForwardOutput, ModelRunner
from launcher.engine.model.sampling import Acceptance
from launcher.engine.protocol.scheduler_output import ScheduledSeq, SchedulerOutput
from launcher.engine.sample.batch_sampler import DraftRow, SampleChain
from launcher.engine.spec_decode.head_runner import HeadRunner

Drafter = ModelRunner | HeadRunner | None  # the runner of a draft model, or of a draft head
# `BatchSampler.sample_drafts`: it takes logits, their rows, and each row's previous draft token.
SampleDrafts = Callable[[mx.array, Sequence[DraftRow], mx.array | None], mx.array]
ChainSampler = Callable[[Sequence[ScheduledSeq], Acceptance], SampleChain]  # see `BatchSampler`


class Proposer:
    """Proposes draft tokens, which the target model then verifies. This base class proposes none.

    In each step the executor calls `prepare`, `propose` (unless `ready_inputs` has the input),
    `forward`, `observe` and `draft_ahead`, in that order. A step that continues the previous one
    has only `forward` and `observe`. A proposer can only change how fast tokens come: every token
    of a completion is the target model's own sample.
    """

    runner: Drafter = None

    def __init__(self, target: ModelRunner) -> None:
        self.target = target

    @property
    def warnings(self) -> Sequence[str]:
        """The reasons why drafting takes a slower path."""
        return ()

    def prepare(self, scheduler_output: SchedulerOutput) -> None:
        """Begin a step, before its changes to the target's blocks are applied."""

    def ready_inputs(self, scheduled_seqs: Sequence[ScheduledSeq]) -> mx.array | None:
        """Return all input ids of these sequences, if `draft_ahead` has made exactly those."""
        return None

    def propose(
        self, scheduled_seqs: Sequence[ScheduledSeq], sample: SampleDrafts
    ) -> dict[int, mx.array]:
        """Return up to `num_draft_tokens` lazy tokens for each sequence that gets any, by key."""
        return {}

    def forward(
        self, scheduled_seqs: Sequence[ScheduledSeq], input_ids: mx.array | None
    ) -> ForwardOutput:
        """Run the target model, as `ModelRunner.forward` does."""
        return self.target.forward(scheduled_seqs, input_ids)

    def observe(self, scheduled_seqs: Sequence[ScheduledSeq], sampled: mx.array) -> None:
        """Take note of the token that was sampled from each row of the last `forward`'s logits."""

    def draft_ahead(self, input_ids: mx.array, chain_sampler: ChainSampler) -> None:
        """Start on the next step's drafts, before the host has read the last verification."""

    def reset(self) -> None:
        """Drop the state of all sequences."""
