"""Take rejected draft tokens out of a sequence's recurrent state.

Rejected tokens in KV pages are simply overwritten, but recurrent state cannot be cut back. So the
stores save each draft token's inputs, and the next step tells them how many to apply.

A few models, such as LongCat with its n-gram embedding, keep state outside any module that can run
alone (`ModelSpec.rolls_back`). Their slot is copied before the step. After a rejection, the
sequence returns to that copy and prefills the accepted tokens again.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from launcher.engine.protocol.scheduler_output import ModelRunnerOutput
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.model_spec import RECURRENT_STATE


@dataclass
class _Verification:
    """One sequence's speculative step."""

    position: int  # of the step's first token, which is not a draft token
    backup: tuple[int, ...]  # a copy of the slot from before the step, if the stores need one
    num_draft_tokens: int = 0  # as the step ran; known once it has


class StateRollback:
    """Follows the sequences with recurrent state through one speculative step at a time."""

    def __init__(self, blocks: BlockManager) -> None:
        self._has_slots = blocks.model_spec.has_slots
        self._needs_backups = not blocks.model_spec.rolls_back
        self._blocks = blocks
        self._verifications: dict[Sequence, _Verification] = {}

    def extra_bytes(self, seqs: Iterable[Sequence]) -> int:
        """Return the memory that `prepare` would allocate for these sequences."""
        if not self._needs_backups:
            return 0
        slots = (slot for seq in seqs for slot in seq.block_table.get(RECURRENT_STATE, ()))
        return self._blocks.bytes_of(slots)

    def prepare(self, seqs: Iterable[Sequence]) -> None:
        """Note the sequences that verify draft tokens in the next step, before it is scheduled."""
        for seq in seqs if self._has_slots else ():
            backup: tuple[int, ...] = ()
            if self._needs_backups:
                backup = self._blocks.copy_slot(seq.block_table)[RECURRENT_STATE]
            self._verifications[seq] = _Verification(seq.num_computed_tokens, backup)

    def update_from_output(self, runner_output: ModelRunnerOutput) -> None:
        """Note how many draft tokens each sequence has really run."""
        num_draft_tokens = {
            scheduled.sampling_state.key: scheduled.num_draft_tokens
            for scheduled in runner_output.scheduled_seqs
            if scheduled.sampling_state
        }
        for seq, verification in self._verifications.items():
            verification.num_draft_tokens = num_draft_tokens[seq.key]

    def finish(self) -> bool:
        """Bring each slot back to its sequence's computed tokens, before anything else uses it.

        Return whether a sequence has to prefill some of its tokens again.
        """
        prefills_again = False
        for seq, verification in self._verifications.items():
            num_accepted = seq.num_computed_tokens - verification.position - 1
            if verification.backup:
                unused_slot = verification.backup
                if verification.num_draft_tokens and num_accepted < verification.num_draft_tokens:
                    unused_slot = seq.block_table[RECURRENT_STATE]
                    seq.block_table = {**seq.block_table, RECURRENT_STATE: verification.backup}
                    seq.num_computed_tokens = min(seq.num_computed_tokens, verification.position)
                    prefills_again |= not seq.is_finished
                self._blocks.release(unused_slot)
            elif verification.num_draft_tokens:
                self._blocks.commit(seq.block_table, max(num_accepted, 0))  # less if it has failed
        self._verifications = {}
        return prefills_again
