"""Runs the real scheduler against a fake device, which checks every step and counts its bytes."""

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
    "hybrid": (FULL, KVCacheSpec("recurrent", 2, 99 * KIB, update_bytes=KIB)),
}
ALL_CACHES = CACHES | {"no rollback": (FULL, KVCacheSpec("recurrent", 2, 99 * KIB))}


class _FakeThreads:
    """Replaces the disk's thread pools. It runs one task in every `steps_per_task` steps."""

    def __init__(self, steps_per_task):
        self._steps_per_task = steps_per_task
        self._steps_waited = 0
        self._tasks = deque()

    def submit(self, task, *arguments):
        future = Future()
        self._tasks.append((future, partial(task, *arguments)))
        return future

    def run(self):
        self._steps_waited += 1
        if self._tasks and self._steps_waited >= self._steps_per_task:
            future, task = self._tasks.popleft()
            self._steps_waited = 0
            try:
                future.set_result(task())
            except OSError as error:
                future.set_exception(error)


class Simulation:
    """A scheduler with `capacity_mib` for requests, and a fake model that takes a second per step.

    In place of KV, a page holds for each position a digest of all tokens up to there, and a slot
    holds the latest digest. So a sequence that is given the wrong block fails an assertion.
    `overrides` are settings, with "__" for each dot.
    """

    def __init__(self, capacity_mib, family="dense", copied_prefix_tokens=0, **overrides):
        self.model_spec = ModelSpec(
            "synthetic", "", "float32", 0, "", ALL_CACHES[family], 9000, 99, 1, 1, 0
        )
        self.costs = Costs(
            self.model_spec,
            fixed_bytes=0,
            token_bytes=4 * KIB,
            score_bytes=4,
            context_bytes=0,
            copied_prefix_tokens=copied_prefix_tokens,
        )
        defaults = {"allocator.cache_limit": MIB, "batch.prefill_step": 256}
        defaults["model.lookup_tokens"] = 0
        settings = {key.replace("__", "."): value for key, value in overrides.items()}
        plan = plan_for(None, defaults | settings)
        available_bytes = int(capacity_mib * MIB)
        self.ceiling_bytes = available_bytes
        context = longest(9000, lambda length: self.costs.chat_bytes(length, 16) <= available_bytes)
        capacity = Capacity(available_bytes, context, self.costs, None, 16, plan.budget)
        self.scheduler = Scheduler(SchedulerConfig.of(plan.settings), capacity)
        self.queue = self.scheduler.queue
        self.blocks = {}  # the contents of each block on the fake device
        self.block_bytes = {}
        self.outputs = []
        self.now = 0
        self.num_prefilled = 0
        self.threads = _FakeThreads(1)

    def use_disk(self, folder, limit_mib=200, steps_per_file=1):
        disk = self.scheduler.disk
        self.threads = _FakeThreads(steps_per_file)
        disk.writes.thread = disk.readers = self.threads
        sizes = block_bytes(self.model_spec)
        index = BlockIndex(CacheFolder(folder, int(limit_mib * MIB)), "", sizes)
        disk.attach(Storage(index, self, sizes))  # this is the serializer
        return self

    def save(self, kv_group, block):
        return SavedBlock(list(self.blocks[block].items()), b"")

    def make_buffer(self, num_bytes):
        return memoryview(bytearray(1))

    def restore(self, kv_group, block, saved):
        assert not self.blocks[block]
        self.blocks[block] = dict(saved.layout)

    def add(self, *requests):
        for request in requests:
            self.scheduler.add(request)

    def step(self):
        """Run one step as the engine would, and return the scheduler's output."""
        self.now += 1
        scheduler = self.scheduler
        self.threads.run()
        scheduler.can_continue_decode &= not scheduler.disk.due
        scheduler_output = scheduler.schedule_next_decode()
        if not scheduler_output:
            scheduler.disk.exchange()
            scheduler_output = scheduler.schedule(self.now)
        if not scheduler_output.continues:
            self._apply_block_changes(scheduler_output.blocks)
            self._check_memory(scheduler_output)
        runner_output = ModelRunnerOutput(scheduled_seqs=scheduler_output.scheduled_seqs)
        for scheduled in scheduler_output.scheduled_seqs:
            self._forward(scheduled)
            if scheduled.sampling_state:
                runner_output.sampled[scheduled.sampling_state.key] = _sample(scheduled)
        self.outputs += (
            scheduler.update_from_output(runner_output, self.now + 1) + scheduler.take_failures()
        )
        return scheduler_output

    def set_ceiling(self, ceiling_bytes):
        """Set the memory ceiling, as if other programs had taken or freed memory."""
        self.ceiling_bytes = ceiling_bytes
        self.scheduler.set_ceiling(ceiling_bytes)

    def drain(self):
        """Step until all requests and disk transfers have ended."""
        for _ in range(30_000):
            self.step()
            if not (self.queue.running or self.queue.waiting or self.scheduler.disk.holds_blocks):
                return
        raise AssertionError("a request starves")

    def first_token_order(self):
        """Return the request ids in the order of their first outputs."""
        return list(dict.fromkeys(output.request_id for output in self.outputs))

    def cached_blocks(self):
        entries = self.scheduler.prompt_cache.entries
        return {block for entry in entries for block in blocks_of(entry.block_table)}

    def _apply_block_changes(self, changes):
        for block in changes.freed:
            self.blocks.pop(block, None)
        for slot, num_accepted in changes.commits.items():
            self.blocks[slot]["state"] = self.blocks[slot].pop("drafts")[num_accepted]
        for table in changes.grown:
            for kv_group, blocks in table.items():
                for block in blocks_of({kv_group: blocks}):
                    self.blocks.setdefault(block, {})
                    self.block_bytes[block] = self.model_spec.page_bytes.get(
                        kv_group, self.model_spec.slot_bytes(0, 0)
                    )
        for _, source, target in changes.copies:
            self.blocks[target] = dict(self.blocks[source])
            self.block_bytes[target] = self.block_bytes[source]

    def _check_memory(self, scheduler_output):
        """Check the scheduler's byte counts against the device's, and the step against limits."""
        scheduler = self.scheduler
        chunks = [
            (scheduled.length, scheduled.position + scheduled.length)
            for scheduled in scheduler_output.scheduled_seqs
            if not scheduled.sampling_state
        ]
        allocated_bytes = sum(self.block_bytes[block] for block in self.blocks)
        total_bytes = (
            allocated_bytes + self.costs.prefill_bytes(chunks) + scheduler_output.buffer_bytes
        )
        assert allocated_bytes == scheduler.blocks.running_bytes + scheduler.blocks.cached_bytes
        assert total_bytes <= scheduler.capacity.available_bytes
        assert total_bytes <= self.ceiling_bytes or len(self.queue.running) == 1 or not total_bytes
        assert scheduler.prompt_cache.bytes <= scheduler.prompt_cache.limit_bytes
        assert len(self.queue.running) <= scheduler.config.batch.parallel
        assert len(chunks) <= scheduler.config.batch.max_prefill

    def _forward(self, scheduled):
        """Write the digests of the scheduled tokens, and check a sample of the earlier ones."""
        (seq,) = [seq for seq in self.queue.running if seq.block_table is scheduled.block_table]
        start = scheduled.position
        end = start + scheduled.length
        assert list(scheduled.tokens) == list(seq.tokens[start : end - scheduled.num_draft_tokens])
        self.num_prefilled += 0 if scheduled.sampling_state else scheduled.length
        digests = seq.__dict__.setdefault("digests", [0])
        del digests[start + 1 :]
        for token in [
            *seq.tokens[len(digests) - 1 : end - scheduled.num_draft_tokens],
            *scheduled.draft_token_ids,
        ]:
            digests.append(hash((digests[-1], token)))
        for kv_group, blocks in scheduled.block_table.items():
            if not kv_group.paged:
                assert self.blocks[blocks[0]].get("state", 0) == digests[start], "another's state"
                self.blocks[blocks[0]]["state"] = digests[end]
                if scheduled.num_draft_tokens and self.model_spec.rolls_back:
                    self.blocks[blocks[0]]["drafts"] = digests[start + 1 : end + 1]
                continue
            for position in range(start, end):
                self.blocks[blocks[position // PAGE_TOKENS]][position] = digests[position + 1]
            window_start = kv_group.first_visible(start)
            for position in {
                *range(window_start, start, 64),
                max(start - 1, 0),
                *range(min(kv_group.keep, start)),
            }:
                assert (
                    self.blocks[blocks[position // PAGE_TOKENS]][position] == digests[position + 1]
                ), "another's KV"


def _sample(scheduled):
    """Count from 0 to 6 repeatedly, but break the pattern at every 23rd token.

    So n-gram drafts are mostly accepted, and sometimes rejected.
    """
    sampled = []
    for position, draft_token in enumerate(
        [*scheduled.draft_token_ids, None], scheduled.position + 1
    ):
        sampled.append(Token(position % 7 if position % 23 else 50))
        if sampled[-1].id != draft_token:
            return sampled
