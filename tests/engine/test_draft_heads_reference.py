"""Fully random heads in a running engine, against mlx-vlm's drafters on the whole text at once."""

import copy
import json

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache
from mlx_lm.utils import load_model

from launcher.checkpoint.files import weight_files
from launcher.engine.model.loader import lazy_model
from launcher.engine.model.patching import patched
from launcher.engine.protocol.request import Request
from launcher.engine.spec_decode.heads.glm import GlmHead
from launcher.engine.spec_decode.heads.loader import loader_options
from launcher.engine.spec_decode.heads.qwen3_5 import QwenHead
from tests.engine.test_draft_heads import SETTINGS, draft_logits, prompt
from tests.support import heads
from tests.support.models import write_model
from tests.support.plans import engine_for

pytestmark = pytest.mark.e2e

BLOCK = 1 + SETTINGS["model.draft_tokens"]


def their_head(case):
    """Build mlx-vlm's drafter for a case. Return it with the tensors that its folder would hold."""
    from mlx_vlm.speculative.drafters import (
        gemma4_assistant,
        glm_moe_dsa_mtp,
        qwen3_5_mtp,
        qwen3_dflash,
    )

    packages = {
        "qwen": qwen3_5_mtp,
        "gemma": gemma4_assistant,
        "glm": glm_moe_dsa_mtp,
        "dflash": qwen3_dflash,
    }
    package = packages[case.partition("-")[0]]
    config = copy.deepcopy(heads.CASES["glm-5" if case == "glm" else case][1])
    mx.random.seed(1)
    head = package.Model(package.ModelConfig.from_dict(config))
    if case == "glm":
        use_glm_lite_layer(head.mtp)
    head.eval()
    return head, heads.randomized(head)


def use_glm_lite_layer(mtp):
    """mlx-vlm runs no head for GLM-4.7-Flash, so put that model's layer in its head for GLM-5."""
    from mlx_vlm.models.glm4_moe_lite.config import ModelConfig
    from mlx_vlm.models.glm4_moe_lite.language import Glm4MoeLiteAttention, Glm4MoeLiteMoE

    class Attention(Glm4MoeLiteAttention):
        def __call__(self, x, mask, cache):
            return super().__call__(x, mask, cache[0]), None

    config = ModelConfig.from_dict(heads.CASES["glm"][1]["text_config"])
    mtp.self_attn = Attention(config)
    mtp.mlp = Glm4MoeLiteMoE(config)


def their_logits(case, head, model, tokens):
    """Return the logits of each draft token after `tokens`, from no earlier state."""
    rows = []

    def sampler(logits):
        rows.extend(logits[0])
        return logits.argmax(axis=-1)

    backbone = getattr(model, "language_model", model).model
    context = mx.array([tokens[:-1]])
    cache = head.reset(model)
    if case.startswith("dflash"):
        outputs = []

        def record(call, *args, **kwargs):
            outputs.append(call(*args, **kwargs))
            return outputs[-1]

        with patched(model.layers, record):
            backbone(context)
        hidden = mx.concatenate(outputs, axis=-1)
    elif case.startswith("gemma"):
        caches = [KVCache() for _ in model.make_cache()]
        hidden = backbone(context, cache=caches)[:, -1:]
        pairs = zip(model.layers, caches, strict=False)
        shared = {layer.layer_type: kv.keys_and_values() for layer, kv in pairs}
        head.set_shared_kv(shared, context.size, position=context.size - 1)
    else:
        hidden = backbone(context)
        head.prefill_from_target_hidden(context, hidden, tokens[-1], sampler)
    head.draft_block(tokens[-1], hidden, cache, BLOCK, sampler)
    return rows


@pytest.mark.parametrize("case", heads.CASES)
def test_the_logits_equal_mlx_vlms(tmp_path, case):
    folder = heads.write_target(tmp_path / "model", case)
    head, tensors = their_head(case)
    heads.save(tmp_path / "head", heads.CASES[case][1], tensors)
    engine = engine_for(folder, {**SETTINGS, "model.draft": str(tmp_path / "head")})
    engine.overlap = True  # as on a GPU
    proposer = engine.executor.proposer
    propose = proposer.propose
    proposals = []

    def record(seqs, sample):
        drafts = propose(seqs, sample)
        proposals.extend(
            (list(seq.sampling_state.tokens), drafts[seq.key].tolist())
            for seq in seqs
            if seq.key in drafts
        )
        return drafts

    proposer.propose = record
    ours, _ = draft_logits(engine, [Request(0, prompt(70), 12), Request(1, prompt(9, 1), 16)])
    counts = engine.executor.counts
    assert 0 < counts["accepted_tokens"] < counts["draft_tokens"]

    model, _ = load_model(folder)
    for tokens, drafts in proposals:
        theirs = their_logits(case, head, model, tokens)[: len(drafts)]
        assert [row.argmax().item() for row in theirs] == drafts
        for row in theirs:
            # Outside the chosen clusters, mlx-vlm has one less than its lowest logit.
            is_compared = row > row.min() if case == "gemma-small" else mx.isfinite(row)
            distances = mx.where(is_compared, mx.abs(ours - row), 0).max(axis=-1)
            assert distances.min() < 1e-3


def as_published_by_qwen(model, head):
    """Undo mlx-lm's conversion: norms less 1, other convolutions, and a tensor for each expert."""
    tensors = {}
    own = {f"mtp.{name}": array for name, array in head.items()}
    for name, array in (model | own).items():
        if "norm" in name and "linear_attn" not in name:
            array = array - 1
        tensors[name] = array.moveaxis(1, 2) if "conv1d" in name else array
    return with_separate_experts(tensors, "mtp.")


def as_published_by_glm(model, head):
    """Store the head as a third layer, with its attention's two up-projections in one matrix."""
    prefix = "model.layers.2."
    own = {name.replace("mtp.", prefix): array for name, array in head.items()}
    own[f"{prefix}shared_head.norm.weight"] = own.pop(f"{prefix}shared_head_norm.weight")
    own[f"{prefix}shared_head.head.weight"] = model["lm_head.weight"]
    own[f"{prefix}embed_tokens.weight"] = model["model.embed_tokens.weight"]
    keys = own.pop(f"{prefix}self_attn.embed_q.weight").swapaxes(1, 2)
    values = own.pop(f"{prefix}self_attn.unembed_out.weight")
    own[f"{prefix}self_attn.kv_b_proj.weight"] = mx.concatenate([keys, values], 1).flatten(0, 1)
    return with_separate_experts(model | own, prefix)


def with_separate_experts(tensors, prefix):
    for name in [name for name in tensors if name.startswith(prefix) and "switch_mlp" in name]:
        for index, expert in enumerate(tensors.pop(name)):
            tensors[name.replace("switch_mlp", f"experts.{index}")] = expert
    return tensors


@pytest.mark.parametrize(
    ("case", "kind", "publish"),
    [
        ("qwen-experts", "Qwen MTP", as_published_by_qwen),
        ("glm", "GLM MTP", as_published_by_glm),
        ("glm-5", "GLM MTP", as_published_by_glm),
    ],
)
def test_the_publishers_layout_loads_as_mlx_vlm_splits_it(tmp_path, case, kind, publish):
    from mlx_vlm.speculative.drafters.mtp_split import detect_mtp_splitter

    folder = heads.write_target(tmp_path / "model", case)
    head = heads.read_tensors(heads.write_head(tmp_path / "head", case))
    config = json.loads((folder / "config.json").read_text())
    heads.save(folder, config, publish(heads.read_tensors(folder), head))
    split = detect_mtp_splitter(folder).split(str(folder), str(tmp_path / "split"))

    def parameters(source):
        loaded = lazy_model(source, weight_files(source), False, **loader_options(kind))
        return dict(tree_flatten(loaded.parameters()))

    expected = parameters(tmp_path / "head")
    for actual in (parameters(folder), parameters(split)):
        assert actual.keys() == expected.keys()
        # mlx-vlm rounds GLM-4.7-Flash's head to bfloat16.
        assert all(mx.allclose(actual[name], expected[name], 0.01, 1e-6) for name in expected)
    assert engine_for(folder).executor.proposer.runner


_GLM = heads.CASES["glm"][0]
RELATIVES = {
    # mlx-lm loads DeepSeek-V3 only if the head is layer 61.
    "deepseek_v3": _GLM | {"num_hidden_layers": 61, "first_k_dense_replace": 60},
    "glm4_moe": _GLM | {"partial_rotary_factor": 0.5, "use_qk_norm": True, "rope_scaling": None},
    "qwen3_next": heads.CASES["qwen-experts"][0]
    | {"decoder_sparse_step": 1, "mlp_only_layers": [], "partial_rotary_factor": 0.25},
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", RELATIVES)
def test_a_relatives_head_is_found_inside_its_checkpoint(tmp_path, model_type):
    write_model(tmp_path, **RELATIVES[model_type] | {"model_type": model_type})
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = heads.read_tensors(tmp_path)
    if model_type == "qwen3_next":
        tensors = as_published_by_qwen(tensors, heads.randomized(QwenHead(config)))
        tensors = with_separate_experts(tensors, "model.")
    else:
        prefix = f"model.layers.{config['num_hidden_layers']}."
        head = heads.randomized(GlmHead(config))
        tensors |= {prefix + heads.glm_name(name): array for name, array in head.items()}
    engine = engine_for(heads.save(tmp_path, config, tensors), {"batch.prefill_step": 16})
    assert mx.isfinite(draft_logits(engine, [Request(0, prompt(9), 6)])[0]).all()
    assert engine.executor.counts["drafts"]
