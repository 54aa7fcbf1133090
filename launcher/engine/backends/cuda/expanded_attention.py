"""Prefill MLA in its expanded form, which takes half of the absorbed form's arithmetic or less.

Every head's keys and values are computed from the cached latent vectors, and go to the ordinary
paged attention. That is done for a group of heads at a time, so that they take no more memory than
the absorbed form's queries and outputs, which the ledger counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import mlx.core as mx

from launcher.engine.backends.cuda import device
from launcher.engine.backends.cuda.block_pool import ROW_WORDS
from launcher.engine.backends.cuda.kernel import Kernel
from launcher.engine.backends.cuda.paged_attention import PagedStore, PagedView, pages_type
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.memory.model_spec import FULL_ATTENTION, PAGE_TOKENS, count_pages

MIN_TOKENS = 1024  # in a shorter chunk, expanding the context costs about as much as it saves
_BUSY_QUERIES = 64  # for each multiprocessor; a group with fewer would leave the GPU half idle
_TILE_TOKENS = 32
_HEADERS = "rows pages attention latent_attention expanded_attention"


@dataclass(frozen=True, eq=False)
class Expansion:
    """The expanded attention of one sequence's chunk, in one layer."""

    layer: LayerCacheSpec
    forward_batch: ForwardBatch
    key_weight: mx.array  # [heads, latent size, a key's size without its rotary part]
    value_weight: mx.array  # [heads, value size, latent size]
    groups: Sequence[slice] = ()  # of heads that are expanded together

    @property
    def num_pages(self) -> int:
        length = self.forward_batch.context_lens[0] + self.forward_batch.query_lens[0]
        return count_pages(length)

    @property
    def head(self) -> LayerCacheSpec:
        """The cache of one expanded head."""
        sizes = self.key_weight.shape[2] + self.layer.values.size, self.value_weight.shape[1]
        keys, values = (Heads(1, size, self.layer.keys.dtype) for size in sizes)
        return LayerCacheSpec("attention", FULL_ATTENTION, keys, values)

    def choose_groups(self) -> list[slice]:
        """Divide the heads into groups, or return none if the absorbed form suits better."""
        num_heads = len(self.key_weight)
        (num_tokens,) = self.forward_batch.query_lens
        _, latent_size, dtype = self.layer.keys
        absorbed_bytes = 2 * num_tokens * num_heads * latent_size * dtype.size
        token_bytes = absorbed_bytes // (self.num_pages * PAGE_TOKENS) - self.layer.token_bytes
        max_heads = token_bytes // (2 * self.head.token_bytes)  # as matrices, and again as pages
        if max_heads < 1 or PagedStore.decline(self.head):
            return []
        count = -(-num_heads // max_heads)
        if num_heads // count * num_tokens < _BUSY_QUERIES * device.current().multiprocessors:
            return []
        return [slice(num_heads * i // count, num_heads * (i + 1) // count) for i in range(count)]

    def attend(
        self, latents_type: str, cached: list[mx.array], layer_index: int, queries: mx.array
    ) -> mx.array:
        """Return the attention of `queries`, which are scaled. Both are `[heads, tokens, size]`.

        `cached` is the result of the write to the latent pages, and the table of their rows.
        """
        num_tokens = self.num_pages * PAGE_TOKENS
        latent, rope_keys = _gather_kernel(latents_type)(
            cached,
            [(num_tokens, part.size) for part in self.layer.parts],
            [queries.dtype] * 2,
            [layer_index],
            (self.num_pages * self.layer.token_bytes // 16, 1, 1),
        )
        outputs: list[mx.array] = []
        for group in self.groups:
            if outputs:  # at most two groups are in flight
                mx.async_eval(outputs[-1])
                mx.eval(outputs[-2:-1])
            outputs.append(self._attend_group(group, queries[group], latent, rope_keys, cached[1]))
        return mx.concatenate(outputs)

    def _attend_group(
        self, group: slice, queries: mx.array, latent: mx.array, rope_keys: mx.array, row: mx.array
    ) -> mx.array:
        """Expand a group's heads, and attend as if each were a sequence with one head."""
        num_heads, num_tokens, key_size = queries.shape
        head = self.head
        pages, table = _pack_kernel(head, self.layer.values.size)(
            [latent @ self.key_weight[group], rope_keys, self.value_weight[group] @ latent.T, row],
            [(num_heads, len(latent), head.token_bytes), (num_heads, ROW_WORDS + self.num_pages)],
            [mx.uint8, mx.int64],
            [],
            (len(latent) // _TILE_TOKENS, num_heads, 1),
        )
        context_lens = [*self.forward_batch.context_lens] * num_heads
        view = PagedView(ForwardBatch(context_lens, [num_tokens] * num_heads, True), table, head, 0)
        output = view.attend(pages, queries.reshape(-1, 1, 1, key_size), 1.0, None, None)
        return output.reshape(num_heads, num_tokens, -1)


@cache
def _gather_kernel(latents_type: str) -> Kernel:
    body = f"gather_latents<{latents_type}>((Row*)table, layer, (uint4*)latent, (uint4*)rope);"
    return Kernel(_HEADERS, ["stored", "table", "latent", "rope"], ["layer"], PAGE_TOKENS, body)


@cache
def _pack_kernel(head: LayerCacheSpec, rope_size: int) -> Kernel:
    body = f"""pack_pages<{pages_type(head)}, {rope_size}>(
        (uint4*)keys, (uint4*)rope, (uint4*)values, (Row*)row, (char*)pages, (Row*)table);"""
    return Kernel(_HEADERS, ["keys", "rope", "values", "row", "pages", "table"], [], 256, body)
