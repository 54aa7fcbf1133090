"""Keep speculative decoding from costing more time than it saves."""

from collections import deque
from statistics import median_low

# The unit of credit is the time of one plain decode step.
_INITIAL_CREDIT = 4.0
_MAX_CREDIT = 16.0
_CREDIT_PER_PLAIN_STEP = 0.01  # so at most 1% is lost where drafts are always rejected
# The first step of each shape may compile kernels. So a few steps that lose over this much credit
# are taken for such stalls, and cost little.
_STALL_LOSS = 2.0
_EXCUSED_STALLS = 6
_EXCUSED_LOSS = 0.5
# A new batch keeps the times of an earlier one's plain steps, unless they are older than this many
# speculative steps, or the earlier batch had more tokens of context by this factor and margin.
_MAX_AGE = 512
_CONTEXT_FACTOR = 1.1
_CONTEXT_MARGIN = 512


class SpecThrottle:
    """Turns speculative decoding off while it is slower than plain decoding.

    A credit counts the time that speculation has saved or lost. Plain steps add a little to it, so
    that speculation is tried again now and then.

    A steady step is one that needs no whole schedule, allocates nothing and may overlap the one
    before. Other plain steps are slower, so their times count only until the batch is steady.
    """

    def __init__(self) -> None:
        self._credit = _INITIAL_CREDIT
        self._plain_seconds: deque[float] = deque(maxlen=5)
        self._is_steady = False
        self._num_context_tokens = 0  # of the last plain step that was timed
        self._age = 0  # speculative steps since then
        self._num_stalls = 0
        self._is_new_batch = False  # none of its steps has been timed

    @property
    def allows(self) -> bool:
        """Whether there is credit left, and enough plain steps were timed to compare with."""
        return self._credit > 0 and len(self._plain_seconds) >= 2

    def note_batch_change(self, num_context_tokens: int) -> None:
        """Forget the times of plain steps, if they may make speculation look better than it is.

        Times that are too short do no lasting harm: the plain steps that they cause replace them.
        """
        self._is_new_batch = True
        max_context = _CONTEXT_FACTOR * num_context_tokens + _CONTEXT_MARGIN
        if not self._is_steady or self._age > _MAX_AGE or self._num_context_tokens > max_context:
            self._plain_seconds.clear()
            self._is_steady = False

    def note_steady(self) -> None:
        """Forget the times of plain steps from before the batch became steady."""
        if not self._is_steady:
            self._plain_seconds.clear()
            self._is_steady = True

    def note_plain(
        self, seconds: float, is_steady: bool = True, num_context_tokens: int = 0
    ) -> None:
        self._is_new_batch = False
        if is_steady:
            self.note_steady()
        if is_steady == self._is_steady:
            self._plain_seconds.append(seconds)
            self._num_context_tokens = num_context_tokens
            self._age = 0
        self._add_credit(_CREDIT_PER_PLAIN_STEP)

    def note_speculative(self, seconds: float, tokens_per_seq: float) -> None:
        """Credit the plain steps that a speculative step replaced, less the time that it took."""
        self._age += 1
        if self._plain_seconds and (plain_seconds := median_low(self._plain_seconds)):
            self._add_credit(-self._charge_for(seconds / plain_seconds - tokens_per_seq))
        self._is_new_batch = False

    def _charge_for(self, loss: float) -> float:
        """Return the part of a step's loss that speculation is to blame for."""
        if loss > _STALL_LOSS:
            self._num_stalls += 1
            if self._num_stalls <= _EXCUSED_STALLS:
                return _EXCUSED_LOSS
        # A batch's first step also frees and allocates blocks, as a plain one would have. A stall
        # of the machine takes half of a full credit at most.
        return min(loss, 1 if self._is_new_batch else _MAX_CREDIT / 2)

    def _add_credit(self, steps: float) -> None:
        # The debt is bounded too. Otherwise one stall would turn speculation off for good.
        self._credit = min(max(self._credit + steps, -_INITIAL_CREDIT), _MAX_CREDIT)
