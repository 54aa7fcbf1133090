"""Deciding what runs in each step, so that reservations never pass the budget. It imports no MLX.

When memory is short it gives up, in this order: cached buffers, prompt-cache entries, the size of
the prefill chunk, new admissions, and last the youngest running request, which is recomputed later.
"""

from array import array
from bisect import insort
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

from launcher.engine.protocol.capacity import Room
from launcher.engine.protocol.request import Failure, Finish, Output, Request, Token
from launcher.engine.protocol.step import Batch, Chunk, Open, Row
from launcher.engine.scheduling.prefixes import follow, snapshot_places
from launcher.engine.scheduling.prompt_cache import Entry, Match, PromptCache
from launcher.engine.scheduling.reservations import Chunks, Reservations, share_tokens
from launcher.engine.scheduling.sequence import Sequence
from launcher.planning.fit import largest_chunk
from launcher.planning.shape import whole_pages
from launcher.settings.schema import Settings

ANSWER_HEADROOM = 128  # answer tokens reserved at admission; the rest is reserved page by page


@dataclass
class _Draft:
    """The draft model's share of memory, while a request speculates."""

    tokens: int | None = None
    bytes: int = 0


class Scheduler:
    def __init__(self, settings: Settings, room: Room) -> None:
        self.settings, self.room = settings, room
        self.reservations = Reservations(room.costs, room.min_chunk)
        self.prompt_cache = PromptCache(settings.prompt_cache.limit or 0, room.costs.shape.rewinds)
        self.waiting: list[Sequence] = []  # both in order of arrival
        self.running: list[Sequence] = []
        self.counts: Counter[str] = Counter()
        self.reserved_bytes = 0
        self._limit_bytes = room.bytes
        self.committed_bytes = 0  # reservations, and all that the caches may hold beside them
        self.steady = False  # the last batch's rows may go on as they are
        self._serial = count()
        self._drop: list[int] = []
        self._failures: list[Output] = []

    @property
    def accepting(self) -> bool:
        shortest = self.room.costs.request_bytes(1, self.room.min_chunk)
        return self._limit_bytes >= shortest

    def add(self, request: Request) -> None:
        if refusal := self.room.refusal(len(request.prompt), request.max_tokens):
            self._failures.append(Output(request.id, failure=refusal))
            return
        length = len(request.prompt) + request.max_tokens if request.max_tokens else None
        tokens = array("i", request.prompt)
        self.waiting.append(
            Sequence(request, next(self._serial), tokens, length or self.room.context)
        )
        self.steady &= len(self.running) >= self.settings.batch.parallel

    def cancel(self, request_id: int) -> None:
        self.waiting = [each for each in self.waiting if each.request.id != request_id]
        for each in self.running:
            each.ended |= each.request.id == request_id
        self.steady = False

    def set_ceiling(self, ceiling_bytes: int) -> None:
        """What the machine can give to requests and caches right now."""
        self._limit_bytes = min(self.room.bytes, ceiling_bytes)
        may_admit = self.waiting and len(self.running) < self.settings.batch.parallel
        if may_admit or self._limit_bytes < self.committed_bytes:
            self.steady = False

    def drop_prompt_cache(self) -> None:
        self._drop += self.prompt_cache.evict(0)
        self.steady = False

    def advance(self) -> bool:
        """Let the same rows decode once more, if that needs no decision."""
        if not self.steady or any(
            each.computed >= min(each.capacity, each.max_length - 1) for each in self.running
        ):
            return False
        for each in self.running:
            each.computed += 1
        return True

    def schedule(self, now: float) -> Batch:
        batch = Batch()
        self._retire()
        self._grow()
        pinned = self._admit(batch, now)
        free = self._limit_bytes - sum(entry.bytes for entry in pinned.values())
        chunks = self._cut_chunks(free)
        need = self.reservations.need(self.running, chunks)
        draft = self._plan_draft(free - need.bytes)
        self.reserved_bytes = need.bytes + draft.bytes
        left = self._limit_bytes - self.reserved_bytes
        self._drop += self.prompt_cache.evict(left, pinned)
        self._read(batch, chunks, left, pinned)
        self._decode(batch, draft)

        spare = max(left - self.prompt_cache.bytes, 0)
        batch.buffer_bytes = min(self.settings.allocator.cache_limit or 0, spare)
        batch.active_bytes = max(self._limit_bytes - batch.buffer_bytes - need.working_bytes, 0)
        batch.drop, self._drop = self._drop, []
        self.committed_bytes = self.reserved_bytes + self.prompt_cache.bytes + batch.buffer_bytes
        # Once a prompt is read, it may speculate, or lend its prefix to those that wait for it.
        changes = draft.tokens is not None or bool(chunks and (self.room.draft or self.waiting))
        self.steady = 0 < len(batch.decode) == len(self.running) and not changes
        return batch

    def record(self, tokens: dict[int, list[Token]]) -> list[Output]:
        """Take each row's new tokens: one, or several after a speculative step."""
        outputs = []
        for each in self.running:
            for index, token in enumerate(tokens.get(each.key, ())):
                if each.ended:
                    break
                each.tokens.append(token.id)
                each.computed += bool(index)
                finish: Finish | None = None
                if token.id in each.request.stop_tokens:
                    finish = "stop"
                elif len(each.tokens) >= each.max_length:
                    finish = "length"
                if finish:
                    each.ended, self.steady = True, False
                outputs.append(Output(each.request.id, token, finish, None, each.cached_tokens))
        return outputs

    def recover(self, message: str) -> None:
        """A step failed and all states are lost. Retry its requests singly, to find the one."""
        alive = [each for each in self.running if not each.ended]
        for each in list(self.running):
            self._release(each)
        self.drop_prompt_cache()
        if len(alive) == 1:
            self._fail(alive[0], Failure("engine_error", message))
            return
        for each in alive:
            each.suspect = True
            insort(self.waiting, each, key=lambda other: other.arrival)

    def take_failures(self) -> list[Output]:
        failures, self._failures = self._failures, []
        return failures

    def _retire(self) -> None:
        for each in [each for each in self.running if each.ended]:
            self.running.remove(each)
            self._drop += self.prompt_cache.keep(self._entry(each, each.key, each.held_bytes))

    def _grow(self) -> None:
        """Reserve the next page where it is due, and pause the youngest until all of it fits."""
        lookahead = 1 + (self.settings.model.draft_tokens if self.room.draft else 0)
        grew = False
        for each in self.running:
            wanted = whole_pages(min(each.computed + lookahead, each.max_length))
            grew |= wanted > each.capacity
            each.capacity = max(wanted, each.capacity)
        # The last one keeps what it holds, so that pressure from outside costs no work.
        while len(self.running) > (not grew) and not self._fits(self.running, self._limit_bytes):
            youngest = self.running[-1]
            self._release(youngest)
            insort(self.waiting, youngest, key=lambda each: each.arrival)
            self.counts["pauses"] += 1

    def _admit(self, batch: Batch, now: float) -> dict[int, Entry]:
        """Start waiting requests in order. Returns the entries that this step copies from."""
        pinned: dict[int, Entry] = {}
        cache, places = self.prompt_cache, self.settings.batch.parallel
        for each in list(self.waiting):
            if len(self.running) >= places:
                break
            headroom = min(len(each.tokens) + ANSWER_HEADROOM, each.max_length)
            each.capacity = whole_pages(headroom)
            if not self._fits([each], self._limit_bytes):
                self._hold(each, now)
                continue
            each.held_since = None
            free = self._limit_bytes - sum(entry.bytes for entry in pinned.values())
            rows = [*self.running, each]
            if (self.running and any(row.suspect for row in rows)) or not self._fits(rows, free):
                break
            match = self._match(each)
            if cache.limit_bytes and follow(each, match, self.running, cache.rewinds):
                places -= 1  # it keeps its place, and later requests may take the others
                continue
            if (source := match.source) and source.key in cache.entries:
                each.held_bytes = 0 if cache.rewinds else source.bytes
                if self._fits(rows, free - (0 if source.key in pinned else source.bytes)):
                    pinned[source.key] = source
                    cache.touch(source.key)
                else:
                    each.held_bytes, match = 0, replace(match, source=None, length=0)
            batch.open.append(self._start(each, match))
        return pinned

    def _match(self, sequence: Sequence) -> Match:
        live = self.running if self.prompt_cache.rewinds else []
        lent = (self._entry(each, each.key, each.held_bytes) for each in live)
        return self.prompt_cache.match(sequence.tokens, lent)

    def _start(self, each: Sequence, match: Match) -> Open:
        self.waiting.remove(each)
        insort(self.running, each, key=lambda other: other.arrival)
        if each.key < 0:
            each.cached_tokens = match.length
            self.counts["prompt_cache_hits"] += bool(match.length)
            self.counts["reused_tokens"] += match.length
        each.key, each.computed, each.snapshot_at = next(self._serial), match.length, []
        if self.prompt_cache.limit_bytes and not self.prompt_cache.rewinds:
            each.snapshot_at = snapshot_places(each, match)
        return Open(
            each.key, each.capacity, match.source.key if match.source else None, match.length
        )

    def _hold(self, each: Sequence, now: float) -> None:
        each.held_since = now if each.held_since is None else each.held_since
        if now - each.held_since > self.settings.memory.max_wait:
            self.waiting.remove(each)
            needed = self.reservations.need([each]).bytes
            self._fail(each, self.room.held_too_long(needed, self._limit_bytes, self.settings))

    def _cut_chunks(self, free_bytes: int) -> Chunks:
        """The oldest prompt always advances; the other places go to the shortest."""
        batch = self.settings.batch
        readers = [each for each in self.running if each.unread]
        if not readers:
            return {}
        readers[1:] = sorted(readers[1:], key=lambda each: each.unread)
        decoding = len(readers) < len(self.running)
        del readers[batch.max_prefill :]

        def fits(tokens: int) -> bool:
            return self._fits(self.running, free_bytes, share_tokens(readers, tokens))

        step = batch.mixed_prefill_step if decoding else batch.prefill_step
        step = largest_chunk(step, self.room.min_chunk, fits)
        return share_tokens(readers if fits(step) else readers[:1], step)

    def _plan_draft(self, free_bytes: int) -> _Draft:
        if not self.room.draft or len(self.running) != 1 or self.waiting:
            return _Draft()
        (each,) = self.running
        if each.unread or each.request.sampling.uses_history:
            return _Draft()
        tokens = self.settings.model.draft_tokens
        needed = self.room.draft.request_bytes(
            each.capacity, self.settings.batch.mixed_prefill_step
        )
        needed += self.room.costs.decode_bytes([(each.capacity, False)] * tokens)
        if needed > free_bytes:
            return _Draft()
        return _Draft(min(tokens, each.max_length - len(each.tokens) - 1), needed)

    def _read(
        self, batch: Batch, chunks: Chunks, left_bytes: int, pinned: dict[int, Entry]
    ) -> None:
        for each in self.running:
            each.held_bytes = self.reservations.cache_bytes(each, chunks.get(each, 0))
        for each, tokens in chunks.items():
            batch.prefill.append(
                Chunk(each.key, each.tokens[each.computed : each.computed + tokens])
            )
            each.computed += tokens
            if each.snapshot_at[:1] != [each.computed]:
                continue
            del each.snapshot_at[0]
            capacity = whole_pages(each.computed)
            size = self.room.costs.shape.cache_bytes(capacity, tokens)
            entry = self._entry(each, next(self._serial), size)
            limit = min(left_bytes, self.prompt_cache.limit_bytes) - entry.bytes
            if self.prompt_cache.wants(entry) and sum(e.bytes for e in pinned.values()) <= limit:
                self._drop += self.prompt_cache.evict(limit, pinned)
                self.prompt_cache.add(entry)
                pinned[entry.key] = entry
                batch.snapshots.append(Open(entry.key, capacity, each.key, each.computed))

    def _decode(self, batch: Batch, draft: _Draft) -> None:
        batch.draft_tokens = draft.tokens
        for each in self.running:
            if not each.unread:
                prompt_length, sampling = len(each.request.prompt), each.request.sampling
                batch.decode.append(
                    Row(each.key, each.capacity, each.tokens, prompt_length, sampling)
                )
                each.computed += 1
                each.held_bytes = self.room.costs.shape.cache_bytes(each.capacity, 1)

    def _fits(self, rows: list[Sequence], free_bytes: int, chunks: Chunks | None = None) -> bool:
        need = self.reservations.need(rows, chunks)
        cap = self.settings.kv.budget
        return need.bytes <= free_bytes and (cap is None or need.cache_bytes <= cap)

    def _entry(self, each: Sequence, key: int, cache_bytes: int) -> Entry:
        size = cache_bytes + self.room.costs.shape.slack_bytes
        return Entry(key, each.tokens[: each.computed], size)

    def _release(self, each: Sequence) -> None:
        self.running.remove(each)
        self._drop.append(each.key)
        each.computed = each.held_bytes = 0

    def _fail(self, each: Sequence, failure: Failure) -> None:
        self._failures.append(Output(each.request.id, failure=failure))
