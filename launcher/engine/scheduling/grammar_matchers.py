"""Compiling grammars and computing their token masks on threads, away from the step loop.

A mask is usually computed while the model runs the same step. If a sequence's masks delay the
steps, its matcher is marked *slow*: the sequence then decodes only when its next mask is already
there. A run of cheap masks removes the mark, since a busy host can make one mask late.
"""

import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import cached_property
from weakref import WeakValueDictionary

from llguidance import LLMatcher

from launcher.engine.protocol.request import Failure
from launcher.engine.protocol.scheduler_output import MASK_LATE, Mask
from launcher.memory.grammars import Grammar, matcher_bytes
from launcher.text.grammar.matcher import (
    ENGINE_STACK_BYTES,
    BackgroundConsumer,
    TokenTables,
    describe_error,
)
from launcher.text.grammar.vocabulary import Vocabulary

Masks = list[Mask] | Failure

_COSTLY_MASK_SECONDS = 0.005  # of CPU time
_MAX_COSTLY_MASKS = 8  # this many more costly masks than cheap ones make a sequence slow
_CHEAP_MASKS_TO_RECOVER = 16  # consecutive cheap masks that end the slow state
_MAX_TIMES_SLOW = 3  # a sequence that has become slow this often stays slow
_MAX_FAST_BRANCHES = 1000  # a grammar with more is slow from its start; masks cost their square
_IDLE_SECONDS = 0.02


class GrammarBackend:
    """Opens the matchers of one model. Sequences with the same grammar share its compilation."""

    def __init__(self) -> None:
        self._tables: TokenTables | None = None
        self._vocabulary: Vocabulary | None = None  # until the tables are built from it
        self._stops: Sequence[int] = ()
        self._compiled: WeakValueDictionary[Grammar, _CompiledGrammar] = WeakValueDictionary()
        self._matchers: list[GrammarMatcher] = []

    def build_tables(self, vocabulary: Vocabulary, lazily: bool = False) -> None:
        """Build llguidance's tables, now or for the first grammar.

        That holds the GIL for up to a second, so only a start that a request waits for is lazy.
        """
        threading.stack_size(ENGINE_STACK_BYTES)
        self._stops = vocabulary.stops
        self._vocabulary = vocabulary if lazily else None
        if vocabulary.stops and not lazily:  # without a stop token, grammars are refused
            self._tables = TokenTables(vocabulary)

    def open(self, grammar: Grammar, prompt_length: int, num_late_masks: int) -> "GrammarMatcher":
        """Create a sequence's matcher. It starts as slow after late masks, or for a huge schema."""
        if self._vocabulary:
            self.build_tables(self._vocabulary)
        assert self._tables, "The engine was given no vocabulary"
        compiled = self._compiled.setdefault(grammar, _CompiledGrammar(self._tables, grammar))
        is_huge = grammar.num_branches > _MAX_FAST_BRANCHES
        times_slow = _MAX_TIMES_SLOW if is_huge else num_late_masks
        matcher = GrammarMatcher(compiled, prompt_length, self._stops, times_slow)
        self._matchers.append(matcher)
        return matcher

    def collect_closed(self) -> int:
        """Drop the closed matchers, and return the memory of those that are still busy.

        A closed matcher can be busy because a call into llguidance cannot be interrupted.
        """
        self._matchers = [
            matcher for matcher in self._matchers if matcher.is_busy or not matcher.is_closed
        ]
        closed = (matcher for matcher in self._matchers if matcher.is_closed)
        return sum(matcher_bytes(matcher.grammar, 0) for matcher in closed)


class _CompiledGrammar:
    """A grammar that is compiled at its first use, and then copied for each matcher."""

    def __init__(self, tables: TokenTables, grammar: Grammar) -> None:
        self.grammar = grammar
        self.tables = tables
        # Its slow matchers take turns, so that a request with many choices uses only one core.
        self.slow_turn = threading.Lock()
        self._lock = threading.Lock()
        self._initial: LLMatcher | None = None

    def new_matcher(self) -> LLMatcher:
        with self._lock:
            if self._initial is None:
                self._initial = self.tables.matcher(self.grammar)
            return self._initial.deep_copy()


class GrammarMatcher:
    """Tracks one sequence's state in its grammar, and computes its masks on its own thread.

    A new matcher catches up from the tokens, so a preempted sequence needs nothing saved.
    """

    def __init__(
        self, compiled: _CompiledGrammar, prompt_length: int, stops: Sequence[int], times_slow: int
    ):
        self.grammar = compiled.grammar
        self.is_ready = False  # as of the last `poll`: the sequence may decode
        self.is_slow = times_slow > 0
        self._times_slow = times_slow
        self.is_closed = False
        self._compiled = compiled
        self._stops = stops
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._is_late = False
        self.masks: Future[Masks] | None = None  # the latest computation that was started
        self._masks_inputs: tuple[int, list[int]] | None = None  # its position and input ids
        self._num_submitted = prompt_length  # tokens that the thread has seen, or may skip
        # The thread keeps the attributes below up to date.
        self._matcher: LLMatcher | None = None
        self._longest_mask_seconds = 0.0
        self._has_next_mask = False  # a mask was computed since the last token was consumed
        self._cpu_seconds = 0.0  # of the masks for the latest step
        self._num_costly_masks = 0
        self._cheap_masks_in_a_row = 0
        self._last_mask_time = time.monotonic()

    @property
    def is_busy(self) -> bool:
        return self.masks is not None and not self.masks.done()

    @property
    def is_costly(self) -> bool:
        """Whether the recent masks, although not late, have been the bottleneck of their steps."""
        return self._num_costly_masks >= _MAX_COSTLY_MASKS

    def poll(self, tokens: Sequence[int]) -> None:
        """Update `is_ready`. Start computing the first mask, or a slow sequence's next one."""
        if self.is_costly and not self.is_slow:
            self._become_slow()
        if self.is_slow or not self.is_ready:
            self.is_ready = self._submit(tokens, len(tokens) - 1, tokens[-1:]).done()
        has_recovered = self.is_ready and self._cheap_masks_in_a_row >= _CHEAP_MASKS_TO_RECOVER
        if has_recovered and self._times_slow < _MAX_TIMES_SLOW:
            self.is_slow = False

    def request_masks(
        self, tokens: Sequence[int], position: int, input_ids: Sequence[int]
    ) -> Future[Masks]:
        """Start computing the masks for one step. See `MaskSource`."""
        if self._is_late:  # an overlapped step, whose input token was sampled without a mask
            late: Future[Masks] = Future()
            late.set_result(MASK_LATE)
            return late
        return self._submit(tokens, position, input_ids)

    def mark_late(self) -> None:
        """Note that a step gave up waiting for a mask, which makes the matcher slow."""
        self._is_late = True
        if not self.is_slow:
            self._become_slow()

    def take_late(self) -> bool:
        """Return whether a step went without this sequence's mask since the last call."""
        was_late = self._is_late
        self._is_late = False
        return was_late

    def close(self) -> None:
        self.is_closed = True
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _become_slow(self) -> None:
        self.is_slow = True
        self._times_slow += 1
        self._cheap_masks_in_a_row = 0

    def _submit(
        self, tokens: Sequence[int], position: int, input_ids: Sequence[int]
    ) -> Future[Masks]:
        """Submit the masks that follow `input_ids` to the thread, unless that was already done."""
        if self.masks is None or self._masks_inputs != (position, list(input_ids)):
            unseen = []
            if position >= self._num_submitted:
                unseen = [*tokens[self._num_submitted : position], input_ids[0]]
            self._num_submitted += len(unseen)
            self.masks = self._thread.submit(self._compute_masks, unseen, input_ids[1:])
            self._masks_inputs = (position, list(input_ids))
        return self.masks

    def _compute_masks(self, unseen: Sequence[int], draft: Sequence[int]) -> Masks:
        """Consume `unseen`, and return the next mask and one after each draft token.

        The masks after a draft token that the grammar forbids are never used.
        """
        if self._matcher is None:
            self._matcher = self._compiled.new_matcher()
        with self._compiled.slow_turn if self.is_slow else nullcontext():
            return [] if self.is_closed else self._advance(self._matcher, unseen, draft)

    def _advance(self, matcher: LLMatcher, unseen: Sequence[int], draft: Sequence[int]) -> Masks:
        for token in unseen:
            if token not in self._stops and not self.is_closed:
                self._consume(matcher, token)
        self._cpu_seconds = 0.0
        masks = [self._compute_mask(matcher)]
        for token in draft:
            if token in self._stops or not _allows(masks[-1], token):
                break
            self._consume(matcher, token)
            masks.append(self._compute_mask(matcher))
        matcher.rollback(len(masks) - 1)
        self._note_cost(self._cpu_seconds)
        if matcher.is_error():  # it then allows only a stop, which would look like a normal end
            cause = describe_error(matcher)
            message = f"The answer could not be held to its schema ({cause}). Simplify the schema."
            return Failure("schema_too_complex", message)
        num_unused = 1 + len(draft) - len(masks)
        return masks + masks[-1:] * num_unused

    def _compute_mask(self, matcher: LLMatcher) -> Mask:
        began = time.thread_time()
        mask = matcher.compute_bitmask()
        seconds = time.thread_time() - began
        self._cpu_seconds += seconds
        self._longest_mask_seconds = max(self._longest_mask_seconds, seconds)
        self._has_next_mask = True
        return mask

    def _consume(self, matcher: LLMatcher, token: int) -> None:
        """Advance by one token: directly if that is known to be cheap, else without the GIL.

        Consuming a token costs no more than computing the mask before it. llguidance may have had
        that mask cached, so the longest mask so far is what counts.
        """
        if self._has_next_mask and self._longest_mask_seconds < _COSTLY_MASK_SECONDS:
            matcher.consume_token(token)
        else:
            self._consumer.consume_token(matcher, token)
        self._has_next_mask = False

    @cached_property
    def _consumer(self) -> BackgroundConsumer:
        return BackgroundConsumer(self._compiled.tables)

    def _note_cost(self, cpu_seconds: float) -> None:
        """Update the counts of costly and cheap masks.

        A mask is costly if it took over half of its step. Less is hidden behind the model's work.
        """
        now = time.monotonic()
        step_seconds = now - self._last_mask_time
        self._last_mask_time = now
        is_costly = cpu_seconds > max(_COSTLY_MASK_SECONDS, step_seconds / 2)
        self._num_costly_masks = max(self._num_costly_masks + (1 if is_costly else -1), 0)
        is_cheap = cpu_seconds < _COSTLY_MASK_SECONDS
        self._cheap_masks_in_a_row = self._cheap_masks_in_a_row + 1 if is_cheap else 0


def _allows(mask: Mask, token: int) -> bool:
    return bool((mask[token // 8] >> (token % 8)) & 1)


def wait_for_any(matchers: Iterable[GrammarMatcher]) -> None:
    """Wait a moment for the first of these matchers to finish its mask."""
    futures = [matcher.masks for matcher in matchers if matcher.masks]
    wait(futures, _IDLE_SECONDS, FIRST_COMPLETED)
