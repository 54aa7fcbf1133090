"""Families whose mlx-lm code checks its tensors' values, or depends on the prefill chunk size."""

import shutil

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

from launcher.checkpoint.files import read_headers
from launcher.engine.model.meta_tensors import lazy_tensors
from launcher.engine.sizing import skeleton
from tests.engine.test_folders import edit
from tests.engine.test_parity import ask, assert_same, prompt
from tests.support.models import BASE, FAMILIES, write_model
from tests.support.plans import engine_for, plan_for, rows_of, run, tokens_of, watch

PLAMO3 = {"model_type": "plamo3", "window_size": 8, "sliding_window_pattern": 2}
PHI3SMALL = {
    "model_type": "phi3small",
    "dense_attention_every_n_layers": 2,
    "ff_intermediate_size": 64,
    "gegelu_limit": 20.0,
    "layer_norm_epsilon": 1e-5,
    "blocksparse_block_size": 32,
    "blocksparse_num_local_blocks": 1,
    "blocksparse_vert_stride": 3,
    "mup_embedding_multiplier": 1.0,
    "mup_width_multiplier": 1.0,
}
HADAMARD = {
    "model_type": "prism_hadamard_qwen35",
    "text_config": {**BASE, **FAMILIES["hybrid"], "intermediate_size": 512},
    "tensor_namespace": "mlx-vlm-qwen3_5",
    "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
    "modules": [
        {
            "path": "model.layers.0.mlp.down_proj",
            "block": 512,
            "embedding": False,
            "dtype": "float16",
        }
    ],
}
CHECKING_MODEL = """
from mlx_lm.models import llama

ModelArgs = llama.ModelArgs

class Model(llama.Model):
    def sanitize(self, weights):
        if weights["lm_head.weight"].var().item() == 0:
            raise ValueError("The head was never trained")
        return weights
"""
CHUNK_SIZES = [7, 32, 128]


def run_in_chunks(folder, chunk, requests):
    engine = engine_for(folder, {"batch.prefill_step": chunk, "batch.mixed_prefill_step": chunk})
    return run(engine, requests)


@pytest.mark.parametrize("chunk", CHUNK_SIZES)
def test_plamo3_matches_its_pass_without_a_cache(tiny, chunk):
    folder = tiny(**PLAMO3)
    model = load_model(folder)[0]
    requests = [ask(0, prompt(40), 6), ask(1, prompt(5), 9)]
    outputs = run_in_chunks(folder, chunk, requests)
    for request in requests:
        completion = tokens_of(outputs[request.id])
        logits = model(mx.array([[*request.prompt, *completion[:-1]]]))[0, -len(completion) :]
        assert completion == logits.argmax(-1).tolist()
        expected = (logits.max(-1) - mx.logsumexp(logits, -1)).tolist()
        logprobs = [output.token.logprob for output in outputs[request.id]]
        assert logprobs == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("chunk", CHUNK_SIZES)
def test_phi3small_matches_mlx_lm_run_token_by_token(tiny, chunk):
    folder = tiny(**PHI3SMALL)
    model = load_model(folder)[0]
    model._dummy_tokenizer_ids = mx.array([], mx.int32)  # they lie outside this vocabulary
    requests = [ask(0, prompt(94), 5), ask(1, prompt(5), 5)]
    outputs = run_in_chunks(folder, chunk, requests)
    for request in requests:
        steps = list(
            generate_step(mx.array(request.prompt), model, max_tokens=5, prefill_step_size=1)
        )
        assert tokens_of(outputs[request.id]) == [token for token, _ in steps]
        logprobs = [output.token.logprob for output in outputs[request.id]]
        assert logprobs == pytest.approx(
            [step_logprobs[token].item() for token, step_logprobs in steps], abs=2e-5
        )


def test_longcat_ngram_batches_prompts_shorter_than_its_n_grams(tiny):
    engine = engine_for(tiny("n-gram"), {"model.lookup_tokens": 4})
    steps = watch(engine)
    requests = [
        ask(request_id, prompt(length), 4) for request_id, length in enumerate((1, 2, 2, 3, 1))
    ]
    outputs = run(engine, requests)
    for request in requests:
        assert_same(tiny("n-gram"), request, outputs[request.id])
    assert max(len(rows_of(step)) for step in steps) > 1


def test_a_family_that_checks_its_signs_is_served_and_sized_without_its_weights(tmp_path):
    folder = write_model(tmp_path, "hybrid", **HADAMARD)
    request = ask(0, prompt(9), 3)
    assert_same(folder, request, run(engine_for(folder), [request])[0])
    meta_tensors = lazy_tensors(read_headers(folder / "model.safetensors"))
    assert skeleton.from_tensors(folder, meta_tensors, False).layers


def test_a_check_that_no_meta_tensor_passes_sees_the_real_tensor(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "checking.py").write_text(CHECKING_MODEL)
    edit(folder / "config.json", model_file="checking.py")
    assert plan_for(folder, {"model.trust_remote_code": True}).model.problem is None
