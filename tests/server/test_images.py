"""Images over HTTP, from the command line and from Python, on a tiny random vision model."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

import pytest
from PIL import Image

from launcher.memory.image_layouts import Size
from launcher.planning.ledger import fixed_bytes
from launcher.settings.sizes import GIB, MIB
from launcher.tuning.monitor import Monitor
from launcher.tuning.screenshots import screenshot_url
from tests.support.bodies import CHAT, MESSAGES, RESPONSES
from tests.support.commands import environment, launch, serving
from tests.support.pictures import body_of, image_part, noise, saved, tool_step, user
from tests.support.plans import MACHINE, plan_for
from tests.support.vision_models import write_vision_model

pytestmark = pytest.mark.e2e

FILE = saved(noise())
SHORT = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_5")


@pytest.fixture(scope="module")
def seeing(model):
    limits = ("--max-pixels", 4096, "--max-images", 8, "--image-decode-memory", "32MiB")
    with serving(model, *limits, "--allowed-media-hosts", "127.0.0.1") as server:
        yield server


def ask(server, route, *entries, **fields):
    answer = server.post(route, **body_of(route, *entries), **SHORT, **fields)
    assert answer.status_code == 200, answer.text
    return answer.json()


def logprobs(server, *contents):
    answer = ask(server, CHAT, user(CHAT, *contents), logprobs=True)
    return [token["logprob"] for token in answer["choices"][0]["logprobs"]["content"]]


def test_every_protocol_counts_and_answers_the_same_history_alike(seeing):
    def history(route):
        first = user(route, FILE, saved(noise(1)), "Compare.")
        return [first, *tool_step(route, 0, saved(noise(2, (64, 32))))]

    chat, response, message = (
        ask(seeing, route, *history(route)) for route in (CHAT, RESPONSES, MESSAGES)
    )
    tokens = seeing.post("/tokenize", messages=history(CHAT)).json()["tokens"]
    counted = seeing.post("/v1/messages/count_tokens", messages=history(MESSAGES)).json()
    usage = message["usage"]
    assert {
        chat["usage"]["prompt_tokens"],
        response["usage"]["input_tokens"],
        usage["input_tokens"] + usage["cache_read_input_tokens"],
        counted["input_tokens"],
    } == {len(tokens)}
    text = seeing.post("/detokenize", tokens=tokens).json()["prompt"]
    assert text.count("<|image_pad|>") == (2 * 40 * 24 + 64 * 32) // 8**2
    answer = chat["choices"][0]["message"]["content"]
    assert answer == message["content"][0]["text"] == response["output"][0]["content"][0]["text"]


def test_the_answer_depends_on_the_pixels_and_not_on_the_file(seeing):
    clean = logprobs(seeing, FILE, "What?")
    webp = saved(noise(), "WEBP", lossless=True)
    assert logprobs(seeing, webp, "What?") == pytest.approx(clean, abs=1e-4)
    assert logprobs(seeing, saved(noise(3)), "What?") != pytest.approx(clean, abs=1e-3)


def test_a_session_goes_on_past_the_bodys_limit_a_bad_picture_and_the_most_images(seeing):
    entries = [user(MESSAGES, "Watch the screen.")]
    cached = []
    for step in range(10):
        file = FILE[:-99] if step == 3 else saved(noise(step, (600, 500)))  # 1.2 MB in base64
        entries += tool_step(MESSAGES, step, file)
        cached.append(ask(seeing, MESSAGES, *entries)["usage"]["cache_read_input_tokens"])
    assert cached[1:8] == sorted(set(cached[1:8]))
    assert cached[8] < cached[7]  # the oldest were left out
    assert "in place of 1 of a request's images. The last was left out because its" in seeing.log
    assert "4 of a request's images. The last was left out because a request may" in seeing.log


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ([FILE[:-99]], "cut short"),
        ([saved(Image.new("1", (4000, 3000)))], "media.decode_memory is 32"),
        ([FILE] * 9, "8 images (media.max_images)"),
        ([image_part(MESSAGES, "picture.png")], "opens no path"),
    ],
)
def test_a_bad_picture_gets_400_with_its_cause(seeing, contents, cause):
    answer = seeing.post(MESSAGES, messages=[user(MESSAGES, *contents)])
    assert answer.status_code == 400
    assert answer.json()["error"]["message"].startswith("Could not process image: ")
    assert cause in answer.text


def test_an_allowed_host_is_fetched(seeing):
    part = image_part(CHAT, f"{seeing.url}/health")
    assert "no format that can be read" in seeing.post(CHAT, messages=[user(CHAT, part)]).text


def test_generate_and_the_python_api_see_what_the_server_sees(seeing, model, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(FILE)
    message = user(CHAT, FILE, "What?")
    answer = ask(seeing, CHAT, message)["choices"][0]["message"]["content"]
    options = ("--image", path, "--max-tokens", 6, "--temperature", 0)
    remote = launch("generate", "--model", model, *options, "What?")
    assert "Using" in remote.stderr
    assert remote.stdout.strip() == answer.strip()
    program = f"""
import json, launcher
generator = launcher.Generator(launcher.make_plan({{"model.name": {str(model)!r}}}))
by_path = generator.stream("What?", images=[{str(path)!r}], **{SHORT})
print(json.dumps(["".join(by_path), "".join(generator.stream([{message}], **{SHORT}))]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment())
    assert json.loads(done.stdout or "null") == [answer] * 2, done.stderr


def test_bench_sends_each_request_a_screenshot_of_its_own(seeing):
    cached_before = seeing.metric("cached_tokens_total")
    lengths = ("--prompt-tokens", 8, "--max-tokens", 3, "--repeats", 1)
    done = launch("bench", "--url", seeing.url, "--workload", "image:2", *lengths, "--json")
    ((measured,),) = (run["rounds"] for run in json.loads(done.stdout)["runs"])
    assert (measured["tokens"], measured["failures"]) == (6, 0)
    assert seeing.metric("cached_tokens_total") - cached_before < 4 * 20


@pytest.mark.slow
def test_each_of_several_models_treats_images_in_its_own_way(model, tmp_path):
    config = tmp_path / "models.toml"
    table = f"name = {json.dumps(str(model))}"
    config.write_text(f"[models.sees]\n{table}\n[models.reads]\n{table}\nmedia.vision = false")
    entries = [user(CHAT, "Look."), *tool_step(CHAT, 0, FILE)]
    with serving(f"--config={config}") as server:
        for name, shown in (("sees", "<|image_pad|>"), ("reads", "An image was left out here")):
            tokens = server.post("/tokenize", model=name, messages=entries).json()["tokens"]
            assert shown in server.post("/detokenize", model=name, tokens=tokens).text
            assert ask(server, CHAT, *entries, model=name)["usage"]["prompt_tokens"] == len(tokens)
        refused = server.post(CHAT, model="reads", messages=[user(CHAT, FILE)])
        assert refused.status_code == 400
        assert "Its vision is off: media.vision is off." in refused.text


@pytest.mark.slow
@pytest.mark.linux
def test_32_clients_with_4k_screenshots_stay_inside_the_budget(model):
    screenshots = [screenshot_url(str(seed), Size(3840, 2160)) for seed in range(32)]
    photo = saved(noise(size=(80, 60)).resize((8000, 6000)), "JPEG")
    settings = {"memory.budget_gib": 1, "media.max_pixels": 2**14}
    ledger = {line.name: line.bytes for line in plan_for(model, settings).model.ledger}
    options = ("--gpu-memory-utilization-gb", 1, "--max-pixels", 2**14, "--parallel", 32)
    with ExitStack() as stack:
        server = stack.enter_context(serving(model, *options))
        monitor = stack.enter_context(Monitor(MACHINE, server.process.pid))
        ask(server, CHAT, user(CHAT, "Hello"))
        idle_bytes = peak_resident_bytes(server.process.pid)

        def send(number):
            parts = [image_part(CHAT, screenshots[number - back]) for back in range(3)]
            ask(server, CHAT, user(CHAT, *parts, photo, "What?"))

        list(stack.enter_context(ThreadPoolExecutor(32)).map(send, range(32)))
        grown_bytes = peak_resident_bytes(server.process.pid) - idle_bytes
        footprint_bytes = monitor.take().footprint_bytes
    print(f"Footprint {footprint_bytes / MIB:.0f} MiB; server grew {grown_bytes / MIB:.0f} MiB")
    print(f"Image decoding has {ledger['image decoding'] / MIB:.0f} MiB")
    assert 0 < footprint_bytes <= GIB
    assert 0 < grown_bytes <= ledger["image decoding"]


@pytest.mark.slow
@pytest.mark.linux
def test_a_large_tower_and_a_full_prompt_cache_stay_inside_the_budget(tmp_path):
    """A picture's activations are a third of the budget, and the prompts' KV would take half."""
    text = {"num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 8}
    tower = {"hidden_size": 64, "num_heads": 1, "intermediate_size": 8192, "patch_size": 16}
    tower |= {"depth": 1, "deepstack_visual_indexes": []}
    model = write_vision_model(tmp_path, "qwen3_vl", text=text | {"head_dim": 128}, vision=tower)
    screenshots = [screenshot_url(str(seed), Size(3840, 2160)) for seed in range(16)]
    options = ("--gpu-memory-utilization-gb", 1, "--max-pixels", 2**19, "--parallel", 32)
    with ExitStack() as stack:
        server = stack.enter_context(serving(model, *options, "--vision", env={"CXX": "g++"}))
        monitor = stack.enter_context(Monitor(MACHINE, server.process.pid))

        def send(screenshot):
            ask(server, CHAT, user(CHAT, image_part(CHAT, screenshot), "What?"))

        list(stack.enter_context(ThreadPoolExecutor(16)).map(send, screenshots))
        footprint_bytes = monitor.take().footprint_bytes
        time.sleep(0.6)  # the engine reports its counters now and then
        mlx_bytes = server.metric("mlx_peak_bytes")
    settings = {"memory.budget_gib": 1, "media.max_pixels": 2**19, "media.vision": True}
    plan = plan_for(model, settings, hardware=replace(MACHINE, compiler="g++", cpu_cores=1))
    available_bytes = plan.fit.available_bytes(1024) + fixed_bytes(plan.fit, 1024, "engine")
    print(f"Footprint {footprint_bytes / MIB:.0f} MiB; MLX {mlx_bytes / MIB:.0f} MiB")
    print(f"Weights and room {(plan.fit.weights_bytes + available_bytes) / MIB:.0f} MiB")
    assert 0 < footprint_bytes <= GIB
    assert available_bytes * 3 // 4 < mlx_bytes <= plan.fit.weights_bytes + available_bytes


def peak_resident_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
