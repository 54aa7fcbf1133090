"""Full attention over pages of KV: one launch for all rows, whatever their lengths.

The kernels reach pages by address and write them in place. So a page is never read by the host,
which would move it, and it is freed only while no step is in flight.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np

from launcher.engine.backends.cuda.kernel import Kernel, is_bf16
from launcher.engine.model.backend import Blocks, Declined, Shown
from launcher.engine.model.layers import Layer
from launcher.engine.model.layout import Layout
from launcher.engine.model.views import AttentionView, Causal, KeysAndValues
from launcher.planning.shape import PAGE_TOKENS

_HEAD_SIZES = (64, 96, 128, 256)
_DECODE_WARPS, _PREFILL_WARPS = 8, 4
_QUERIES_PER_WARP = 16
_TABLE_ENTRIES = 512


@dataclass(frozen=True, eq=False)
class Page:
    array: mx.array
    address: int


def decline(layer: Layer) -> Declined | None:
    if layer.kind != "attention" or layer.pool.window or layer.mask_window or layer.has_sinks:
        return Declined("it is not plain full attention")
    if layer.quantization or layer.keys.dtype.size != 2:
        return Declined("its cache is not in 16 bits")
    if layer.keys != layer.values or layer.keys.size not in _HEAD_SIZES:
        return Declined(f"its heads are not of one size among {_HEAD_SIZES}")
    return None


class PagedStore:
    def __init__(self, layers: Sequence[Layer]) -> None:
        heads, size, self._dtype = layers[0].keys
        self._shape = len(layers), heads, 2 * PAGE_TOKENS * size
        self._pages: dict[int, Page] = {}

    def hold(self, blocks: Blocks) -> None:
        new = [block for block in blocks if block not in self._pages]
        pages = _locate([mx.zeros(self._shape, self._dtype) for _ in new])
        self._pages.update(zip(new, pages, strict=True))

    def free(self, blocks: Collection[int]) -> None:
        for block in blocks:
            self._pages.pop(block, None)

    def save(self, block: int) -> Iterator[mx.array]:
        yield self._pages[block].array * 1

    def restore(self, block: int, saved: Iterable[mx.array]) -> None:
        del self._pages[block]
        (self._pages[block],) = _locate(list(saved))

    def locate(self, layout: Layout, blocks: Sequence[Blocks]) -> Any:
        """As attention.cuh describes it. It has few sizes, so that a traced step stays valid."""
        rows: list[int] = []
        addresses: list[int] = []
        for first, past, count, own in zip(
            layout.starts, layout.pasts, layout.counts, blocks, strict=False
        ):
            if past + count > len(own) * PAGE_TOKENS:
                raise IndexError("a row would write past its pages")
            rows += (first, count, past, 4 * len(blocks) + len(addresses))
            addresses += [self._pages[block].address for block in own]
        used = len(rows) + len(addresses)
        table = np.zeros(max(_TABLE_ENTRIES, 1 << used.bit_length()), np.int64)
        table[:used] = rows + addresses
        return table

    def show(self, layout: Layout, located: Any) -> list[Shown]:
        table = located if isinstance(located, mx.array) else mx.array(located)
        return [Shown(PagedView(layout, table, layer)) for layer in range(self._shape[0])]


def positions(table: mx.array, rows: int) -> mx.array:
    """Where each row of a decode step stands."""
    return table[2 : 4 * rows : 4].astype(mx.int32)


@dataclass(eq=False)
class PagedView(AttentionView):
    layout: Layout
    table: mx.array
    layer: int

    def write(self, keys: mx.array, values: mx.array) -> KeysAndValues:
        """They are stored by the launch that attends."""
        return keys, values

    def attend(
        self,
        written: KeysAndValues,
        q: mx.array,
        scale: float,
        mask: Causal | None,
        sinks: mx.array | None,
    ) -> mx.array:
        if self.layout.packed:
            return self.launch(q, *written, scale, q.shape)
        q, k, v = (array.swapaxes(0, 2) for array in (q, *written))
        return self.launch(q, k, v, scale, q.shape).swapaxes(0, 2)

    def launch(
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
