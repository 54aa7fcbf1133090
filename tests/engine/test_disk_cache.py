"""The prompt cache on disk, on real engines. A new engine on the same folder is a restart."""

import json
import os
import shutil
from functools import partial
from itertools import count
from pathlib import Path
from random import Random

import mlx.core as mx
import pytest

from launcher.engine.core.kv_serializer import CacheIdentity
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.settings.sizes import MIB
from tests.support.cuda import device  # noqa: F401
from tests.support.models import write_model
from tests.support.plans import engine_for, plan_for, run, start, tokens_of, with_kernels

PROMPT = Random(0).choices(range(64), k=700)
FORMAT_1 = Path(__file__).parents[1] / "released/prompt-cache-1"


def on_disk(folder, **overrides):
    settings = {"prompt_cache.disk": "1GiB", "prompt_cache.dir": str(folder)}
    return settings | {key.replace("__", "."): value for key, value in overrides.items()}


def ask(engine, prompt, max_tokens=6, boundaries=()):
    request = Request(0, prompt, max_tokens, SamplingParams(logprobs=0), boundaries=boundaries)
    return run(engine, [request])[0]


def assert_same(outputs, expected, tolerance=1e-4):
    assert tokens_of(outputs) == tokens_of(expected)
    logprobs = [output.token.logprob for output in expected]
    assert [output.token.logprob for output in outputs] == pytest.approx(logprobs, abs=tolerance)


def blocks_in(folder):
    return sorted(folder.glob("prompt-blocks/*/*"))


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("family", "overrides", "reused"),
    [
        ("dense", {}, 640),
        ("dense", {"kv__bits": 4}, 640),
        ("dense", {"kv__max_size": 64}, 640),
        ("moe", {}, 640),
        ("mla", {}, 640),
        ("sliding", {}, 640),
        ("hybrid", {}, 592),
        ("hybrid", {"kv__bits": 8}, 592),
        ("mamba2", {}, 592),
    ],
)
def test_after_a_restart_a_prompt_hits_to_where_it_differs(
    tiny, tmp_path, family, overrides, reused
):
    model = tiny(family)
    settings = on_disk(tmp_path, **overrides)
    first = ask(engine_for(model, settings), PROMPT, boundaries=(600,))
    edited = PROMPT[:650] + [70] * 200
    next_turn = PROMPT + tokens_of(first) + [71] * 100
    for prompt, cached in ((edited, reused), (next_turn, 704)):
        outputs = ask(engine_for(model, settings), prompt)
        assert outputs[0].cached_tokens == cached
        cold = engine_for(model, settings | {"prompt_cache.disk": 0})
        assert_same(outputs, ask(cold, prompt), 1e-2 if "kv__bits" in overrides else 1e-4)


@pytest.mark.cuda
def test_the_cuda_stores_come_back_bit_for_bit(tiny, tmp_path):
    model = tiny("hybrid", dtype="bfloat16", bits=4, head_dim=64, vocab_size=64)
    plan = with_kernels(plan_for(model, on_disk(tmp_path)), compiled_decode=False)
    engine, engine_info = start(plan)
    assert engine_info.settings["fast.paged_attention"]
    ask(engine, PROMPT[:280], 1)
    from_memory = ask(engine, PROMPT[:280], 3)
    from_disk = ask(start(plan)[0], PROMPT[:280], 3)
    assert from_disk[0].cached_tokens == from_memory[0].cached_tokens == 272
    assert_same(from_disk, from_memory, 0)


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sliding", "hybrid"])
def test_entries_that_memory_cannot_keep_come_from_the_disk(tiny, tmp_path, family):
    engine = engine_for(tiny(family), on_disk(tmp_path, prompt_cache__limit="2KiB"))
    prompts = [PROMPT[:300] + [70 + number] * 300 for number in range(3)]
    cold = [ask(engine, prompt) for prompt in prompts]
    requests = [
        Request(number, prompts[number % 3], 6, SamplingParams(logprobs=0)) for number in range(6)
    ]
    for number, outputs in run(engine, requests).items():
        assert outputs[0].cached_tokens == 592
        assert_same(outputs, cold[number % 3])
    assert mx.get_active_memory() - engine.executor.allocator.weights_bytes < MIB / 16


def test_a_growing_history_is_written_once(tiny, tmp_path):
    engine = engine_for(tiny(), on_disk(tmp_path))
    history = list(PROMPT)
    page_bytes = engine.scheduler.disk.storage.largest_bytes
    counts = engine.scheduler.queue.counts
    history += tokens_of(ask(engine, history))
    for turn in range(8):
        history += [70 + turn] * 100
        before = counts["disk_written_bytes"]
        history += tokens_of(ask(engine, history))
        assert page_bytes < counts["disk_written_bytes"] - before < 2.1 * page_bytes
    assert len(blocks_in(tmp_path)) == -(-len(history) // 256)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


def raise_the_version(path):
    data = path.read_bytes()
    path.write_bytes(data[:8] + b"\2" + data[9:])


def copy_another_block_over(path):
    other_files = [file for file in path.parents[1].glob(f"*/*{path.suffix}") if file != path]
    shutil.copy(other_files[0], path)


def empty(path):
    path.write_bytes(b"")


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize(
    "damage", [truncate, flip_a_bit, raise_the_version, copy_another_block_over, empty, Path.unlink]
)
def test_damaged_files_are_a_miss_and_are_written_again(tiny, tmp_path, family, damage):
    settings = on_disk(tmp_path, prompt_cache__limit="2KiB")
    engine = engine_for(tiny(family), settings)
    cold = ask(engine, PROMPT)
    for path in blocks_in(tmp_path)[::-1]:
        damage(path)
    outputs = ask(engine, PROMPT)
    assert outputs[0].cached_tokens < 688
    assert_same(outputs, cold)
    outputs = ask(engine, PROMPT)
    assert outputs[0].cached_tokens == 688
    assert_same(outputs, cold)


def test_the_pages_before_a_damaged_one_are_still_used(tiny, tmp_path):
    cold = ask(engine_for(tiny(), on_disk(tmp_path)), PROMPT)
    flip_a_bit(min(blocks_in(tmp_path), key=lambda path: path.stat().st_mtime_ns))
    outputs = ask(engine_for(tiny(), on_disk(tmp_path)), PROMPT)
    assert outputs[0].cached_tokens == 512
    assert_same(outputs, cold)


@pytest.mark.e2e
def test_an_entry_is_tied_to_the_weights_and_the_settings(tmp_path):
    model = write_model(tmp_path / "model")
    folder = tmp_path / "cache"

    def cached(**overrides):
        return ask(engine_for(model, on_disk(folder, **overrides)), PROMPT[:100])[0].cached_tokens

    assert [cached(), cached(batch__parallel=1)] == [0, 96]
    assert cached(kv__bits=8) == cached(kv__max_size=64) == cached(model__dtype="float16") == 0
    weights = model / "model.safetensors"
    before = weights.stat()
    weights.write_bytes((write_model(tmp_path / "other", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    assert [cached(), cached()] == [0, 96]


def test_models_are_told_apart_where_all_files_have_the_same_times(tiny, tmp_path, monkeypatch):
    """As in a squashfs image that holds two fine-tunes of one model."""
    monkeypatch.setattr(CacheIdentity, "_stamps", lambda _: [])
    engines = (engine_for(tiny(seed=seed), on_disk(tmp_path)) for seed in (0, 1, 0))
    assert [ask(engine, PROMPT[:100])[0].cached_tokens for engine in engines] == [0, 0, 96]


@pytest.mark.e2e
def test_an_entry_is_tied_to_the_adapter(tiny, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = {"fine_tune_type": "full", "num_layers": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    def cached(gain):
        if gain:
            tensors = {"model.layers.0.input_layernorm.weight": mx.full(64, gain)}
            mx.save_safetensors(str(adapter / "adapters.safetensors"), tensors)
        engine = engine_for(tiny(), on_disk(tmp_path, model__adapter=str(adapter)))
        return ask(engine, PROMPT[:100])[0].cached_tokens

    ask(engine_for(tiny(), on_disk(tmp_path)), PROMPT[:100])
    assert [cached(2.0), cached(None), cached(3.0)] == [0, 96, 0]


def test_the_state_of_a_request_that_gave_nan_is_not_kept(tiny, tmp_path):
    engine = engine_for(tiny("hybrid"), on_disk(tmp_path))
    engine.add(Request(0, PROMPT, 500, boundaries=(300,)))
    while not blocks_in(tmp_path):
        engine.step()
    engine.executor.runner.model.language_model.lm_head.weight *= float("nan")
    assert run(engine, [Request(0, [1], 1)])[0][-1].failure
    engine.scheduler.disk.writes.thread.shutdown()
    assert not blocks_in(tmp_path)


def test_nothing_is_written_unless_it_is_asked_for(tiny, tmp_path):
    plan = plan_for(tiny(), {"prompt_cache.dir": str(tmp_path / "cache")})
    ask(start(plan)[0], PROMPT)
    assert not list(tmp_path.iterdir())
    assert any("no effect without --prompt-cache-disk" in warning for warning in plan.warnings)


def test_files_of_format_1_are_still_read(tiny, tmp_path, monkeypatch):
    """When this fails, raise block_file.VERSION, and keep files of the new format here."""
    monkeypatch.setattr(CacheIdentity, "_identity", lambda *_: "a test")
    small = {"head_dim": 8, "num_key_value_heads": 1, "linear_num_value_heads": 1}
    model = tiny("hybrid", **small, linear_num_key_heads=1)
    shutil.copytree(FORMAT_1, tmp_path / "cache")
    outputs = ask(engine_for(model, on_disk(tmp_path / "cache")), PROMPT[:280])
    assert outputs[0].cached_tokens == 272
    assert_same(outputs, ask(engine_for(model), PROMPT[:280]))


def test_the_engine_prefills_where_it_has_measured_that_to_be_faster(tiny, tmp_path):
    engine = engine_for(tiny(), on_disk(tmp_path, prompt_cache__limit="2KiB"))
    engine.clock = partial(next, count(0, 1e-6))  # so that prefill seems to take no time
    cold = ask(engine, PROMPT[:100])
    assert ask(engine, PROMPT[:100])[0].cached_tokens == 96
    rates = engine.scheduler.disk.rates
    rates.note_restore(0, seconds=60)
    outputs = ask(engine, PROMPT[:100])
    assert outputs[0].cached_tokens == 0
    assert_same(outputs, cold)
    counts = engine.stats().counts
    assert (counts["disk_restores"], counts["disk_skipped_restores"]) == (1, 1)
