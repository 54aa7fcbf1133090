"""What batching on the portable backend may cost, in calls, copies and memory."""

from collections import Counter
from random import Random

import mlx.core as mx
import pytest

from launcher.engine.backends.portable import attention, slots
from launcher.engine.backends.portable.slabs import Slabs
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.memory.costs import Costs
from tests.engine.test_parity import ask, assert_same, prompt
from tests.support.graphs import next_step, operations
from tests.support.models import write_model
from tests.support.plans import engine_for, plan_for, run, tokens_of

KINDS = {
    "full": ("dense", {}),
    "windows": ("sinks", {}),
    "limited": ("dense", {"kv.max_size": 32}),
    "latent": ("mla", {}),
    "sparse": ("sparse-mla", {}),
    "quantized": ("dense", {"kv.bits": 8}),
    "recurrent": ("hybrid", {}),
}
WIDE = {"num_key_value_heads": 4, "head_dim": 128}
DEEP = {**WIDE, "num_hidden_layers": 8}
LAYER_PAGE_BYTES = 2**20


def decoding(engine, lengths, steps=1, first=0, prefix=()):
    """Add a request for each prompt length, and step until all of them are decoding."""
    for number, length in enumerate(lengths, first):
        engine.add(Request(number, (*prefix, number, *prompt(length - 1, number)), 400))
    queue = engine.scheduler.queue
    while queue.waiting or any(len(seq.tokens) == len(seq.request.prompt) for seq in queue.running):
        engine.step()
    for _ in range(steps):
        engine.step()
    return engine


def mixing_calls(engine):
    """Count the next step's attention calls (one softmax each) and recurrent layers' calls."""
    counts = next_step(engine)
    return counts["Softmax"] + counts["ScaledDotProductAttention"] + counts["Convolution"]


@pytest.fixture
def copied(monkeypatch):
    """Count the tokens that slab moves write, in all layers together."""
    counts = Counter()
    advance = Slabs._advance
    write = Slabs.write

    def counted(self, layer, span, parts):
        counts["tokens"] += span.stop - span.start
        write(self, layer, span, parts)

    def moving(self, layers):
        with monkeypatch.context() as patch:
            patch.setattr(Slabs, "write", counted)
            advance(self, layers)

    monkeypatch.setattr(Slabs, "_advance", moving)
    return counts


@pytest.mark.slow_unless("full")
@pytest.mark.parametrize("kind", KINDS)
def test_eight_similar_sequences_take_the_calls_of_one(tiny, kind):
    family, options = KINDS[kind]
    engine = engine_for(tiny(family), options)
    solo_calls = mixing_calls(decoding(engine, [40]))
    for number in range(1, 8):  # each comes while the others run
        decoding(engine, [40 + number], first=number)
    assert 0 < solo_calls == mixing_calls(decoding(engine, [], steps=20))
    for number in range(8):
        engine.cancel(number)
    assert mixing_calls(decoding(engine, range(30, 38), first=8)) == solo_calls


@pytest.mark.slow_unless("full")
@pytest.mark.parametrize("kind", ["full", "windows", "latent", "quantized"])
def test_similar_sequences_stay_in_one_call_while_they_gain_pages(tiny, kind):
    family, options = KINDS[kind]
    engine = engine_for(tiny(family), options)
    solo_calls = mixing_calls(decoding(engine, [9], first=20))
    engine.cancel(20)
    decoding(engine, range(120, 128), steps=120)
    assert {mixing_calls(engine) for _ in range(24)} == {solo_calls}
    assert min(seq.num_computed_tokens for seq in engine.scheduler.queue.running) > 256


def test_sequences_that_start_together_need_no_move_though_they_prefill_in_turn(tiny, copied):
    engine = engine_for(tiny(), {"batch.max_prefill": 2})
    assert mixing_calls(decoding(engine, range(30, 38))) == 2
    assert not copied


def test_sequences_stay_in_one_call_beside_one_with_draft_tokens(tiny):
    engine = decoding(engine_for(tiny()), range(20, 28))
    seqs = engine.scheduler.queue.running
    scheduled_seqs = [
        ScheduledSeq(
            [5],
            seq.num_computed_tokens,
            seq.block_table,
            True,
            num_draft_tokens=2 * (seq is seqs[3]),
        )
        for seq in seqs
    ]
    input_ids = mx.array([5] * 10)
    assert (
        operations([engine.executor.runner.forward(scheduled_seqs, input_ids).logits])["Softmax"]
        == 2 * 2
    )


def test_sequences_on_one_system_prompt_take_one_call_and_do_not_copy_it(tiny):
    engine = decoding(engine_for(tiny(**WIDE)), range(5, 13), steps=20, prefix=prompt(770))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    assert mixing_calls(engine) == 2
    assert mx.get_peak_memory() - before < LAYER_PAGE_BYTES  # the prompt has three


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.slow_unless("dense")
def test_a_short_shared_prefix_is_copied_where_that_keeps_attention_fused(
    tiny, family, monkeypatch
):
    """The engine runs on the CPU, with the length that a Mac's plan would allow."""
    folder = tiny(family, dtype="bfloat16", num_key_value_heads=2, head_dim=256)
    on_a_mac = plan_for(folder, profile="m-series-64g", hardware=None).fit.costs
    assert (on_a_mac.copied_prefix_tokens, plan_for(folder).fit.costs.copied_prefix_tokens) == (
        1280,
        0,
    )
    monkeypatch.setattr(Costs, "copied_prefix_tokens", property(lambda _: 1280, lambda *_: None))
    monkeypatch.setattr(attention, "_attend_in_place", lambda *_: pytest.fail("not fused"))
    monkeypatch.setattr(attention, "FEW_QUERIES", 1)  # a chunk may always join its pieces
    requests = [ask(n, (*prompt(300), *prompt(20, n + 1)), 4) for n in range(3)]
    outputs = run(engine_for(tiny(family)), requests)
    assert outputs[2][0].cached_tokens >= 256
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])


@pytest.mark.slow_unless("full")
@pytest.mark.parametrize("kind", ["full", "latent", "quantized", "recurrent"])
def test_a_long_sequence_beside_short_ones_takes_little_more_than_their_sum(tiny, kind):
    family, options = KINDS[kind]
    engine = engine_for(tiny(family), options)
    decoding(decoding(engine, [2048]), [16] * 7, steps=20, first=1)
    mx.synchronize()
    cache_bytes = mx.get_active_memory() - engine.executor.allocator.weights_bytes
    model_spec = engine.scheduler.capacity.costs.model_spec
    assert (
        1
        <= cache_bytes / (model_spec.cache_bytes(2070, 1) + 7 * model_spec.cache_bytes(38, 1))
        <= 1.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("padding", [True, False])
@pytest.mark.parametrize("num_seqs", [1, 3])
def test_no_step_copies_more_than_an_eighth_of_a_growing_sequence(tiny, copied, num_seqs, padding):
    engine = engine_for(tiny(**DEEP))
    if not padding:  # as when requests take all memory
        engine.scheduler.padding.allow = lambda *_: None
    decoding(engine, [120] * num_seqs, steps=90)
    max_copied = 0
    for _ in range(80):
        copied.clear()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        engine.step()
        max_copied = max(max_copied, copied["tokens"])
        # What MLX copies unasked shows here: at most a new page, and a layer at its new size.
        assert mx.get_peak_memory() - before < (8 + 2.5) * num_seqs * LAYER_PAGE_BYTES
    assert 0 < max_copied <= num_seqs * 512  # one layer of the eight
    assert (
        next_step(engine)["Matmul"] == (4 + 2 * (1 if padding else num_seqs)) * 8 + 1
    )  # in one piece


@pytest.mark.slow_unless("full")
@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("kind", ["full", "windows", "latent", "quantized"])
def test_a_sequence_that_leaves_or_joins_does_not_copy_the_others(tiny, copied, kind, cached):
    family, options = KINDS[kind]
    engine = engine_for(tiny(family), options | {"prompt_cache.enabled": cached})
    calls = mixing_calls(decoding(engine, range(20, 28)))
    engine.cancel(3)
    assert mixing_calls(decoding(engine, [], steps=10)) == calls
    assert mixing_calls(decoding(engine, [30], steps=10, first=8)) == calls
    assert copied["tokens"] <= cached * 2 * 2 * 256  # a page of each of the two, in both layers


def test_a_sequence_that_leaves_or_joins_does_not_copy_the_others_recurrent_state(
    tiny, monkeypatch
):
    engine = decoding(engine_for(tiny("hybrid")), range(20, 28))
    moved = []
    copy_out = slots._copy_out
    monkeypatch.setattr(slots, "_stacked", None)
    monkeypatch.setattr(
        slots, "_copy_out", lambda stacked, lanes: (moved.extend(lanes), copy_out(stacked, lanes))
    )
    engine.cancel(3)
    decoding(decoding(engine, [], steps=3), [30], steps=3, first=8)
    assert moved == [3] and engine.stats().running == 8


@pytest.mark.slow_unless("dense", "hybrid")
@pytest.mark.parametrize("family", ["dense", "sinks", "mla", "sparse-mla", "hybrid", "mamba"])
def test_completions_survive_gaps_and_moves(tiny, family):
    shapes = [(225, 45), (40, 6), (230, 40), (50, 12), (235, 40), (60, 30), (20, 9), (45, 20)]
    requests = [
        ask(request_id, prompt(length, 7), count)
        for request_id, (length, count) in enumerate(shapes)
    ]
    outputs = run(engine_for(tiny(family), {"batch.parallel": 5}), requests)
    for request in requests:
        assert_same(tiny(family), request, outputs[request.id])


def test_a_sequence_does_not_inherit_nans(tiny):
    engine = decoding(engine_for(tiny(), {"prompt_cache.enabled": False}), [60] * 3)
    for layer in engine.executor.runner.stores[0].slabs.arrays:
        for part in (part for parts in layer.values() for part in parts):
            part[1] = mx.nan
    assert [output.request_id for output in engine.step() if output.failure] == [1]
    engine.add(request := Request(7, prompt(9), 5, SamplingParams(logprobs=0)))
    outputs = [output for _ in range(5) for output in engine.step() if output.request_id == 7]
    assert_same(tiny(), request, outputs)


def test_a_sequence_does_not_inherit_nans_from_the_lane_of_its_prefix(tiny, monkeypatch):
    """Request 0 fails. Request 2 keeps their prefix in its lane, where request 7 then goes on."""
    monkeypatch.setattr(Slabs, "compact", lambda *_: None)  # a move may overwrite the NaNs
    prefix = prompt(256, 9)
    engine = engine_for(tiny(num_hidden_layers=1))
    engine.overlap = False
    engine.add(Request(0, (*prefix, *prompt(60)), 400))
    decoding(engine, [340], steps=0, first=1)
    (store,) = engine.executor.runner.stores
    failing = engine.scheduler.queue.running[0]
    lane = store.lane_of(failing.block_table[store.layer.pool])
    page = failing.block_table[store.layer.pool][-1]
    store.restore(page, [[part * mx.nan for part in parts] for parts in store.save(page)])
    engine.add(Request(2, (*prefix, 2, 3), 400))
    assert [out.request_id for _ in range(3) for out in engine.step() if out.failure] == [0]
    engine.add(request := Request(7, (*prefix, 7, 8), 5, SamplingParams(logprobs=0)))
    outputs = [output for _ in range(2) for output in engine.step()]
    assert not any(output.failure for output in outputs)
    assert store.lane_of(engine.scheduler.queue.running[-1].block_table[store.layer.pool]) == lane
    outputs += [output for _ in range(5) for output in engine.step()]
    outputs = [output for output in outputs if output.request_id == 7]
    assert_same(tiny(num_hidden_layers=1), request, outputs)


@pytest.mark.long
def test_padding_has_a_ledger_line_and_gives_way_to_requests(tiny):
    model = tiny(**DEEP)
    line = next(line for line in plan_for(model).model.ledger if line.name == "batch padding")
    assert line.bytes > 0.3 * 16 * 8 * LAYER_PAGE_BYTES
    requests = [Request(request_id, prompt(20, request_id), 4) for request_id in range(4)]
    tight = engine_for(model, {"kv.budget": 4 * 8 * LAYER_PAGE_BYTES})
    for request in requests:
        tight.add(request)
    first = tight.step()
    assert (len(first), tight.stats().padding_bytes) == (4, 0)
    cache_bytes = mx.get_active_memory() - tight.executor.allocator.weights_bytes
    assert cache_bytes // LAYER_PAGE_BYTES == 4 * 8
    assert tokens_of(first) == [
        tokens_of(outputs)[0] for outputs in run(engine_for(model), requests).values()
    ]


@pytest.mark.slow_unless("dense")
@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.long
def test_padding_keeps_within_a_ceiling_that_rises_and_falls(tiny, family):
    engine = engine_for(tiny(family, **WIDE, num_hidden_layers=4), {"allocator.cache_limit": 0})
    random = Random(1)
    weights = engine.executor.allocator.weights_bytes
    page_bytes = engine.scheduler.capacity.costs.model_spec.cache_bytes(256, 1)
    allowed = set()
    for step in range(90):
        before = engine.stats()
        if step % 15 == 0:
            engine.scheduler.set_ceiling((30, 8, 14)[step // 15 % 3] * page_bytes + 2**23)
        if before.running + before.waiting < 7 and random.random() < 0.4:
            length = random.choice([5, 20, 120])
            max_tokens = random.choice([5, 30, 150])
            engine.add(Request(step, prompt(length, step), max_tokens))
        mx.reset_peak_memory()
        assert not any(output.failure for output in engine.step())
        after = engine.stats()
        promised = (
            stats.reserved_bytes + stats.prompt_cache_bytes + stats.padding_bytes
            for stats in (before, after)
        )
        assert after.peak_bytes - weights <= max(*promised, 20_000)
        allowed.add(after.padding_bytes // page_bytes)
    assert min(allowed) <= 1 and max(allowed) > 5


def test_a_scale_for_each_token_follows_packed_prompts(tmp_path):
    rope = {"rope_theta": 1e4, "llama_4_scaling_beta": 2, "original_max_position_embeddings": 3}
    model = write_model(
        tmp_path,
        "mla",
        model_type="mistral4",
        rope_parameters=rope,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=1.0,
    )
    engine = engine_for(model)
    assert engine.executor.runner.cache_layout.packs
    requests = [ask(n, prompt(5 + 4 * n, n), 3) for n in range(2)]
    outputs = run(engine, requests)
    for request in requests:
        assert_same(model, request, outputs[request.id])
