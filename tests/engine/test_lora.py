"""Adapters give the same logprobs as in mlx-lm, and a wrong adapter is refused."""

import json
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import generate_step
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import load, load_model

from launcher.errors import LaunchError, SettingsError
from launcher.reports.export import export
from tests.engine.test_parity import SMALL_STEPS, ask, prompt, reference
from tests.support.plans import plan_for, run, start, tokens_of


def write_adapter(folder, base, kind="lora"):
    """Save an adapter as mlx_lm.lora would, with noise for training. Return its size in bytes."""
    model = load_model(base)[0]
    model.freeze()
    parameters = {"rank": 4, "scale": 2.0, "dropout": 0.5}
    if kind == "full":
        model.layers[-1].unfreeze()
    else:
        linear_to_lora_layers(model, 2, parameters, use_dora=kind == "dora")
    mx.random.seed(1)
    trained = tree_flatten(model.trainable_parameters())
    trained = {key: array + 0.05 * mx.random.normal(array.shape) for key, array in trained}
    folder.mkdir(exist_ok=True)
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    config = {"fine_tune_type": kind, "num_layers": 2, "lora_parameters": parameters}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return sum(array.nbytes for array in trained.values())


def assert_answers_as_mlx_lm(plan, base, adapter, tolerance):
    """Check the engine's logprobs against mlx-lm's, and that the adapter changes the tokens."""
    engine, engine_info = start(plan)
    model, _ = load(str(base), adapter_path=str(adapter))
    requests = [ask(number, prompt(length), 4) for number, length in enumerate((40, 3))]
    outputs = run(engine, requests)
    for request in requests:
        tokens = tokens_of(outputs[request.id])
        logits = model(mx.array([[*request.prompt, *tokens]]))[0, -5:-1].astype(mx.float32)
        expected = logits[mx.arange(4), mx.array(tokens)] - mx.logsumexp(logits, -1)
        logprobs = [output.token.logprob for output in outputs[request.id]]
        assert logprobs == pytest.approx(expected.tolist(), abs=tolerance)
    assert tokens != reference(base, request.prompt, 4)[0]
    return model, tokens, engine_info


@pytest.mark.parametrize(
    ("family", "bits", "kind"),
    [
        ("dense", None, "lora"),
        ("dense", None, "full"),
        ("biased", 4, "dora"),
        ("moe", 4, "lora"),
        ("hybrid", None, "lora"),
        ("mla", None, "lora"),
    ],
)
def test_an_adapter_matches_mlx_lm_and_has_a_ledger_line(tiny, tmp_path, family, bits, kind):
    base = tiny(family, bits=bits)
    adapter_bytes = write_adapter(tmp_path, base, kind)
    plan = plan_for(base, {"model.adapter": str(tmp_path), **SMALL_STEPS})
    model, tokens, _ = assert_answers_as_mlx_lm(plan, base, tmp_path, 2e-4)
    assert tokens == [token for token, _ in generate_step(mx.array(prompt(3)), model, max_tokens=4)]
    ledger = {line.name: line.bytes for line in plan.model.ledger}
    assert ledger["adapter"] == (0 if kind == "full" else adapter_bytes)
    assert ledger["weights"] == plan_for(base).fit.model_spec.weights_bytes
    assert f"--adapter-path {tmp_path}" in export(plan, "mlx-lm")
    assert "# - model.adapter" in export(plan, "vllm")


def test_a_wrong_adapter_is_refused_with_the_fix(tiny, tmp_path):
    def refusal(folder):
        with pytest.raises(SettingsError) as caught:
            plan_for(tiny(), {"model.adapter": str(folder)})
        assert caught.value.problems[0].key == "model.adapter"
        return str(caught.value)

    assert "has no adapter_config.json" in refusal(tmp_path / "nowhere")
    mismatched = tmp_path / "other"
    write_adapter(mismatched, tiny(hidden_size=32))
    assert "does not match" in refusal(mismatched) and "that it was trained on" in refusal(
        mismatched
    )
    with pytest.raises(LaunchError, match=r"holds an adapter\. Give it to --adapter-path"):
        plan_for(mismatched)
    peft = shutil.copytree(mismatched, tmp_path / "peft")
    (peft / "adapters.safetensors").rename(peft / "adapter_model.safetensors")
    assert "PEFT's format" in refusal(peft)
    (mismatched / "adapters.safetensors").write_text("text")
    assert "is not a safetensors file" in refusal(mismatched)
