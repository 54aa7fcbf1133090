"""Several models behind one running server."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import ROOT, environment, eventually, launch, serving

pytestmark = pytest.mark.e2e


SHORT = {"prompt": "b", "max_tokens": 3, "ignore_eos": True}
LONG = {"prompt": "a", "max_tokens": 30_000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]


def write_config(folder, **tables):
    lines = [
        f"models.{name}.{key} = {json.dumps(value, default=str)}"
        for name, table in tables.items()
        for key, value in table.items()
    ]
    (path := folder / "models.toml").write_text("\n".join(["model.lookup_tokens = 0", *lines]))
    return f"--config={path}"


def states(server):
    return {card["id"]: card["state"] for card in server.get("/v1/models").json()["data"]}


def series(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = [s for family in families for s in family.samples if s.name == f"launch_{name}"]
    return {" ".join(sample.labels.values()): sample.value for sample in samples}


def engines(server):
    return psutil.Process(server.process.pid).children()


@pytest.fixture(scope="module")
def both(tiny, tmp_path_factory):
    long = tiny(max_position_embeddings=32768)
    dense = {"name": long, "pinned": True, "aliases": ["claude-haiku-*"]}
    hybrid = {"name": tiny("hybrid", vocab_size=300), "default": True, "kv.max_context": 500}
    config = write_config(tmp_path_factory.mktemp("both"), dense=dense, hybrid=hybrid)
    with serving(config) as server:
        assert states(server) == {"dense": "ok", "hybrid": "unloaded"}
        yield server


def test_every_route_goes_by_the_name(both):
    for name, context in (("dense", 32768), ("hybrid", 500)):
        asked = {"model": name, "max_tokens": 2}
        answers = [
            both.openai.completions.create(prompt="a", **asked),
            both.openai.chat.completions.create(messages=HELLO, **asked),
            next(iter(both.openai.chat.completions.create(messages=HELLO, stream=True, **asked))),
            both.openai.responses.create(input="a", model=name, max_output_tokens=2),
            both.anthropic.messages.create(messages=HELLO, **asked),
        ]
        assert {answer.model for answer in answers} == {name}
        assert both.get(f"/v1/models/{name}").json()["max_model_len"] == context
        assert both.post("/tokenize", model=name, prompt="a").json()["max_model_len"] == context
        known = name == "dense"
        assert both.post("/detokenize", model=name, tokens=[310]).is_success == known
        assert both.post(model=name, prompt=[1] * 600, max_tokens=1).is_success == known
    assert both.post(**SHORT).json()["model"] == "hybrid"


def test_an_alias_reaches_its_model_and_agents_reach_the_default_one(both):
    for alias, name in (("claude-haiku-9", "dense"), ("claude-x", "hybrid"), ("local", "hybrid")):
        answer = both.anthropic.messages.create(model=alias, messages=HELLO, max_tokens=1)
        assert answer.model == both.get(f"/v1/models/{alias}").json()["id"] == name


def test_a_single_model_unloads_when_idle_and_the_next_request_loads_it(tiny):
    with serving(tiny(), "--idle-timeout", 1) as server:
        assert server.metric("model_loads_total") == 1
        answer = server.post(model="any", **SHORT).json()["choices"]
        eventually(lambda: set(states(server).values()) == {"unloaded"})
        assert not engines(server)
        assert [server.get(path).status_code for path in ("/health", "/v1/status")] == [200, 200]
        assert server.post(model="other", **SHORT).json()["choices"] == answer
        assert server.metric("model_loads_total") == 2


def test_an_unknown_name_or_a_path_gets_the_names_that_exist(both, tiny):
    for name in ("Dense", str(tiny()), "org/model"):
        body = {"model": name, "messages": HELLO, "input": "a", "tokens": [1], **SHORT}
        chats = ("chat/completions", "responses", "messages", "messages/count_tokens")
        paths = [
            "/tokenize",
            "/detokenize",
            "/v1/completions",
            *(f"/v1/{route}" for route in chats),
        ]
        prompts = [{"prompt": None} if "responses" in path else {} for path in paths]
        prompts[0] = {"messages": None}
        answers = [
            both.post(path, **body | fields) for path, fields in zip(paths, prompts, strict=True)
        ]
        answers += [
            both.get(f"/v1/models/{name}"),
            both.get("/tokenizer_info", params={"model": name}),
        ]
        for answer in answers:
            assert (answer.status_code, answer.json()["error"]["code"]) == (404, "model_not_found")
            assert "dense, hybrid" in answer.text
    with pytest.raises(anthropic.NotFoundError):
        both.anthropic.messages.create(model="x", messages=HELLO, max_tokens=1)
    assert set(series(both, "refusals_total")) >= {"model_not_found "}


def test_metrics_and_the_plan_tell_the_models_apart(both):
    before = series(both, "completion_tokens_total")
    both.post(model="hybrid", **SHORT)
    eventually(lambda: series(both, "completion_tokens_total") != before)
    assert series(both, "completion_tokens_total") == before | {"hybrid": before["hybrid"] + 3}
    assert series(both, "model_loaded") == {"dense": 1, "hybrid": 1}
    engines_bytes = both.metric("model_footprint_bytes")
    assert (
        0 < engines_bytes < series(both, "footprint_bytes")[""] < series(both, "budget_bytes")[""]
    )
    assert "hybrid: MLX limits" in both.log
    loading = {
        line.partition("Loading:")[0] for line in both.log.splitlines() if "Loading:" in line
    }
    assert loading == {"dense: ", "hybrid: "}
    plan = both.get("/v1/plan").json()
    for part in (plan["sharing"], *plan["models"].values()):
        assert part["ledger"][0]["measured_bytes"] > 0


def test_they_serve_at_once_and_a_crash_fails_only_its_own_requests(both):
    both.post(model="hybrid", **SHORT)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(both.post, model="dense", **LONG)
        eventually(lambda: series(both, "running_requests") == {"dense": 1, "hybrid": 0})
        assert both.post(model="hybrid", **SHORT).status_code == 200
        assert not running.done()
        min(engines(both), key=psutil.Process.create_time).kill()
        assert running.result().json()["error"]["code"] == "engine_error"
    assert both.get("/health").status_code == 200
    assert [both.post(model=n, **SHORT).status_code for n in ("hybrid", "dense")] == [200, 200]
    assert series(both, "engine_restarts_total") == {"dense": 1, "hybrid": 0}


def test_a_model_that_cannot_load_fails_alone_and_an_idle_one_leaves_with_its_cache(tiny, tmp_path):
    mute, cut = (shutil.copytree(tiny(), tmp_path / name) for name in ("mute", "cut"))
    (mute / "tokenizer.json").write_text("{")
    sound = {"name": tiny(), "idle_timeout": 0.5}
    sound |= {"prompt_cache.disk": "64MiB", "prompt_cache.dir": tmp_path / "cache"}
    config = write_config(tmp_path, sound=sound, mute={"name": mute}, cut={"name": cut})
    with serving(config) as server:
        (cut / "model.safetensors").write_bytes(b"")
        first, second = (server.post(model="cut", **SHORT) for _ in range(2))
        assert (first.status_code, second.status_code) == (500, 503)
        assert "The model cut failed" in first.text and "The model cut failed" in second.text
        assert "tokenizer" in server.post(model="mute", **SHORT).json()["error"]["message"]
        assert states(server) == {"sound": "unloaded", "mute": "failed", "cut": "failed"}
        assert server.get("/health").status_code == 200

        long = SHORT | {"prompt": list(range(250)) * 3}
        answer = server.post(**long).json()["choices"]
        eventually(lambda: states(server)["sound"] == "unloaded")
        assert not engines(server)

        shutil.copy(tiny() / "model.safetensors", cut)
        eventually(lambda: server.post(model="cut", **SHORT).is_success)
        again = server.post(**long).json()
        assert again["choices"] == answer
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 512
        assert series(server, "model_loads_total") == {"sound": 2, "mute": 0, "cut": 1}
        running = engines(server)
        server.process.terminate()
        assert (server.process.wait(30), any(engine.is_running() for engine in running)) == (
            0,
            False,
        )


def test_a_model_whose_files_are_gone_or_unknown_does_not_stop_the_others(tiny, tmp_path):
    strange = shutil.copytree(tiny(), tmp_path / "strange")
    config = json.loads((strange / "config.json").read_text())
    (strange / "config.json").write_text(json.dumps(config | {"model_type": "unheard_of"}))
    gone = {"name": tmp_path / "unmounted", "pinned": True}
    config = write_config(tmp_path, gone=gone, sound={"name": tiny()}, strange={"name": strange})
    with serving(config) as server:
        assert server.post(model="sound", **SHORT).status_code == 200
        for name, cause in (("", "unmounted"), ("gone", "unmounted"), ("strange", "unheard_of")):
            answer = server.post(model=name, **SHORT)
            assert (answer.status_code, cause in answer.text) == (503, True)
        assert states(server) == {"sound": "ok", "gone": "failed", "strange": "failed"}
        assert series(server, "model_failures_total") == {"sound": 0, "gone": 1, "strange": 1}
        assert [*server.get("/v1/plan").json()["sharing"]["left_out"]] == ["gone", "strange"]
        assert [model["context"] for model in server.get("/v1/status").json()["models"]] == [
            4096,
            0,
            0,
        ]
        status = launch("status", "--port", server.http.base_url.port).stdout
        assert "The model gone failed" in server.log and "The model gone failed" in status


@pytest.mark.linux
def test_swaps_under_load_stay_inside_the_budget(tiny):
    command = [sys.executable, ROOT / "benchmarks/swaps.py", "--swaps", "2", "--model", tiny()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["failed"], result["most_engines"]) == (0, 1)
    assert result["requests"] > 3 * result["swaps"] >= 6
