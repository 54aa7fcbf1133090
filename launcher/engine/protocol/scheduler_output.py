"""What the scheduler asks the device to do in one step, and what the device returns."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from launcher.engine.protocol.images import EncoderStep, ImagePart
from launcher.engine.protocol.request import Failure, Request, Token
from launcher.memory.model_spec import MAX_STEP_DRAFT_TOKENS, KVCacheGroup

NULL_BLOCK = -1  # stands in for a page that has left its sliding window and was freed
# The most tokens in a speculative step, over all sequences. More would make the step much slower
# than a plain one.
MAX_CHECKED_TOKENS = 1 + MAX_STEP_DRAFT_TOKENS

# A sequence's block numbers in each KV cache group: its pages in token order, or its one slot.
BlockTable = Mapping[KVCacheGroup, tuple[int, ...]]


class BlockCopy(NamedTuple):
    """An order to create the block `target` as a copy of `source`."""

    pool: KVCacheGroup
    source: int
    target: int


class BlockChanges(NamedTuple):
    """What the stores must do before a step: in order, free, commit, allocate and copy."""

    freed: Sequence[int] = ()
    grown: Sequence[BlockTable] = ()  # tables with blocks that must be allocated
    copies: Sequence[BlockCopy] = ()
    padding: Mapping[KVCacheGroup, int] = {}  # how many empty blocks each store may now keep
    commits: Mapping[int, int] = {}  # by slot, how many of the last step's draft tokens it keeps
    freed_nan: bool = False  # some of the freed blocks may hold a NaN


Mask = bytes  # a bit for each token id, lowest bit first; 1 means that the token is allowed

# Replaces a sequence's sampled tokens if its mask was not ready in time. It samples again later.
MASK_LATE = Failure("unavailable", "The grammar's mask was late.")
# Replaces them if a step with draft tokens gave a NaN. The sequence runs again without drafts.
DRAFT_NAN = Failure("engine_error", "A step with draft tokens gave a NaN.")


class MaskSource(Protocol):
    """Computes the grammar masks of one sequence in the background."""

    def request_masks(
        self, tokens: Sequence[int], position: int, input_ids: Sequence[int]
    ) -> Future[list[Mask] | Failure]:
        """Start computing a mask for the token that follows each of `input_ids`.

        `input_ids` is the step's input, and begins at `position`. `tokens` holds all before it.
        """

    def mark_late(self) -> None:
        """Note that the step went on without those masks."""


class MaskFilter(Protocol):
    """Narrows the masks of one sequence by its logits processors, such as a thinking budget."""

    def may_restrict(self, tokens: Sequence[int], end: int) -> bool:
        """Return whether a step whose input ends at position `end` must call `restrict`."""

    def restrict(
        self,
        masks: Sequence[Mask | None],
        tokens: Sequence[int],
        position: int,
        input_ids: Sequence[int],
        vocab_size: int,
    ) -> list[Mask | None]:
        """Return the mask after each of `input_ids`, given the grammar's. None allows any token.

        `input_ids` is the step's input, and begins at `position`. `tokens` holds all before it.
        """


class SamplingState(NamedTuple):
    """What the sampler needs to know about one sequence."""

    key: int  # identifies the sequence until it finishes or is preempted
    request: Request
    tokens: Sequence[int]  # the prompt, then the completion so far
    matcher: MaskSource | None = None
    processors: MaskFilter | None = None


class ScheduledSeq(NamedTuple):
    """One sequence's work in a step: a prefill chunk, or its last token and any draft tokens."""

    tokens: Sequence[int]
    position: int  # of the first token; whatever the blocks hold from here on is overwritten
    block_table: BlockTable
    wants_logits: bool = False  # if set, logits are computed for every one of its tokens
    sampling_state: SamplingState | None = None  # set if tokens are sampled from those logits
    num_draft_tokens: int = 0  # how many draft tokens follow `tokens`, to be verified
    draft_token_ids: Sequence[int] = ()  # from n-gram lookup; empty if a `Proposer` has them
    prompt_logprobs_for: SamplingState | None = None  # set if the logits give prompt logprobs
    next_token: int = 0  # the prompt's token after a prefill chunk, which a draft head takes
    images: Sequence[ImagePart] = ()  # the pictures that a prefill chunk overlaps
    rope_shift: int = 0  # added to `position` for RoPE, if earlier pictures took fewer positions

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_draft_tokens

    @property
    def key(self) -> int:
        """The key of a sequence that decodes."""
        assert self.sampling_state
        return self.sampling_state.key

    @property
    def needs_proposal(self) -> bool:
        """Whether its draft tokens have yet to come from a draft model or head."""
        return self.num_draft_tokens > len(self.draft_token_ids)


@dataclass
class ModelRunnerOutput:
    """The results of one step. The dicts are keyed by `SamplingState.key`."""

    sampled: dict[int, list[Token] | Failure] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Token] | Failure] = field(default_factory=dict)
    scheduled_seqs: Sequence[ScheduledSeq] = ()  # as they ran, with the drafts actually proposed
    draft_prefilled: bool = False  # the draft model prefilled a chunk, and proposed nothing
    has_encoded: bool = False  # part of the step's time went to a picture


@dataclass
class SchedulerOutput:
    """One step: its sequences, its changes to the blocks, and MLX's memory limits."""

    scheduled_seqs: list[ScheduledSeq] = field(default_factory=list)
    # If set, the previous step's batch decodes again, each sequence from the token that it sampled
    # there. The fields below are then unused.
    continues: bool = False
    blocks: BlockChanges = field(default_factory=BlockChanges)
    encoder: EncoderStep = field(default_factory=EncoderStep)
    drafted: Sequence[int] = ()  # the keys of the sequences that keep a cache in the draft model
    next_draft_depth: int = 0  # how many tokens a head may draft ahead, for the step after this
    buffer_bytes: int = 0  # what MLX's buffer cache may hold from this step on
    active_bytes: int = 0  # above this, MLX must wait for queued work before it allocates more
    working_bytes: int = 0  # reserved on top of `active_bytes`, for activations
