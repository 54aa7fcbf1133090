"""Images over HTTP together with several models, the disk cache, draft heads and quantized KV."""

import pytest
import tomli_w

from launcher.engine.protocol.images import ImageItem
from launcher.images.decoding import decode
from launcher.memory.image_decoding import DecodeLimits
from launcher.settings.sizes import GIB
from tests.support.bodies import CHAT
from tests.support.commands import eventually, serving
from tests.support.heads import write_head
from tests.support.pictures import noise, saved, user
from tests.support.plans import plan_for
from tests.support.vision_models import (
    FAMILIES,
    IMAGE_TOKEN,
    reference_logprobs,
    write_vision_model,
)

pytestmark = pytest.mark.slow

_ASSISTANT = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
}


def write_tables(root):
    """Return the tables of a hybrid and a sliding model with draft heads, and one with 8-bit KV."""
    tables = {}
    for family, case, changes in (
        ("qwen3_5", "qwen", {"mtp_num_hidden_layers": 1}),
        ("gemma4", "gemma", _ASSISTANT),
    ):
        text_config = FAMILIES[family][0]["text_config"] | changes
        head = write_head(root / f"{family}-head", case, text_config=text_config)
        folder = write_vision_model(root / family, family)
        tables[family] = {"name": str(folder), "model": {"draft": str(head)}}
    folder = write_vision_model(root / "qwen3_vl", "qwen3_vl", text={"head_dim": 64})
    tables["qwen3_vl"] = {"name": str(folder), "kv": {"bits": 8}, "idle_timeout": 2}
    return tables


def check_answer(server, name, folder, seed):
    """Ask about a picture, compare the answer with mlx-vlm's, and return the tokens reused."""
    file = saved(noise(seed))
    body = {"model": name, "messages": [user(CHAT, "See ", file, 60 * "Why? ")]}
    tokens = server.post("/tokenize", **body).json()["tokens"]
    answer = server.post(CHAT, **body, max_tokens=8, temperature=0, logprobs=True)
    assert answer.status_code == 200, answer.text
    pixels = decode(file, DecodeLimits.of(plan_for(folder).fit.model_spec.vision, GIB))
    item = ImageItem(tokens.index(IMAGE_TOKEN), tokens.count(IMAGE_TOKEN), pixels)
    for entry in answer.json()["choices"][0]["logprobs"]["content"][:3]:
        expected = reference_logprobs(folder, tokens, [item])[-1]
        tolerance = 0.05 if name == "qwen3_vl" else 1e-3
        assert entry["logprob"] == pytest.approx(expected.max(), abs=tolerance)
        tokens.append(int(expected.argmax()))
        if tokens[-1] == IMAGE_TOKEN:  # mlx-vlm would look for its picture
            break
    return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_each_model_sees_its_pictures_after_a_reload_and_a_restart(tmp_path):
    tables = write_tables(tmp_path)
    config = tmp_path / "models.toml"
    on_disk = {"disk": "1GiB", "dir": str(tmp_path / "cache")}
    config.write_text(tomli_w.dumps({"prompt_cache": on_disk, "models": tables}))

    def is_reused(server, name, seed):
        return check_answer(server, name, tmp_path / name, seed) > 200

    with serving(f"--config={config}") as server:
        for name in tables:
            num_drafts = server.metric("drafts_total")
            assert [is_reused(server, name, seed) for seed in (0, 1, 0)] == [False, False, True]
            if "model" in tables[name]:
                eventually(lambda before=num_drafts: server.metric("drafts_total") > before)
        eventually(lambda: "Unload" in server.log)
        assert not is_reused(server, "qwen3_vl", 2)
        server.process.terminate()
        server.process.wait()
    with serving(f"--config={config}") as server:
        for name in tables:
            assert [is_reused(server, name, seed) for seed in (3, 1)] == [False, True], name
