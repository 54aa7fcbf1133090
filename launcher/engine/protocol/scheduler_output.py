"""What the scheduler asks of the device in one step. Blocks of state are named by numbers."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from launcher.engine.protocol.request import Failure, Request, Token
from launcher.memory.model_spec import KVCacheGroup

NULL_BLOCK = -1  # in place of a page that has left its window
MAX_CHECKED_TOKENS = 32  # in a step with guesses; more would cost much more than a plain step

# A sequence's blocks in each pool: its pages in the order of their tokens, or its one slot.
BlockTable = Mapping[KVCacheGroup, tuple[int, ...]]


class BlockCopy(NamedTuple):
    pool: KVCacheGroup
    source: int
    target: int


class BlockChanges(NamedTuple):
    """Blocks are freed, then made, then copied."""

    freed: Sequence[int] = ()
    grown: Sequence[BlockTable] = ()  # these name blocks that do not exist yet
    copies: Sequence[BlockCopy] = ()
    padding: Mapping[KVCacheGroup, int] = {}  # the empty blocks that a store may keep from now on


Mask = bytes  # a bit for each token of the vocabulary, the lowest first

# In place of a sequence's tokens when its mask was not ready in time. It samples again later.
MASK_LATE = Failure("unavailable", "The grammar's mask was late.")


class MaskSource(Protocol):
    """A sequence's place in its grammar."""

    def request_masks(
        self, earlier: Sequence[int], position: int, fed: Sequence[int]
    ) -> Future[list[Mask] | Failure]:
        """Start on a mask for the token after each of `fed`, which begins at `position`."""

    def mark_late(self) -> None:
        """Note that the step went on without those masks."""


class SamplingState(NamedTuple):
    """An answer in the making: what sampling must know of it."""

    key: int
    request: Request
    tokens: Sequence[int]  # the prompt, then the answer so far
    matcher: MaskSource | None = None


class ScheduledSeq(NamedTuple):
    """Tokens for one sequence: a chunk of its prompt, its last token, or a draft to check."""

    tokens: Sequence[int]
    position: int  # whatever the blocks hold from here on is overwritten
    block_table: BlockTable
    wants_logits: bool = False  # after each of its tokens
    sampling_state: SamplingState | None = None  # whose next tokens are sampled from them
    num_draft_tokens: int = 0  # how many tokens are added to `tokens`, to be checked
    draft_token_ids: Sequence[int] = ()  # those guesses, unless the draft model makes them
    prompt_logprobs_for: SamplingState | None = (
        None  # whose prompt's log-probabilities are read from the logits
    )

    @property
    def length(self) -> int:
        return len(self.tokens) + self.num_draft_tokens


@dataclass
class ModelRunnerOutput:
    """Of one step, by the key of each choice."""

    sampled: dict[int, list[Token] | Failure] = field(default_factory=dict)
    prompt_logprobs: dict[int, list[Token] | Failure] = field(default_factory=dict)
    scheduled_seqs: Sequence[ScheduledSeq] = ()  # as it ran, with the guesses that were really made
    draft_prefilled: bool = False  # the draft model read a chunk, and guessed nothing


@dataclass
class SchedulerOutput:
    scheduled_seqs: list[ScheduledSeq] = field(default_factory=list)
    continues: bool = False  # each row of the step before is fed the token that it sampled there
    blocks: BlockChanges = field(default_factory=BlockChanges)
    drafted: Sequence[int] = ()  # the choices whose state the draft model keeps
    buffer_bytes: int = 0  # what MLX's buffer cache may hold from this step on
    active_bytes: int = 0  # above this, MLX must wait for queued work before it allocates more
    working_bytes: int = 0  # reserved above that, for activations
