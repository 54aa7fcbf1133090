"""Folders as transformers saves them, against its answers. It is the authority on Gemma's masks.

Set TORCH_PYTHON to an interpreter that has torch and transformers.
"""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from launcher.engine.model.convert import convert
from launcher.engine.model.multimodal.registry import new_tower
from launcher.hardware.gauge import Reading
from launcher.settings.sizes import MIB
from tests.support.plans import engine_for, plan_for, run
from tests.support.vision_models import (
    FAMILIES,
    IMAGE_TOKEN,
    image_request,
    picture,
    processed,
    rgb_of,
    write_image_tokenizer,
    write_vision_config,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="TORCH_PYTHON is not set"),
]


def transformers_inputs(folder, family, request):
    token_ids = np.array([request.prompt], np.int64)
    images = [rgb_of(item.pixels) for item in request.mm_items]
    inputs = {name: np.array(value) for name, value in processed(folder, family, images).items()}
    if family == "gemma4":  # transformers' processor cuts the patches, and mlx-vlm's tower does
        count, _, height, width = inputs["pixel_values"].shape
        patches = inputs["pixel_values"].reshape(count, 3, height // 4, 4, width // 4, 4)
        inputs["pixel_values"] = patches.transpose(0, 2, 4, 3, 5, 1).reshape(count, -1, 48)
        places = [(column, row) for row in range(height // 4) for column in range(width // 4)]
        inputs["image_position_ids"] = np.array([places] * count)
    if family.startswith(("qwen", "gemma")):
        name = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[name] = (token_ids == IMAGE_TOKEN).astype(np.int64)
    return {"input_ids": token_ids, **inputs}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Each family's folder and request."""
    cases = {}
    for family in FAMILIES:
        folder = tmp_path_factory.mktemp(family)
        layout = new_tower(folder, write_vision_config(folder, family)).traits.layout
        write_image_tokenizer(folder, family)
        first, second = picture(layout, 0), picture(layout, 1)
        parts = "Text that is longer than the sliding window: ", first, " and ", second, "?"
        request = image_request(0, folder, layout, *parts, max_tokens=1)
        np.savez(folder / "inputs.npz", **transformers_inputs(folder, family, request))
        cases[family] = folder, request
    script = Path(__file__).parents[1] / "support/vision_reference.py"
    folders = [folder for folder, _ in cases.values()]
    subprocess.run([os.environ["TORCH_PYTHON"], "-I", script, *folders], check=True)
    return cases


def assert_answer_equals_transformers(folder, case, tolerance):
    source, request = case
    model_spec = plan_for(folder).fit.model_spec
    assert not (model_spec.unsupported_reason or model_spec.vision_off_reason)
    (output,) = run(engine_for(folder), [request])[0]
    ids, values = zip(*output.token.alternatives, strict=True)
    expected = np.load(source / "logprobs.npy")[-1, list(ids)]
    np.testing.assert_allclose(values, expected, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_answers_equal_transformers(cases, family):
    assert_answer_equals_transformers(cases[family][0], cases[family], 2e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_copy_still_sees(cases, family, tmp_path):
    arguments = plan_for().settings, lambda: Reading(None, None)
    convert(cases[family][0], tmp_path, 8, 8 * MIB, *arguments, keeps_tower=True)
    assert_answer_equals_transformers(tmp_path, cases[family], 0.2)
