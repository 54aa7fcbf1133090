"""Decide which picture the tower encodes in each step, and which encodings are kept.

Encoding takes its share of a step's token budget, as prefill does, so a large picture is spread
over several steps and other sequences decode in between. One picture is encoded at a time.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.engine.protocol.images import EncoderStep, EncodingWork, ImageItem, ImagePart, Pixels
from launcher.engine.scheduling.image_tokens import image_across
from launcher.engine.scheduling.sequence import Sequence
from launcher.memory.vision_spec import VisionSpec


@dataclass
class _Job:
    """A picture that is partly encoded. Its costs are in tokens of the step's budget."""

    pixels: Pixels
    cost: int
    cost_left: int


class EncoderScheduler:
    """The scheduler's view of the encoder and its cache: hashes and token counts, no tensors."""

    def __init__(self, vision: VisionSpec, counts: Counter[str]) -> None:
        self.vision = vision
        self._counts = counts
        self._cached: dict[bytes, int] = {}  # each picture's tokens, least recently used first
        self._job: _Job | None = None

    def reset(self) -> None:
        """Forget all encodings, after the device has dropped them."""
        self._cached.clear()
        self._job = None

    def schedule(self, prefilling: list[Sequence], token_budget: int) -> tuple[EncoderStep, int]:
        """Plan a step's encoding for `prefilling`, oldest first, and set their `prefill_limit`s.

        Return the work, and what it leaves of `token_budget`. While some sequence can prefill, it
        leaves at least half.
        """
        freed: list[bytes] = []
        work: list[EncodingWork] = []
        if self._job and self._job.pixels not in self._wanted(prefilling, token_budget):
            freed.append(self._job.pixels.hash)
            self._job = None
        self._set_limits(prefilling)
        can_prefill = any(seq.max_chunk_size for seq in prefilling)
        kept_budget = token_budget // 2 if can_prefill else 0
        budget = token_budget - kept_budget
        while budget and (job := self._job or self._begin(prefilling, token_budget, freed)):
            spent = min(budget, job.cost_left)
            budget -= spent
            job.cost_left -= spent
            work.append(EncodingWork(job.pixels, job.cost, job.cost_left))
            self._job = job if job.cost_left else None
            if not job.cost_left:
                self._cached[job.pixels.hash] = self.vision.layout.num_tokens(job.pixels.size)
                self._counts["encoded_images"] += 1
        self._set_limits(prefilling)
        return EncoderStep(freed, work), kept_budget + budget

    def parts(self, seq: Sequence, start: int, stop: int) -> list[ImagePart]:
        """Return the pictures that a chunk of `seq` overlaps, and mark them as recently used."""
        parts = []
        for item in seq.request.mm_items:
            if item.offset < stop and start < item.end:
                self._cached[item.pixels.hash] = self._cached.pop(item.pixels.hash)
                first_row = seq.tokens[item.offset : start].count(self.vision.layout.image_token_id)
                parts.append(ImagePart(item, first_row))
        return parts

    def _begin(self, prefilling: list[Sequence], lookahead: int, freed: list[bytes]) -> _Job | None:
        """Make room for the first picture that is wanted, and return its job. It may have to wait.

        The encodings that a sequence is about to prefill stay. That sequence can go on, so they
        will not stay for long.
        """
        pixels = next(self._wanted(prefilling, lookahead), None)
        if not pixels:
            return None
        pinned = {
            item.pixels.hash
            for seq in prefilling
            for item in self._upcoming(seq, lookahead)
            if item.pixels.hash in self._cached
        }
        num_tokens = self.vision.layout.num_tokens(pixels.size)
        max_cached_tokens = self.vision.cache_tokens - num_tokens
        if sum(self._cached[image_hash] for image_hash in pinned) > max_cached_tokens:
            return None
        evictable = iter([image_hash for image_hash in self._cached if image_hash not in pinned])
        while sum(self._cached.values()) > max_cached_tokens:
            freed.append(next(evictable))
            del self._cached[freed[-1]]
        cost = self.vision.encoding_cost(num_tokens)
        return _Job(pixels, cost, cost)

    def _wanted(self, prefilling: list[Sequence], lookahead: int) -> Iterator[Pixels]:
        """Yield the picture that holds up each sequence, or will within `lookahead` tokens."""
        for seq in prefilling:
            for item in self._upcoming(seq, lookahead):
                if item.pixels.hash not in self._cached:
                    yield item.pixels

    def _upcoming(self, seq: Sequence, lookahead: int) -> Iterator[ImageItem]:
        """Yield the pictures in the next tokens of `seq`, up to the first that is not encoded."""
        for item in seq.request.mm_items:
            if item.offset > seq.num_computed_tokens + lookahead:
                return
            if item.end > seq.num_computed_tokens:
                yield item
                if item.pixels.hash not in self._cached:
                    return

    def _set_limits(self, prefilling: list[Sequence]) -> None:
        """Stop each sequence's prefill at its next picture that is not encoded."""
        for seq in prefilling:
            if self.vision.is_bidirectional:  # a snapshot would end a chunk inside a picture
                items = seq.request.mm_items
                seq.snapshot_at = [at for at in seq.snapshot_at if not image_across(items, at)]
            upcoming = self._upcoming(seq, len(seq.tokens))
            missing = (item.offset for item in upcoming if item.pixels.hash not in self._cached)
            seq.prefill_limit = next(missing, None)
