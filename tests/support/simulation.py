"""The scheduler without a device: a stand-in follows its steps, and counts bytes on its own."""

from collections import deque
from concurrent.futures import Future
from functools import partial

from launcher.engine.protocol.capacity import Capacity
from launcher.engine.protocol.request import Token
from launcher.engine.protocol.scheduler_output import ModelRunnerOutput
from launcher.engine.scheduling.blocks import blocks_of
from launcher.engine.scheduling.config import SchedulerConfig
from launcher.engine.scheduling.kv_offload.block_file import SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.engine.scheduling.scheduler import Scheduler
from launcher.memory.costs import Costs
from launcher.memory.model_spec import PAGE_TOKENS, KVCacheSpec, ModelSpec
from launcher.planning.disk_cache import block_bytes
from launcher.planning.memory_estimate import longest
from launcher.settings.sizes import KIB, MIB
from tests.support.plans import plan_for

FULL = KVCacheSpec("full", 4, KIB)  # 1 MiB a page
CACHES = {
    "dense": (FULL,),
    "sliding": (FULL, KVCacheSpec("sliding", 4, KIB, window=100)),
    "bounded": (KVCacheSpec("sliding", 4, KIB, window=300, keep=4),),
    "hybrid": (FULL, KVCacheSpec("recurrent", 2, 99 * KIB)),
}


class _Threads:
    """In place of the disk's threads: one task is done every so many steps."""

    def __init__(self, steps):
        self.steps, self._waited, self._tasks = steps, 0, deque()

    def submit(self, task, *arguments):
        self._tasks.append((future := Future(), partial(task, *arguments)))
        return future

    def run(self):
        self._waited += 1
        if self._tasks and self._waited >= self.steps:
            (future, task), self._waited = self._tasks.popleft(), 0
            try:
                future.set_result(task())
            except OSError as error:
                future.set_exception(error)


class Simulation:
    """A block holds, for each of its positions, a digest of all tokens up to there."""

    def __init__(self, room_mib, family="dense", **overrides):
        self.shape = ModelSpec("synthetic", "", "float32", 0, "", CACHES[family], 9000, 99, 1, 1, 0)
        self.costs = Costs(
            self.shape, fixed_bytes=0, token_bytes=4 * KIB, score_bytes=4, context_bytes=0
        )
        defaults = {"allocator.cache_limit": MIB, "batch.prefill_step": 256}
        defaults["model.lookup_tokens"] = 0
        plan = plan_for(None, defaults | {k.replace("__", "."): v for k, v in overrides.items()})
        self.limit = size = int(room_mib * MIB)
        context = longest(9000, lambda length: self.costs.chat_bytes(length, 16) <= size)
        room = Capacity(size, context, self.costs, None, 16, plan.budget)
        self.scheduler = Scheduler(SchedulerConfig.of(plan.settings), room)
        self.roster = self.scheduler.queue
        self.blocks, self.sizes, self.outputs, self.now, self.read = {}, {}, [], 0, 0
        self.threads = _Threads(1)

    def use_disk(self, folder, limit_mib=200, steps_for_a_file=1):
        disk, self.threads = self.scheduler.disk, _Threads(steps_for_a_file)
        disk.writes.thread = disk.readers = self.threads
        sizes = block_bytes(self.shape)
        disk.attach(
            Storage(BlockIndex(CacheFolder(folder, int(limit_mib * MIB)), "", sizes), self, sizes)
        )
        return self

    def save(self, pool, block):
        return SavedBlock(list(self.blocks[block].items()), b"")

    def restore(self, pool, block, saved):
        assert not self.blocks[block]
        self.blocks[block] = dict(saved.layout)

    def add(self, *requests):
        for request in requests:
            self.scheduler.add(request)

    def step(self):
        self.now += 1
        scheduler = self.scheduler
        self.threads.run()
        scheduler.can_continue_decode &= not scheduler.disk.due
        if not (step := scheduler.schedule_next_decode()):
            scheduler.disk.exchange()
            step = scheduler.schedule(self.now)
        self.last = step
        if not step.continues:
            self._change(step.blocks)
            self._check(step)
        results = ModelRunnerOutput(scheduled_seqs=step.scheduled_seqs)
        for work in step.scheduled_seqs:
            self._feed(work)
            if work.sampling_state:
                results.sampled[work.sampling_state.key] = _answer(work)
        self.outputs += (
            scheduler.update_from_output(results, self.now + 1) + scheduler.take_failures()
        )
        return step

    def press(self, limit):
        self.limit = limit
        self.scheduler.set_ceiling(limit)

    def drain(self):
        for _ in range(30_000):
            self.step()
            if not (self.roster.running or self.roster.waiting or self.scheduler.disk.holds_blocks):
                return
        raise AssertionError("a request starves")

    def first_tokens(self):
        """Request ids, in the order in which they got one."""
        return list(dict.fromkeys(output.request_id for output in self.outputs))

    def cached_blocks(self):
        entries = self.scheduler.prompt_cache.entries
        return {block for entry in entries for block in blocks_of(entry.block_table)}

    def _change(self, changes):
        for block in changes.freed:
            self.blocks.pop(block, None)
        for table in changes.grown:
            for pool, own in table.items():
                for block in blocks_of({pool: own}):
                    self.blocks.setdefault(block, {})
                    self.sizes[block] = self.shape.page_bytes.get(pool, self.shape.slot_bytes(0, 0))
        for _, source, target in changes.copies:
            self.blocks[target], self.sizes[target] = dict(self.blocks[source]), self.sizes[source]

    def _check(self, step):
        scheduler = self.scheduler
        reads = [
            (w.length, w.position + w.length) for w in step.scheduled_seqs if not w.sampling_state
        ]
        held = sum(self.sizes[block] for block in self.blocks)
        total = held + self.costs.prefill_bytes(reads) + step.buffer_bytes
        assert held == scheduler.blocks.running_bytes + scheduler.blocks.cached_bytes
        assert total <= scheduler.capacity.available_bytes
        assert total <= self.limit or len(self.roster.running) == 1 or not total
        assert scheduler.prompt_cache.bytes <= scheduler.prompt_cache.limit_bytes
        assert len(self.roster.running) <= scheduler.config.batch.parallel
        assert len(reads) <= scheduler.config.batch.max_prefill

    def _feed(self, work):
        (each,) = [each for each in self.roster.running if each.block_table is work.block_table]
        start, end = work.position, work.position + work.length
        assert list(work.tokens) == list(each.tokens[start : end - work.num_draft_tokens])
        self.read += 0 if work.sampling_state else work.length
        digests = each.__dict__.setdefault("digests", [0])
        del digests[start + 1 :]
        for token in [
            *each.tokens[len(digests) - 1 : end - work.num_draft_tokens],
            *work.draft_token_ids,
        ]:
            digests.append(hash((digests[-1], token)))
        for pool, own in work.block_table.items():
            if not pool.paged:
                assert self.blocks[own[0]].get("state", 0) == digests[start], "another's state"
                self.blocks[own[0]]["state"] = digests[end]
                continue
            for at in range(start, end):
                self.blocks[own[at // PAGE_TOKENS]][at] = digests[at + 1]
            first = pool.first_visible(start)
            for at in {*range(first, start, 64), max(start - 1, 0), *range(min(pool.keep, start))}:
                assert self.blocks[own[at // PAGE_TOKENS]][at] == digests[at + 1], "another's KV"


def _answer(work):
    """It counts from 0 to 6 again and again, and slips at every 23rd token."""
    own = []
    for position, guess in enumerate([*work.draft_token_ids, None], work.position + 1):
        own.append(Token(position % 7 if position % 23 else 50))
        if own[-1].id != guess:
            return own
