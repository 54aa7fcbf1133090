import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from launcher.tuning.client import Client
from launcher.tuning.workloads import BenchRequest
from tests.support.commands import ROOT, eventually, launch
from tests.support.models import END

HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
CHAT = {"model": "any", "messages": HELLO, "max_completion_tokens": 12}


def events(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    assert lines.pop() == "[DONE]"
    return list(map(json.loads, lines))


def test_streaming_and_non_streaming_chats_agree_and_match_the_clients_types(server):
    options = {
        **CHAT,
        "n": 2,
        "seed": 5,
        "temperature": 1,
        "logprobs": True,
        "top_logprobs": 3,
        "ignore_eos": True,
    }
    whole = ChatCompletion.model_validate(
        server.post("/v1/chat/completions", **options).json(), strict=True
    )
    streamed = server.post(
        "/v1/chat/completions", **options, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [
        ChatCompletionChunk.model_validate(event, strict=True) for event in events(streamed)
    ]
    assert (last.choices, last.usage.completion_tokens, whole.usage.completion_tokens) == (
        [],
        24,
        24,
    )
    reusable = whole.usage.prompt_tokens - 1
    assert last.usage.prompt_tokens_details.cached_tokens == reusable // 16 * 16
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * 11 + ["length"]
        assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 12


def test_parts_nulls_and_the_developer_role_change_nothing(server):
    plain = server.openai.chat.completions.create(**CHAT)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": parts, "name": None},
    ]
    nulls = dict.fromkeys(
        ("temperature", "stop", "n", "tools", "stream", "logit_bias", "response_format")
    )
    other_response = server.post(
        "/v1/chat/completions", messages=messages, max_tokens=12, unheard_of=1, **nulls
    )
    assert (
        other_response.json()["choices"][0]["message"]["content"]
        == plain.choices[0].message.content
    )


def test_completions(server):
    body = server.post(prompt=["ab", "cd"], max_tokens=5, logprobs=2, ignore_eos=True).json()
    completion = Completion.model_validate(body, strict=True)
    assert [len(choice.logprobs.tokens) for choice in completion.choices] == [5, 5]
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (4, 14)
    create = server.openai.completions.create
    forced = {"model": "any", "prompt": "ab", "logit_bias": {"55": 100}, "max_tokens": 5}
    assert (
        "".join(chunk.choices[0].text for chunk in create(**forced, stream=True, echo=True))
        == "abXXXXX"
    )
    stopped = create(**forced, stop="XXX")
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("ignore_eos", "tokens", "reason"), [(False, 1, "stop"), (True, 4, "length")]
)
def test_ignore_eos(server, ignore_eos, tokens, reason):
    body = server.post(
        prompt=[1], max_tokens=4, logit_bias={END: 100}, ignore_eos=ignore_eos
    ).json()
    assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (
        tokens,
        reason,
    )


def test_the_running_plan_is_the_one_that_explain_showed(server, tiny):
    arguments = ("--model", tiny(), "--port", 0, "--parallel", 8, "--cache-clear-interval", 64)
    shown = json.loads(launch("explain", "--json", *arguments).stdout)
    running = server.get("/v1/plan").json()
    for part in ("settings", "environment", "budget", "model"):
        assert running[part] == shown[part]
    measured = {line["name"] for line in running["ledger"] if line.get("measured_bytes")}
    assert measured == {"runtime overhead", "weights", "prefill activations"}
    assert "cache cleared every 64 steps" in server.log


def test_models_metrics_and_the_log(server, tiny):
    assert Model.model_validate(server.get("/v1/models").json()["data"][0]).id == str(tiny())
    before = (
        server.metric("completion_tokens_total"),
        server.metric("time_to_first_token_seconds_count"),
    )
    answer = server.post(
        prompt="a secret plan", max_tokens=70, ignore_eos=True, model="owner/other"
    )
    assert answer.json()["model"] == str(tiny())
    eventually(lambda: server.metric("completion_tokens_total") == before[0] + 70)
    assert server.metric("time_to_first_token_seconds_count") == before[1] + 1
    eventually(lambda: server.metric("reserved_bytes") == server.metric("running_requests") == 0)
    assert server.metric("cache_clears_total") >= 1
    assert (
        0
        < server.metric("mlx_active_bytes")
        < server.metric("footprint_bytes")
        < server.metric("budget_bytes")
    )
    assert server.log.count("prompt=13 completion=70") == 1
    assert "secret" not in server.log


def test_256_simultaneous_clients_are_all_served(server):
    client = Client(server.url)
    bodies = [client.body(BenchRequest(8, 3), str(number)) for number in range(256)]
    with ThreadPoolExecutor(256) as pool:
        assert [(s.outcome, s.tokens) for s in pool.map(client.complete, bodies)] == [
            ("ok", 3)
        ] * 256


def test_the_client_example(server):
    command = [sys.executable, ROOT / "examples/openai_client.py", f"{server.url}/v1"]
    assert subprocess.run(command, capture_output=True, check=True).stdout.endswith(b" tokens\n")


def test_repeated_prompts_get_their_own_random_numbers(server):
    choices = server.post(prompt=["a"] * 3, temperature=2, max_tokens=12, ignore_eos=True).json()[
        "choices"
    ]
    assert len({choice["text"] for choice in choices}) == 3


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.long
def test_echo_with_logprobs_scores_the_prompt(server, tiny, max_tokens):
    import mlx.core as mx
    from mlx_lm.utils import load_model

    text = "né " * 700  # more than one chunk
    tokens = server.post("/tokenize", prompt=text).json()["tokens"]
    logits = load_model(tiny())[0](mx.array([tokens]))[0, :-1]
    scores = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
    options = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "ignore_eos": True}
    body = server.post(prompt=[tokens, tokens[:1]], **options).json()
    long, short = (choice["logprobs"] for choice in body["choices"])
    assert [len(logprobs["tokens"]) for logprobs in (long, short)] == [
        2800 + max_tokens,
        1 + max_tokens,
    ]
    assert (long["token_logprobs"][0], long["top_logprobs"][0]) == (None, None)
    reference = scores[mx.arange(2799), mx.array(tokens[1:])].tolist()
    assert long["token_logprobs"][1:2800] == pytest.approx(reference, abs=1e-3)
    best = [max(top.values()) for top in long["top_logprobs"][1:2800]]
    assert best == pytest.approx(scores.max(axis=-1).tolist(), abs=1e-3)
    assert long["text_offset"][2799:] == [2099, 2100][: 1 + max_tokens]
    assert body["choices"][0]["text"].startswith(text)
    assert body["usage"]["completion_tokens"] == 2 * max_tokens


def test_a_seed_of_minus_one_is_random(server):
    def text(seed):
        options = {"temperature": 2, "max_tokens": 12, "ignore_eos": True}
        return server.post(prompt="a", seed=seed, **options).json()["choices"][0]["text"]

    assert text(-1) != text(-1)
    assert text(-2) == text(-2)


def test_max_tokens_is_a_ceiling(server):
    body = server.post(prompt=[1] * 4090, max_tokens=32_000, ignore_eos=True).json()
    assert (body["usage"]["total_tokens"], body["choices"][0]["finish_reason"]) == (4096, "length")
    assert server.get("/v1/models").json()["data"][0]["context_length"] == 4096


def test_stop_token_ids(server):
    body = server.post(prompt="a", logit_bias={55: 100}, stop_token_ids=[55], max_tokens=5).json()
    assert (body["usage"]["completion_tokens"], body["choices"][0]["finish_reason"]) == (1, "stop")


def test_120_prompts_of_1500_ids(server):
    body = server.post(prompt=[[7] * 1499 + [last] for last in range(120)], max_tokens=1).json()
    assert (len(body["choices"]), body["usage"]["prompt_tokens"]) == (120, 180_000)


def test_commas_within_a_text_are_not_values(server):
    assert server.post(prompt="a", max_tokens=1, user='\\",[{' * 200_000).status_code == 200


def test_the_tokenizer_routes(server):
    text = "né\n" * 3000 + "<|end|>"  # more than the context holds
    encoded = server.post("/tokenize", prompt=text, add_special_tokens=False).json()
    assert (encoded["count"], encoded["tokens"][-1]) == (12_001, END)
    assert server.post("/detokenize", tokens=encoded["tokens"]).json() == {"prompt": text}
    assert server.post("/detokenize", tokens=[320]).status_code == 400
    assert server.post("/tokenize", prompt=text * 9).status_code == 400
    assert server.get("/tokenizer_info").json()["eos_token"] == "<|end|>"


def test_a_paused_upload_holds_up_nobody(server):
    def body():
        yield b" " * 100_000
        assert server.post(prompt="a", max_tokens=1, padding="x" * 100_000).status_code == 200
        yield b'{"prompt": "a", "max_tokens": 1}'

    assert server.http.post("/v1/completions", content=body()).status_code == 200
