"""What becomes of running sequences, and of their cached state, when a step or a sequence fails."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from launcher.engine.protocol.request import Failure
from launcher.engine.scheduling.blocks import BlockManager
from launcher.engine.scheduling.kv_offload.cache import DiskCache
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.engine.scheduling.sequence import Sequence
from launcher.engine.scheduling.spec_decode import SpecScheduler

log = logging.getLogger("launcher")


@dataclass(frozen=True)
class Recovery:
    """Fails the sequence that is at fault, and lets all others go on from sound state."""

    queue: RequestQueue
    blocks: BlockManager
    disk: DiskCache
    spec_scheduler: SpecScheduler
    drop_prompt_cache: Callable[[], None]

    def requeue_all(self, batch: list[Sequence], message: str) -> None:
        """Requeue all running sequences after a step over `batch` has lost all device state.

        A sequence that was alone in the step fails with `message`. If there were several, each
        runs alone for some tokens, twice as many after each failure, to find the one at fault.
        """
        queue = self.queue
        suspects = [seq for seq in batch if not seq.is_finished]
        self.spec_scheduler.rollback()
        for seq in list(queue.running):
            seq.num_computed_tokens = 0
            if seq.is_finished:
                queue.finish(seq)
            else:
                queue.requeue(seq)
        self.drop_prompt_cache()
        for seq in suspects:
            seq.isolated_until = len(seq.tokens) + 2**seq.num_failed_steps
            seq.num_failed_steps += 1
        if len(suspects) == 1:
            queue.fail(suspects[0], Failure("engine_error", message))

    def fail(self, seq: Sequence, failure: Failure) -> None:
        """End a running sequence with `failure`, and keep its state out of the prompt cache."""
        self.queue.fail(seq, failure)
        if failure.code == "engine_error":
            self._discard_state_of(seq)
        seq.is_finished = True
        seq.num_computed_tokens = 0

    def restart_without_drafts(self, seq: Sequence) -> None:
        """Compute `seq` anew after a NaN, which may have come from a token that it would reject.

        Nothing of that step can be kept. Attention masks a value by giving it a weight of zero, so
        a NaN reaches the earlier tokens of its step, and later steps that read its page.
        """
        log.warning("A step with draft tokens gave a NaN. Its request starts again without them.")
        self.spec_scheduler.rollback()
        self.spec_scheduler.disable_drafts(seq)
        seq.num_computed_tokens = 0
        self.queue.requeue(seq)
        self._discard_state_of(seq)

    def _discard_state_of(self, seq: Sequence) -> None:
        """Keep what `seq` has computed from every later request, since it may hold a NaN."""
        self.drop_prompt_cache()  # the sequence's snapshots share its pages
        self.disk.forget(seq)
        self.blocks.note_nan()
