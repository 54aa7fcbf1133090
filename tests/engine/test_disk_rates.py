"""The choice between restoring a prefix and prefilling it, on made-up timings."""

import pytest

from launcher.engine.scheduling.kv_offload.rates import TransferRates
from launcher.settings.sizes import GIB, MIB


def seconds_for(positions):
    return 25e-6 * len(positions) + 1e-9 * (positions.stop**2 - positions.start**2)


def rates_after_prefill(num_tokens):
    rates = TransferRates()
    for start in range(0, num_tokens, 2048):
        chunk = range(start, start + 2048)
        rates.note_prefill([chunk], seconds_for(chunk))
    return rates


def test_short_prompts_predict_a_long_prefill():
    for positions in (range(30_000), range(20_000, 30_000)):
        estimate = rates_after_prefill(8192).prefill_seconds(positions)
        assert estimate == pytest.approx(seconds_for(positions))
    one_chunk = rates_after_prefill(2048).prefill_seconds(range(4096))
    assert one_chunk == pytest.approx(2 * seconds_for(range(2048)))


def test_the_faster_way_depends_on_the_length():
    rates = rates_after_prefill(8192)
    rates.note_restore(GIB, 0.4)
    assert rates.choose_prefill(range(8000), GIB)  # 0.26 s against 0.4
    assert not rates.choose_prefill(range(32_000), 4 * GIB)  # 1.8 s against 1.6


def test_without_a_comparable_measurement_it_restores():
    rates = TransferRates()
    rates.note_restore(GIB, 100)
    assert not rates.choose_prefill(range(8000), GIB)
    rates = rates_after_prefill(8192)
    rates.note_restore(32 * MIB, 100)
    assert not rates.choose_prefill(range(8000), GIB)


def test_a_slow_disk_is_tried_again():
    rates = rates_after_prefill(8192)
    rates.note_restore(GIB, 100)
    assert [rates.choose_prefill(range(8000), GIB) for _ in range(11)] == [True] * 10 + [False]
