"""Keeping the running sequences in step with their grammar masks, which other threads compute."""

from dataclasses import dataclass

from launcher.engine.scheduling.grammar_matchers import GrammarBackend, wait_for_any
from launcher.engine.scheduling.request_queue import RequestQueue
from launcher.memory.model_spec import RECURRENT_STATE


@dataclass(frozen=True)
class MaskScheduler:
    """Finds which sequences have their next mask, and undoes a step that ran without its mask."""

    queue: RequestQueue
    grammars: GrammarBackend

    def rewind_late(self) -> None:
        """Rewind each sequence whose grammar mask was late, so that it feeds its last token again.

        Recurrent state cannot be rewound, so such a sequence resumes from the prompt cache.
        """
        for seq in list(self.queue.running):
            if not (seq.matcher and seq.matcher.take_late()):
                continue
            self.queue.counts["late_masks"] += 1
            seq.num_late_masks += 1
            last_position = len(seq.tokens) - 1
            if RECURRENT_STATE in seq.block_table and seq.num_computed_tokens > last_position:
                seq.num_computed_tokens = 0
                if not seq.is_finished:
                    self.queue.requeue(seq)
            else:
                seq.num_computed_tokens = min(seq.num_computed_tokens, last_position)

    def poll(self) -> None:
        """Open the grammar matchers of new sequences, and check which masks are ready."""
        for seq in self.queue.running:
            request = seq.request
            if request.grammar and not seq.matcher:
                prompt_length = len(request.prompt)
                seq.matcher = self.grammars.open(request.grammar, prompt_length, seq.num_late_masks)
            if seq.matcher:
                seq.matcher.poll(seq.tokens)

    def wait(self) -> None:
        """Wait briefly for a grammar mask that a sequence lacks, when nothing else can run."""
        wait_for_any(seq.matcher for seq in self.queue.running if seq.matcher and seq.awaits_mask)
