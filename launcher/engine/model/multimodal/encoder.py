"""Encode pictures a few layers at a time, and keep each encoding until the scheduler frees it."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from launcher.engine.model.multimodal.tower import Tower
from launcher.engine.protocol.images import EncoderStep, EncodingWork, Pixels
from launcher.memory.costs import Costs


@dataclass
class _Job:
    """A picture that is partly encoded."""

    hash: bytes
    stages: deque[mx.array]  # those that are still to be evaluated
    num_stages: int


class Encoder:
    """Owns a tower and the encoder cache. `EncoderScheduler` decides what they hold and do."""

    def __init__(self, tower: Tower, costs: Costs) -> None:
        self.tower = tower
        self.encodings: dict[bytes, mx.array] = {}  # by the picture's hash
        self._costs = costs
        self._job: _Job | None = None

    def reset(self) -> None:
        self.encodings.clear()
        self._job = None

    def run(self, step: EncoderStep, after_stage: Callable[[], None]) -> None:
        """Drop what the step frees, and then do its work. This waits for the device."""
        for image_hash in step.freed:
            self.encodings.pop(image_hash, None)
            if self._job and self._job.hash == image_hash:
                self._job = None
        for work in step.work:
            # The tower and the forward passes take turns with one reservation, and a GPU frees the
            # buffers of finished work late. So the device is idle before and after.
            mx.synchronize()
            num_tokens = self.tower.traits.layout.num_tokens(work.pixels.size)
            # Above its limit, MLX waits for queued work before it allocates more. Without that,
            # all of a stage's temporaries may exist at once, which is more than is reserved.
            limit_bytes = mx.get_active_memory() + self._costs.encoding_bytes(num_tokens) // 2
            step_limit = mx.set_memory_limit(limit_bytes)
            try:
                self._advance(work, after_stage)
                mx.synchronize()
            finally:
                mx.set_memory_limit(step_limit)

    def _advance(self, work: EncodingWork, after_stage: Callable[[], None]) -> None:
        job = self._job or self._begin(work.pixels)
        assert job.hash == work.pixels.hash
        self._job = job
        num_stages_to_leave = -(-job.num_stages * work.cost_left // work.cost)
        while len(job.stages) > num_stages_to_leave:
            stage = job.stages.popleft()
            mx.eval(stage)
            after_stage()
            if not job.stages:
                self.encodings[job.hash] = stage
                self._job = None

    def _begin(self, pixels: Pixels) -> _Job:
        width, height = pixels.size
        rgb = np.frombuffer(pixels.rgb(), np.uint8).reshape(height, width, 3)
        dtype = getattr(mx, self._costs.model_spec.dtype)
        stages = self.tower(rgb, dtype, self._costs.has_fused_tower)
        return _Job(pixels.hash, stages, len(stages))
