"""The attention kernels against attention in float32."""

import shutil
from itertools import product

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import (
    chunked_scan,
    gated_delta,
    paged_attention,
    recurrent,
    warpgroup_attention,
)
from launcher.engine.backends.cuda import device as cuda_device
from launcher.engine.model.cache_specs import Heads, LayerCacheSpec, Quantization, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.protocol.scheduler_output import NULL_BLOCK
from launcher.memory.model_spec import FULL_ATTENTION, KVCacheGroup
from tests.support.cuda import build, device, relative_error, use_device  # noqa: F401
from tests.support.matmul import launches  # noqa: F401

pytestmark = pytest.mark.cuda


HEADS = 2
CASES = {
    "plain": {"group": 3, "size": 64},
    "float16": {"size": 128, "dtype": mx.float16},
    "many heads on one": {"group": 20, "size": 32, "first": 70},
    "window and sinks": {"group": 2, "size": 64, "pool": KVCacheGroup(window=24), "sinks": True},
    "bounded": {"size": 32, "pool": KVCacheGroup(window=40, keep=4)},
    "narrower values": {"size": 96, "value_size": 32, "first": 70},
    "wide": {"group": 2, "size": 512, "first": 40},
    "wide in 4 bits": {"size": 512, "quantization": Quantization(64, 4), "first": 9, "limit": 0.03},
    "8 bits": {"size": 128, "quantization": Quantization(64, 8), "first": 70, "limit": 0.02},
    "4 bits": {"size": 96, "quantization": Quantization(32, 4), "first": 70, "limit": 0.03},
    "2 bits": {"size": 64, "quantization": Quantization(64, 2), "first": 70, "limit": 0.03},
    "4 bits in float16": {
        "group": 3,
        "size": 64,
        "dtype": mx.float16,
        "quantization": Quantization(64, 4),
        "first": 120,
    },
}


def by_sequence(forward_batch, heads):
    """Split packed heads into one `[1, heads, query_len, size]` array for each sequence."""
    return [part.swapaxes(0, 2) for part in mx.split(heads, forward_batch.query_start_loc[1:-1])]


def fake_quantize(array, quantization):
    """Round to the nearest of evenly spaced values between each group's minimum and maximum."""
    groups = array.astype(mx.float32).reshape(-1, quantization.group_size)
    minimum = groups.min(-1, keepdims=True)
    max_code = 2**quantization.bits - 1
    scale = ((groups.max(-1, keepdims=True) - minimum) / max_code).astype(array.dtype)
    codes = mx.minimum(mx.round((groups - minimum) / scale), max_code)
    return (codes * scale + minimum).reshape(array.shape)


def reference(q, k, v, layer, sinks):
    if layer.quantization:
        k = fake_quantize(k, layer.quantization)
        v = fake_quantize(v, layer.quantization)
    _, window, keep = layer.pool
    query = mx.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    key = mx.arange(k.shape[2])
    mask = (key <= query) & ((key < keep) | (key > query - (window - keep or 10**6)))
    with mx.stream(mx.cpu):
        wide = [array.astype(mx.float32) for array in (q, k, v)]
        sinks = None if sinks is None else sinks.astype(mx.float32)
        return mx.fast.scaled_dot_product_attention(*wide, scale=0.1, mask=mask, sinks=sinks)


@pytest.mark.parametrize("case", CASES)
def test_sequences_of_unequal_length_in_one_split_and_in_several(case, monkeypatch):
    mx.random.seed(0)
    get = CASES[case].get
    dtype = get("dtype", mx.bfloat16)
    group = get("group", 1)
    size = get("size")
    keys = Heads(HEADS, size, dtype)
    values = Heads(HEADS, get("value_size", size), dtype)
    layer = LayerCacheSpec(
        "attention", get("pool", FULL_ATTENTION), keys, values, get("quantization")
    )
    sinks = mx.random.normal((HEADS * group,)).astype(dtype) if get("sinks") else None
    store = paged_attention.PagedStore([layer] * 2)
    block_tables = [(0, 1), (2,), (3,)]
    history = [[], [], []]
    for block_table in block_tables:
        store.allocate(block_table)
    passes = [([get("first", 254), 1, 37], 1), ([1, 1, 1], 1), ([5, 33, 1], 30), ([1, 1, 1], 1)]
    monkeypatch.setattr(paged_attention, "_BUSY_WARPS", 1)
    for query_lens, multiprocessors in passes:
        use_device(monkeypatch, multiprocessors)
        forward_batch = ForwardBatch(
            [sum(k.shape[2] for k, _ in chunks) for chunks in history], query_lens, packed=True
        )
        q, k, v = (
            mx.random.normal((sum(query_lens), num_heads, 1, width)).astype(dtype)
            for num_heads, width in ((HEADS * group, size), keys[:2], values[:2])
        )
        view = store.layer_caches(forward_batch, store.build_metadata(forward_batch, block_tables))[
            1
        ].cache
        actual = by_sequence(
            forward_batch, view.update_and_fetch(k, v)[0].attend(q, 0.1, None, sinks)
        )
        per_sequence = zip(*(by_sequence(forward_batch, x) for x in (q, k, v)), strict=True)
        for seq, (query, *new_kv) in enumerate(per_sequence):
            history[seq].append(new_kv)
            cached_kv = [mx.concatenate(part, axis=2) for part in zip(*history[seq], strict=True)]
            assert relative_error(actual[seq], reference(query, *cached_kv, layer, sinks)) < get(
                "limit", 0.01
            )


@pytest.mark.parametrize(
    ("group", "key_size", "value_size", "dtype", "quantization"),
    [
        (3, 256, 256, mx.bfloat16, None),
        (2, 192, 64, mx.float16, None),
        (2, 128, 128, mx.bfloat16, Quantization(64, 8)),
        (1, 256, 256, mx.float16, Quantization(64, 8)),  # too large for the ring
        (1, 256, 256, mx.float16, Quantization(64, 4)),
        (1, 192, 64, mx.float16, Quantization(32, 2)),
    ],
)
def test_hopper_prefills_by_warpgroups(
    group,
    key_size,
    value_size,
    dtype,
    quantization,
    launches,  # noqa: F811
):
    if not cuda_device.current().has_warpgroups:
        pytest.skip("needs a Hopper GPU, or the emulator")
    keys, values = Heads(HEADS, key_size, dtype), Heads(HEADS, value_size, dtype)
    layer = LayerCacheSpec("attention", FULL_ATTENTION, keys, values, quantization)
    store = paged_attention.PagedStore([layer] * 2)
    block_tables = [(1, 0), (2,)]
    for block_table in block_tables:
        store.allocate(block_table)
    context_lens, query_lens = [230, 3], [50, 1]
    lengths = [280, 4]
    q, k, v = (
        [mx.random.normal((1, num_heads, length, size)).astype(dtype) for length in lengths]
        for num_heads, size in ((HEADS * group, key_size), keys[:2], values[:2])
    )
    k[0][:, :, 140] *= 8  # a score so far above the earlier ones that their sums must be rescaled

    def packed(arrays, batch):
        spans = zip(arrays, batch.context_lens, batch.query_lens, strict=True)
        parts = [x[:, :, start : start + length] for x, start, length in spans]
        return mx.concatenate(parts, axis=2).swapaxes(0, 2)

    for batch in (
        ForwardBatch([0, 0], context_lens, True),
        ForwardBatch(context_lens, query_lens, True),
    ):
        view = store.layer_caches(batch, store.build_metadata(batch, block_tables))[1].cache
        mx.eval(written := view.write(packed(k, batch), packed(v, batch)))
    actual = by_sequence(batch, view.attend(written, packed(q, batch), 0.1, None, None))
    assert "attend_by_warpgroups" in launches[-1].definition
    for seq, start in enumerate(context_lens):
        expected = reference(q[seq][:, :, start:], k[seq], v[seq], layer, None)
        assert relative_error(actual[seq], expected) < (0.02 if quantization else 0.01)


def test_a_long_sequence_is_merged_from_many_splits():
    heads = Heads(1, 32, mx.bfloat16)
    length = 32 * (paged_attention._FEW_SPLITS + 5)
    layer = LayerCacheSpec("attention", FULL_ATTENTION, heads, heads)
    block_tables = [range(length // 256 + 1)]
    store = paged_attention.PagedStore([layer])
    store.allocate(block_tables[0])
    q, k, v = (mx.random.normal((1, 1, n, 32)).astype(mx.bfloat16) for n in (1, length, length))
    forward_batch = ForwardBatch([0], [length], packed=False)
    written = store.layer_caches(forward_batch, store.build_metadata(forward_batch, block_tables))[
        0
    ].cache.write(k, v)
    forward_batch = ForwardBatch([length - 1], [1], packed=False)
    view = store.layer_caches(forward_batch, store.build_metadata(forward_batch, block_tables))[
        0
    ].cache
    assert (
        relative_error(view.attend(written, q, 0.1, None, None), reference(q, k, v, layer, None))
        < 0.01
    )


def test_a_null_block_and_a_padding_sequence_are_never_touched():
    heads = Heads(1, 32, mx.bfloat16)
    store = paged_attention.PagedStore(
        [LayerCacheSpec("attention", KVCacheGroup(window=1), heads, heads)]
    )
    store.allocate((NULL_BLOCK, 7))
    table = store.build_metadata(ForwardBatch([300, 0], [1, 0], packed=True), [(NULL_BLOCK, 7), ()])
    view = store.layer_caches(ForwardBatch([], [1, 1], packed=True), table)[0].cache
    x = mx.random.normal((2, 1, 1, 32)).astype(mx.bfloat16)
    out = view.update_and_fetch(x, x)[0].attend(x, 1.0, None, None)
    assert mx.array_equal(out[0], x[0]) and not out[1].any()


@pytest.mark.parametrize("bits", [None, 8, 4, 2])
def test_every_kernel_fits_the_shared_memory_of_a_gb10(bits):
    for sizes in product(paged_attention._HEAD_SIZES, repeat=2):
        keys, values = (Heads(HEADS, size, mx.bfloat16) for size in sizes)
        layer = LayerCacheSpec(
            "attention", FULL_ATTENTION, keys, values, bits and Quantization(32, bits)
        )
        kernel = paged_attention._attend_kernel(
            layer, 4, paged_attention._tiling(layer, 999), 0.1, False
        )
        assert kernel.shared_bytes <= 99 * 1024, sizes


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_121"])
def test_the_stores_kernels_build_for_other_gpus(architecture, tmp_path):
    heads = Heads(2, 128, mx.bfloat16)
    state = Recurrence(4, 256, mx.bfloat16, (2, 128, 128))
    kernels = [
        paged_attention._merge_kernel(mx.bfloat16, 8, 128, True, True),
        recurrent._convolve_kernel(state, True, False),
        chunked_scan._prepare_kernel(state, True, 1),
        chunked_scan._scan_kernel(state, True, 1, 4),
        gated_delta._convolve_kernel(state._replace(channels=512, key_heads=1)),
        gated_delta._norm_kernel(mx.bfloat16, 128, 1e-6),
    ]
    kernels += [recurrent._scan_kernel(state, True, 1, *how) for how in ((1, False), (2, True))]
    for quantization in (None, Quantization(64, 8), Quantization(64, 4)):
        layer = LayerCacheSpec("attention", FULL_ATTENTION, heads, heads, quantization)
        kernels += [
            paged_attention._append_kernel(layer),
            *(
                paged_attention._attend_kernel(
                    layer, 4, paged_attention._tiling(layer, n), 0.1, True
                )
                for n in (4, 999)
            ),
        ]
    wide = LayerCacheSpec("attention", FULL_ATTENTION, *[Heads(2, 512, mx.bfloat16)] * 2)
    kernels.append(
        paged_attention._attend_kernel(wide, 8, paged_attention._tiling(wide, 999), 1.0, False)
    )
    build(kernels, tmp_path, f"-arch={architecture}")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_warpgroup_kernel_builds_for_hopper(tmp_path):
    heads = Heads(4, 256, mx.bfloat16)
    layers = [
        LayerCacheSpec("attention", FULL_ATTENTION, heads, heads, quantization)
        for quantization in (None, Quantization(64, 4))
    ]
    kernels = [
        warpgroup_attention._kernel(layer, paged_attention.pages_type(layer), 6, 0.1)
        for layer in layers
    ]
    build(kernels, tmp_path, "-gencode=arch=compute_90a,code=sm_90a")
