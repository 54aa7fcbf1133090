"""Full attention over pages of KV: one launch for all rows, whatever their lengths.

The kernels reach pages by address and write them in place. So a page is never read by the host,
which would move it, and it is freed only while no step is in flight.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.views import Fetched, Layout
from launcher.planning.shape import PAGE_TOKENS

_DECODE_WARPS, _PREFILL_WARPS = 8, 4
_QUERIES_PER_WARP = 16
_TABLE_ENTRIES = 512


@dataclass(frozen=True, eq=False)
class Page:
    array: mx.array
    address: int


class PagedKV:
    def __init__(self, layers: int, heads: int, head_size: int, dtype: mx.Dtype) -> None:
        self._shape, self._dtype = (layers, heads, 2 * PAGE_TOKENS * head_size), dtype

    def reserve(self, pages: list[Page], capacity: int) -> None:
        missing = capacity // PAGE_TOKENS - len(pages)
        pages += _locate([mx.zeros(self._shape, self._dtype) for _ in range(missing)])

    def fork(self, pages: list[Page], length: int) -> list[Page]:
        """Full pages never change again, so they are shared. A partial one is copied."""
        full, rest = divmod(length, PAGE_TOKENS)
        return pages[:full] + _locate([pages[full].array * 1] if rest else [])

    def views(self, layout: Layout, pages: list[list[Page]]) -> Iterator["PagedView"]:
        table = self.table(layout, pages)
        return (PagedView(layout, table, layer) for layer in range(self._shape[0]))

    @staticmethod
    def table(layout: Layout, pages: list[list[Page]]) -> mx.array:
        """As attention.cuh describes it. It has few sizes, so that a traced step stays valid."""
        rows: list[int] = []
        addresses: list[int] = []
        first = 0
        for past, count, own in zip(layout.pasts, layout.counts, pages, strict=True):
            if past + count > len(own) * PAGE_TOKENS:
                raise IndexError("a row would write past its pages")
            rows += (first, count, past, 4 * len(pages) + len(addresses))
            addresses += [page.address for page in own]
            first += count
        used = len(rows) + len(addresses)
        table = np.zeros(max(_TABLE_ENTRIES, 1 << used.bit_length()), np.int64)
        table[:used] = rows + addresses
        return mx.array(table)


def positions(table: mx.array, rows: int) -> mx.array:
    """Where each row of a decode step stands."""
    return table[2 : 4 * rows : 4].astype(mx.int32)


@dataclass(eq=False)
class PagedView:
    """One layer's pages, in the place of its cache."""

    layout: Layout
    table: mx.array
    layer: int

    @property
    def offset(self) -> int | mx.array:
        return self.layout.offset

    def make_mask(self, *_: Any, **__: Any) -> None:
        """The kernel is causal by itself."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[Fetched, Fetched]:
        def attend(queries: mx.array, scale: float, *_: Any) -> mx.array:
            if self.layout.packed:
                return self.attend(queries, keys, values, scale, queries.shape)
            q, k, v = (array.swapaxes(0, 2) for array in (queries, keys, values))
            return self.attend(q, k, v, scale, q.shape).swapaxes(0, 2)

        return Fetched(attend), Fetched(attend)

    def attend(
        self, q: mx.array, k: mx.array, v: mx.array, scale: float, shape: tuple[int, ...]
    ) -> mx.array:
        """Store the keys and values, and attend. Each is `[tokens, heads, 1, size]`."""
        _, heads, _, size = k.shape
        group, rows, longest = q.shape[1] // heads, len(self.layout.counts), max(self.layout.counts)
        layer, decode = [self.layer], longest == 1
        inputs = [q, k, v, self.table]
        if not decode:  # The output is only there to make attention wait for the stores.
            append = _append_kernel(heads, size)
            inputs[1:3] = append(inputs[1:], [(4,)], [mx.int32], layer, (longest, heads, rows))
        blocks = -(-longest * group // (_QUERIES_PER_WARP * (1 if decode else _PREFILL_WARPS)))
        attend = _attend_kernel(q.dtype, heads, group, size, scale, decode)
        return attend(inputs, [shape], [q.dtype], layer, (blocks, heads, rows))[0]


_ADDRESS = Kernel("attention", ["page", "out"], [], 1, "*(void**)out = page;")


def _locate(arrays: list[mx.array]) -> list[Page]:
    if not arrays:
        return []
    found = [_ADDRESS([array], [(1,)], [mx.int64], [], (1, 1, 1))[0] for array in arrays]
    mx.eval(found)
    return [Page(array, address.item()) for array, address in zip(arrays, found, strict=True)]


@cache
def _append_kernel(heads: int, size: int) -> Kernel:
    body = f"append<{heads}, {size}>(k, v, (long long*)table, layer, blockIdx.x);"
    return Kernel("attention", ["k", "v", "table", "stored"], ["layer"], size, body)


@cache
def _attend_kernel(
    dtype: mx.Dtype, heads: int, group: int, size: int, scale: float, decode: bool
) -> Kernel:
    warps, where = _DECODE_WARPS if decode else _PREFILL_WARPS, "(long long*)table, layer"
    form = f"{is_bf16(dtype)}, {heads}, {group}, {size}, {warps}, {int(decode)}"
    body, given = f"attend<{form}>(q, out, {where}, {float(scale)!r}f);", ["stored"]
    if decode:
        body, given = (
            f"append<{heads}, {size}>(k, v, {where}, 0); __syncthreads(); {body}",
            ["k", "v"],
        )
    return Kernel("attention", ["q", *given, "table", "out"], ["layer"], 32 * warps, body)
