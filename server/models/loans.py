"""Lend the room that no loaded model's share holds to the loaded models' prompt caches.

A *loan* counts against the room from when it is granted until the engine confirms that it has
freed the memory. So shares and loans together never pass the room.
"""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Loan:
    """What one model's prompt cache may hold beyond the model's share."""

    max_bytes: int = 0
    granted_bytes: int = 0  # the limit that its engine was last given
    held_bytes: int = 0  # what the engine may still hold; more than granted while it repays

    def grant(self, size_bytes: int) -> None:
        self.granted_bytes = size_bytes
        self.held_bytes = max(self.held_bytes, size_bytes)

    def note_repaid(self) -> None:
        self.held_bytes = self.granted_bytes

    def cancel(self) -> None:
        """End the loan of an engine that has exited."""
        self.granted_bytes = self.held_bytes = 0


def adjust_loans(borrowers: Sequence[tuple[Loan, int]], spare_bytes: int) -> None:
    """Move the loans towards dividing `spare_bytes` in proportion to their models' shares.

    `borrowers` pairs each loan with that share. A loan grows only into memory that the others have
    repaid, and none changes while it is being repaid.
    """
    free_bytes = spare_bytes - sum(loan.held_bytes for loan, _ in borrowers)
    undivided_bytes = max(spare_bytes, 0)
    shares_bytes = sum(share for _, share in borrowers)
    # Loans that reach their maximum come first, so that the others divide what those leave.
    for loan, share in sorted(borrowers, key=lambda pair: pair[0].max_bytes / pair[1]):
        target_bytes = min(undivided_bytes * share // shares_bytes, loan.max_bytes)
        undivided_bytes -= target_bytes
        shares_bytes -= share
        if loan.held_bytes == loan.granted_bytes:
            granted_bytes = min(target_bytes, loan.held_bytes + max(free_bytes, 0))
            free_bytes -= max(granted_bytes - loan.held_bytes, 0)
            loan.grant(granted_bytes)
