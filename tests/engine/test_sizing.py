"""Sizes from a lazy model equal those of the model that mlx-lm really loads."""

import json
from dataclasses import replace

import mlx.core as mx
import pytest
from mlx_lm import convert
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from launcher.engine.model.weights import parameter_bytes
from launcher.engine.sizing.measure import size_model
from launcher.errors import LaunchError
from tests.support.commands import ROOT
from tests.support.models import FAMILIES, write_config, write_model

PUBLIC = ROOT.parent / "shared/models"
EXPECTED = json.loads((PUBLIC / "expected.json").read_text()) if PUBLIC.exists() else {}


def size(folder, dtype=None):
    return size_model(str(folder), [dtype], None, None, False)[0]


def mlx_lm_cache_bytes(model_spec, tokens, chunk):
    """Predict the size of mlx-lm's own cache objects. Our pages would round a window up."""
    return sum(replace(spec, opaque=True).bytes(tokens, chunk) for spec in model_spec.caches)


@pytest.mark.parametrize("family", FAMILIES)
def test_lazy_sizes_equal_evaluated_ones(tiny, family):
    model_spec = size(tiny(family))
    (model, _) = load_model(tiny(family))
    assert (model_spec.weights_bytes, model_spec.weights_basis) == (
        parameter_bytes(model),
        "checkpoint headers",
    )
    cache = make_prompt_cache(model)
    for _ in range(2):
        mx.eval(model(mx.zeros((1, 256), mx.int32), cache=cache))
    assert mlx_lm_cache_bytes(model_spec, 512, 256) == sum(
        layer_cache.nbytes for layer_cache in cache
    )


def test_quantized_weights_from_headers_and_from_the_configuration(tmp_path):
    folder = write_model(tmp_path, "moe", "bfloat16", bits=4)
    loaded = parameter_bytes(load_model(folder)[0])
    assert size(folder).weights_bytes == loaded
    (folder / "model.safetensors").unlink()
    assert size(folder).weights_bytes == pytest.approx(loaded, rel=0.01)


@pytest.mark.parametrize(("family", "bits"), [("dense", 3), ("moe", 4), ("hybrid", 8), ("mla", 6)])
def test_bits_size_a_model_as_mlx_lm_converts_it(tmp_path, family, bits):
    source = write_model(tmp_path / "source", family, torch_dtype="bfloat16")
    convert(str(source), str(tmp_path / "real"), quantize=True, q_bits=bits)
    convert(str(source), str(tmp_path / "other"), quantize=True, q_bits=2)
    real = parameter_bytes(load_model(tmp_path / "real")[0])
    write_config(tmp_path / "bare", family, torch_dtype="bfloat16")
    for name in ("source", "bare", "other"):
        (model_spec,) = size_model(str(tmp_path / name), [None], None, None, False, bits=bits)
        assert model_spec.weights_bytes == pytest.approx(real, rel=0.01), name
        assert (model_spec.quantization, model_spec.dtype) == (f"{bits}-bit", "bfloat16")


def test_tensors_that_sanitize_drops_are_shown_but_not_loaded(tmp_path):
    folder = write_model(tmp_path, "hybrid")
    before = size(folder).weights_bytes
    extra = {
        "model.visual.blocks.0.w": mx.zeros(10),
        "model.visual.merger.w": mx.zeros(5),
        "mtp.w": mx.zeros(3),
    }
    mx.save_safetensors(str(folder / "model-extra.safetensors"), extra)
    model_spec = size(folder)
    assert model_spec.weights_bytes == before
    assert {part.name: part.bytes for part in model_spec.unloaded} == {
        "vision encoder": 40,
        "projectors": 20,
        "multi-token prediction": 12,
    }


def test_a_model_that_mlx_lm_cannot_build_gets_a_rough_estimate(tiny, tmp_path):
    write_config(tmp_path, model_type="unheard_of")
    model_spec = size(tmp_path, "float32")
    assert "mlx-lm cannot load" in model_spec.unsupported_reason
    assert model_spec.weights_bytes == pytest.approx(size(tiny()).weights_bytes, rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Cannot read"),
        ("[]", "no JSON object"),
        ("{}", "not describe a language model"),
        ('{"model_file": "x.py"}', "--trust-remote-code"),
    ],
)
def test_a_bad_configuration(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(LaunchError, match=cause):
        size(tmp_path)


@pytest.mark.parametrize("name", EXPECTED)
def test_public_configurations(name):
    model_spec = size(PUBLIC / name, "bfloat16")
    expected = EXPECTED[name]
    assert (model_spec.unsupported_reason is None) == expected["loads_in_mlx_lm"]
    if not model_spec.unsupported_reason:
        assert model_spec.weights_bytes == pytest.approx(expected["weights_bytes"], rel=0.01)
        for tokens, expected_bytes in expected["cache_bytes"].items():
            assert (
                0.99 <= mlx_lm_cache_bytes(model_spec, int(tokens), 2048) / expected_bytes <= 1.05
            )
