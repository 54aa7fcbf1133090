"""The chunked prefill scan against the recurrence, computed token by token in float64."""

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.backends.cuda import chunked_scan
from launcher.engine.backends.cuda.recurrent import RecurrentStore
from launcher.engine.model.cache_specs import LayerCacheSpec, Recurrence
from launcher.engine.model.forward_batch import ForwardBatch
from launcher.engine.model.patches.ssm import Scan
from tests.support.cuda import device, relative_error  # noqa: F401

pytestmark = pytest.mark.cuda


KEY_HEADS = 1
HEADS = 3
TOLERANCE = 0.01  # for a lone token; over many, five roundings to bfloat16 give 0.004


def random_scan(rng, tokens, recurrence, delta):
    """Return keys that resemble one another, and heads that forget at different rates."""
    _, rows, columns = recurrence.matrices
    q, k = rng.normal(size=(2, tokens, 1, KEY_HEADS, columns)) + np.cos(np.arange(columns))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.normal(size=(tokens, 1, HEADS, rows))
    decay = np.exp(-rng.uniform(size=(tokens, 1, HEADS)) * [0.01, 1, 0.15])
    decay[7::23, :, 1] = 0
    gain = rng.uniform(size=decay.shape)
    vectors = (mx.array(array).astype(mx.bfloat16) for array in (q, k, v))
    return Scan(*vectors, mx.array(decay), mx.array(gain), delta)


def reference_scan(state, scan, start, stop):
    """Return the outputs of one sequence's tokens, and update its state in place."""
    terms = (np.array(array[start:stop, 0].astype(mx.float32), np.float64) for array in scan[:5])
    outputs = []
    for q, k, v, decay, gain in zip(*terms, strict=True):
        state *= decay[:, None, None]
        state += (gain[:, None] * (v - scan.delta * state @ k[0]))[..., None] * k[0]
        outputs.append(state @ q[0])
    return mx.array(np.stack(outputs))


@pytest.mark.parametrize(("delta", "rows", "columns"), [(True, 64, 128), (False, 48, 32)])
def test_chunks_continue_each_sequence_and_leave_its_state(delta, rows, columns):
    recurrence = Recurrence(4, 8, mx.bfloat16, (HEADS, rows, columns))
    store = RecurrentStore([LayerCacheSpec("recurrent", recurrence=recurrence)] * 2)
    slots = [(0,), (1,), (2,)]
    for slot in slots:
        store.allocate(slot)
    states = np.zeros((len(slots), *recurrence.matrices))
    rng = np.random.default_rng(0)
    for query_lens, is_chunked in (([1, 85, 17], True), ([9, 3, 16], True), ([1, 1, 1], False)):
        forward_batch = ForwardBatch([0] * len(slots), query_lens, packed=True)
        assert chunked_scan.should_use(recurrence, forward_batch) == is_chunked
        scan = random_scan(rng, sum(query_lens), recurrence, delta)
        outputs = store.layer_caches(forward_batch, store.build_metadata(forward_batch, slots))[
            1
        ].cache.scan(scan)
        for state, start, stop in zip(
            states, forward_batch.query_start_loc, forward_batch.query_start_loc[1:], strict=False
        ):
            expected = reference_scan(state, scan, start, stop)
            for head in range(HEADS):
                assert relative_error(outputs[start:stop, 0, head], expected[:, head]) < TOLERANCE


@pytest.mark.parametrize(("dtype", "rows"), [(mx.float16, 64), (mx.bfloat16, 24)])
def test_other_states_are_scanned_token_by_token(dtype, rows):
    recurrence = Recurrence(4, 8, dtype, (HEADS, rows, 64))
    assert not chunked_scan.should_use(recurrence, ForwardBatch([0], [4096], packed=True))
