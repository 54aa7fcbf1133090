"""Pictures through the engine: its answers against mlx-vlm's, and what its caches share."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

from launcher.engine.model.multimodal.encoder import Encoder
from launcher.engine.model.multimodal.registry import new_tower
from launcher.engine.protocol.images import EncoderStep, EncodingWork
from launcher.engine.protocol.request import SamplingParams
from tests.support import heads
from tests.support.commands import environment
from tests.support.plans import MACHINE, engine_for, plan_for, run, start, tokens_of, watch
from tests.support.vision_models import (
    FAMILIES,
    image_request,
    picture,
    reference_logprobs,
    write_vision_config,
    write_vision_model,
)

pytestmark = pytest.mark.e2e

INTRO = "Here is what the screen showed a moment ago: "  # longer than Gemma's sliding window


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")

    def folder(family):
        if not (root / family).exists():
            write_vision_model(root / family, family)
        return root / family

    return folder


def layout_of(engine):
    return engine.scheduler.capacity.costs.model_spec.vision.layout


def assert_matches_reference(folder, request, outputs):
    tokens = [*request.prompt, *tokens_of(outputs)[:-1]]
    expected = reference_logprobs(folder, tokens, request.mm_items)[len(request.prompt) - 1 :]
    for token, bias in request.sampling.logit_bias.items():
        expected[:, token] += bias
    expected -= np.logaddexp.reduce(expected, axis=-1, keepdims=True)
    # mlx-vlm's own copy of Qwen3-VL-MoE's tower swaps the exact GELU and its approximation. Gemma 4
    # does not scale its scores, which magnifies the CPU kernels' other order of summation.
    tolerance = {"qwen3_vl_moe": 2e-3, "gemma4": 5e-4}.get(folder.name, 2e-4)
    for output, logprobs in zip(outputs, expected, strict=True):
        ids, values = zip(*output.token.alternatives, strict=True)
        np.testing.assert_allclose(values, logprobs[list(ids)], atol=tolerance)


@pytest.mark.parametrize(
    ("family", "compiler"),
    [
        *((family, None) for family in (*FAMILIES, "qwen3_5_moe", "qwen3_vl_moe")),
        *(
            pytest.param(family, "g++", marks=pytest.mark.linux)
            for family in ("qwen3_5", "qwen2_5_vl", "gemma3", "gemma4", "mistral3")
        ),
    ],
)
def test_answers_equal_mlx_vlms(folder_of, monkeypatch, family, compiler):
    """With a compiler, the tower and the text model run on the CPU kernels."""
    monkeypatch.setenv("CXX", compiler or "")
    folder = folder_of(family)
    settings = {"model.lookup_tokens": 0, "batch.mixed_prefill_step": 7}
    hardware = replace(MACHINE, compiler=compiler, cpu_cores=1)
    engine, _ = start(plan_for(folder, settings, hardware=hardware))
    assert {store.uses_kernels for store in engine.executor.runner.stores} == {bool(compiler)}
    layout = layout_of(engine)
    first, second, third, fourth = (picture(layout, seed) for seed in range(4))

    solo = image_request(0, folder, layout, INTRO, first, " and ", second, " What changed?")
    outputs = run(engine, [solo])[0]
    assert_matches_reference(folder, solo, outputs)

    # Beside a decoding sequence, chunks have 7 tokens, and so end inside the picture.
    text = image_request(1, folder, layout, "Only text.", max_tokens=30)
    chunked = image_request(2, folder, layout, "See ", third, "?")
    for request_id, beside in run(engine, [text, chunked], every=1).items():
        assert_matches_reference(folder, [text, chunked][request_id - 1], beside)

    history = INTRO, first, " and ", second, " What changed?", tokens_of(outputs)
    next_turn = image_request(3, folder, layout, *history, " Now ", fourth, " And now?")
    outputs = run(engine, [next_turn])[3]
    assert_matches_reference(folder, next_turn, outputs)
    assert outputs[0].cached_tokens > len(solo.prompt) - 16
    assert engine.stats().counts["encoded_images"] == 4


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_two_pictures_of_one_size_share_no_state(folder_of, family, tmp_path):
    folder = folder_of(family)
    on_disk = {"prompt_cache.disk": "1GiB", "prompt_cache.dir": str(tmp_path)}
    engine = engine_for(folder, on_disk)
    layout = layout_of(engine)

    def ask(request_id, seed, **options):
        parts = "Look: ", picture(layout, seed), 8 * INTRO
        return image_request(request_id, folder, layout, *parts, **options)

    # Together, the second would wait for the first one's prefill if their prompts looked alike.
    requests = [ask(0, 0), ask(1, 1), ask(2, 0)]
    outputs = run(engine, requests)
    assert outputs[1][0].cached_tokens == 0 < outputs[2][0].cached_tokens
    assert engine.stats().counts["encoded_images"] == 2
    engine.flush()

    restarted = engine_for(folder, on_disk)
    for request in (ask(3, 2), ask(4, 1), ask(5, 1, cache_salt="another client")):
        requests.append(request)
        outputs |= run(restarted, [request])
    assert [bool(outputs[index][0].cached_tokens) for index in (3, 4, 5)] == [False, True, False]
    assert restarted.stats().counts["encoded_images"] == 2
    for request in requests:
        assert_matches_reference(folder, request, outputs[request.id])


@pytest.mark.parametrize(("num_tokens", "num_equal_bytes"), [(1, 31), (3, 31), (6, 12)])
def test_pictures_whose_hashes_begin_alike_share_no_state(
    folder_of, tmp_path, num_tokens, num_equal_bytes
):
    """A prefix that ends in a picture's first tokens has seen only the start of its hash."""
    folder = folder_of("mistral3")
    on_disk = {"prompt_cache.disk": "1GiB", "prompt_cache.dir": str(tmp_path)}
    engine = engine_for(folder, on_disk)
    layout = layout_of(engine)

    def ask(request_id, seed):
        pixels = picture(layout, seed, (num_tokens * layout.cell, layout.cell))
        pixels = replace(pixels, hash=bytes(num_equal_bytes) + pixels.hash[num_equal_bytes:])
        return image_request(request_id, folder, layout, 14 * "a", pixels, 8 * INTRO)

    for request_id, seed in enumerate((0, 1, 0, 2, 1)):
        if request_id == 3:
            engine.flush()
            engine = engine_for(folder, on_disk)
        request = ask(request_id, seed)
        assert request.mm_items[0].length == num_tokens
        outputs = run(engine, [request])[request_id]
        assert_matches_reference(folder, request, outputs)
        assert bool(outputs[0].cached_tokens) == (request_id in (2, 4))


def test_a_picture_is_encoded_once_wherever_it_stands(folder_of):
    folder = folder_of("qwen2_5_vl")
    engine = engine_for(folder)
    layout = layout_of(engine)
    same = picture(layout, 0, (32, 32))  # its grid is a whole number of the tower's windows
    for index, (text, salt) in enumerate([("One ", ""), ("Another ", ""), ("One ", "salt")]):
        request = image_request(index, folder, layout, text, same, same, "?", cache_salt=salt)
        assert_matches_reference(folder, request, run(engine, [request])[index])
        assert engine.stats().counts["encoded_images"] == (2 if salt else 1)


@pytest.mark.parametrize("family", ["mistral3", "gemma4"])
def test_more_pictures_than_the_encoder_cache_holds(folder_of, family):
    folder = folder_of(family)
    engine = engine_for(folder, {"batch.prefill_step": 48})
    vision = engine.scheduler.capacity.costs.model_spec.vision
    requests = [
        image_request(
            index,
            folder,
            vision.layout,
            *(picture(vision.layout, 10 * index + number, (48, 48)) for number in range(3)),
            "?",
            max_tokens=2,
        )
        for index in range(6)
    ]
    for request in requests:
        engine.add(request)
    outputs = []
    while engine.busy:
        outputs += engine.step()
        assert (
            sum(map(len, engine.executor.runner.encoder.encodings.values())) <= vision.cache_tokens
        )
    for request in requests:
        own_outputs = [output for output in outputs if output.request_id == request.id]
        assert_matches_reference(folder, request, own_outputs)


def test_a_stream_decodes_between_the_layers_of_an_encoding(folder_of):
    folder = folder_of("qwen3_vl")
    engine = engine_for(folder, {"batch.mixed_prefill_step": 16})
    layout = layout_of(engine)
    encoder = engine.executor.runner.encoder
    engine.add(image_request(0, folder, layout, "Only text.", max_tokens=500))
    engine.step()
    request = image_request(1, folder, layout, picture(layout, 0, (96, 96)), "?")
    engine.add(request)
    stages_per_step = []
    while not encoder.encodings:
        stages = []
        engine.on_progress(partial(stages.append, None))
        assert [output.request_id for output in engine.step()] == [0]
        stages_per_step.append(len(stages))
    assert len(stages_per_step) > 4
    assert max(stages_per_step[3:-1]) == 1


def test_a_cancelled_encoding_leaves_nothing_behind(folder_of):
    folder = folder_of("qwen3_vl")
    engine = engine_for(folder, {"batch.prefill_step": 64})
    layout = layout_of(engine)
    engine.add(image_request(0, folder, layout, picture(layout, 0, (96, 96)), "?"))
    engine.step()
    engine.step()
    engine.cancel(0)
    request = image_request(1, folder, layout, picture(layout, 1), "?")
    assert_matches_reference(folder, request, run(engine, [request])[1])
    assert list(engine.executor.runner.encoder.encodings) == [request.mm_items[0].pixels.hash]


@pytest.mark.parametrize("drafter", ["lookup", "model", "head"])
def test_speculation_after_a_picture_keeps_the_answer(folder_of, tmp_path, drafter):
    folder = folder_of("qwen3_5")
    settings = {"model.lookup_tokens": 7} if drafter == "lookup" else {"model.draft": str(folder)}
    if drafter == "head":
        text_config = FAMILIES["qwen3_5"][0]["text_config"] | {"mtp_num_hidden_layers": 1}
        head = heads.write_head(tmp_path / "head", "qwen", text_config=text_config)
        settings = {"model.draft": str(head)}
    engine = engine_for(folder, settings)
    layout = layout_of(engine)
    request = image_request(0, folder, layout, "See ", picture(layout, 0), "?", max_tokens=12)
    if drafter == "lookup":  # the prompt cannot hold its own answer, so the answer is made to loop
        request = replace(request, sampling=SamplingParams(logprobs=20, logit_bias={9: 5}))
    outputs = run(engine, [request])[0]
    assert engine.stats().counts["draft_tokens"] > 0
    assert_matches_reference(folder, request, outputs)


def test_a_quantized_tower_equals_mlx_vlms(tmp_path):
    folder = write_vision_model(tmp_path, "qwen3_vl", bits=8)
    engine = engine_for(folder)
    layout = layout_of(engine)
    request = image_request(0, folder, layout, "See ", picture(layout, 0), "?")
    assert_matches_reference(folder, request, run(engine, [request])[0])


def test_attention_in_blocks_gives_the_same_encoding(folder_of, monkeypatch):
    monkeypatch.setattr("launcher.engine.model.multimodal.tower.SCORE_BLOCK_BYTES", 8000)
    folder = folder_of("mistral3")
    engine = engine_for(folder)
    layout = layout_of(engine)
    request = image_request(0, folder, layout, "See ", picture(layout, 0), "?")
    assert_matches_reference(folder, request, run(engine, [request])[0])


def test_a_picture_that_does_not_match_its_tokens_is_refused(folder_of):
    folder = folder_of("qwen3_vl")
    engine = engine_for(folder)
    layout = layout_of(engine)
    request = image_request(0, folder, layout, "See ", picture(layout, 0), "?")
    wrong = request.mm_items[0]._replace(pixels=picture(layout, 0, (64, 64)))
    (output,) = run(engine, [replace(request, mm_items=(wrong,))])[0]
    assert output.failure.message == "Image 1 does not match its prompt's tokens."


def test_a_tower_loads_without_transformers(folder_of):
    folders = [str(folder_of(family)) for family in FAMILIES]
    script = f"""if True:
        import sys
        from launcher.engine.model.light_import import import_models_only
        import_models_only()
        from launcher.engine.sizing.measure import size_model
        for folder in {folders}:
            assert size_model(folder, [None], None, None, False)[0].available_vision
        print(sorted({{"transformers", "torch", "cv2", "huggingface_hub"}} & sys.modules.keys()))
    """
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output.strip() == "[]"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_largest_picture_is_encoded_within_its_ledger_lines(tmp_path, family, monkeypatch):
    for module in ("memory.vision_spec", "engine.model.multimodal.tower"):
        monkeypatch.setattr(f"launcher.{module}.SCORE_BLOCK_BYTES", 2**17)
    tower = {"image_size": 64, "default_output_length": 64, "intermediate_size": 128}
    config = write_vision_config(tmp_path, family, vision=tower)
    (tmp_path / "preprocessor_config.json").unlink()
    costs = plan_for(tmp_path, {"model.dtype": "float32", "media.max_pixels": 2**16}).fit.costs
    vision = costs.model_spec.vision
    vision = replace(vision, max_pixels=min(vision.max_pixels, 2**13))
    costs = replace(costs, model_spec=costs.model_spec.with_vision(vision))
    encoder = Encoder(new_tower(tmp_path, config), costs)
    pixels = picture(vision.layout, 0, (64, 64), vision.max_pixels)
    mx.eval(encoder.tower.parameters())
    mx.reset_peak_memory()
    weights_bytes = mx.get_active_memory()
    paused_bytes = 0
    for cost_left in reversed(range(100)):
        encoder.run(EncoderStep(work=[EncodingWork(pixels, 100, cost_left)]), lambda: None)
        paused_bytes = max(paused_bytes, mx.get_active_memory() - weights_bytes)
    (encoding,) = encoder.encodings.values()
    assert encoding.nbytes == vision.feature_bytes * vision.layout.num_tokens(pixels.size)
    fixed_bytes = vision.state_bytes(False) + vision.pixels_bytes + encoding.nbytes
    assert paused_bytes <= fixed_bytes
    peak_bytes = mx.get_peak_memory() - weights_bytes
    assert peak_bytes <= fixed_bytes + costs.encoding_bytes(vision.max_tokens)


def test_a_picture_takes_its_activations_from_the_prompt_cache(folder_of):
    folder = folder_of("qwen3_vl")
    engine = engine_for(folder)
    scheduler = engine.scheduler
    layout = layout_of(engine)
    run(engine, [image_request(0, folder, layout, 20 * INTRO)])
    request = image_request(1, folder, layout, picture(layout, 0, (128, 128)), "?")
    encoding_bytes = scheduler.capacity.costs.encoding_bytes(request.mm_items[0].length)
    needed_bytes = scheduler.capacity.costs.request_bytes(512, scheduler.capacity.min_chunk)
    assert scheduler.prompt_cache.bytes and scheduler.reserved_bytes < encoding_bytes
    steps = watch(engine)
    engine.add(request)
    engine.step()
    exact_bytes = scheduler.reserved_bytes
    assert encoding_bytes < exact_bytes <= needed_bytes and scheduler.prompt_cache.bytes

    scheduler.set_ceiling(exact_bytes)
    engine.step()
    assert not scheduler.prompt_cache.bytes
    assert_matches_reference(folder, request, run_to_end(engine))
    assert all(step.working_bytes >= encoding_bytes for step in steps if step.encoder.work)
    assert steps[-1].working_bytes < encoding_bytes


def run_to_end(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def test_an_adapter_gives_the_answer_of_its_merged_weights(folder_of, tmp_path):
    folder = folder_of("qwen3_vl")
    name = "language_model.model.layers.2.self_attn.q_proj"
    down, up = (0.2 * mx.random.normal(shape, key=mx.random.key(0)) for shape in ((64, 2), (2, 64)))
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    lora = {"rank": 2, "scale": 1.0, "dropout": 0.0, "keys": ["self_attn.q_proj"]}
    config = {"fine_tune_type": "lora", "num_layers": 1, "lora_parameters": lora}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    matrices = {f"{name}.lora_a": down, f"{name}.lora_b": up}
    mx.save_safetensors(str(adapter / "adapters.safetensors"), matrices)
    merged = shutil.copytree(folder, tmp_path / "merged")
    tensors = heads.read_tensors(folder)
    tensors[f"{name}.weight"] += (down @ up).T
    mx.save_safetensors(str(merged / "model.safetensors"), tensors, {"format": "mlx"})

    engine = engine_for(folder, {"model.adapter": str(adapter)})
    layout = layout_of(engine)
    request = image_request(0, folder, layout, "See ", picture(layout, 0), "?")
    assert_matches_reference(merged, request, run(engine, [request])[0])
