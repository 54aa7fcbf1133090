import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from launcher.tuning.client import Client
from launcher.tuning.workloads import Ask
from tests.support.commands import ROOT, eventually, launch, serving
from tests.support.models import END, write_parrot

HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
CHAT = {"model": "any", "messages": HELLO, "max_completion_tokens": 12}


def events(response):
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    assert lines.pop() == "[DONE]"
    return list(map(json.loads, lines))


def test_streamed_and_whole_chats_agree_and_match_the_clients_types(server):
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
        ChatCompletionChunk.model_validate(each, strict=True) for each in events(streamed)
    ]
    assert (last.choices, last.usage.completion_tokens, whole.usage.completion_tokens) == (
        [],
        24,
        24,
    )
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [each.finish_reason for each in own] == [None] * 11 + ["length"]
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
    other = server.post(
        "/v1/chat/completions", messages=messages, max_tokens=12, unheard_of=1, **nulls
    )
    assert other.json()["choices"][0]["message"]["content"] == plain.choices[0].message.content


def test_completions(server):
    body = server.post(prompt=["ab", "cd"], max_tokens=5, logprobs=2, ignore_eos=True).json()
    completion = Completion.model_validate(body, strict=True)
    assert [len(choice.logprobs.tokens) for choice in completion.choices] == [5, 5]
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (4, 14)
    create = server.openai.completions.create
    forced = {"model": "any", "prompt": "ab", "logit_bias": {"55": 100}, "max_tokens": 5}
    assert "".join(c.choices[0].text for c in create(**forced, stream=True, echo=True)) == "abXXXXX"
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


def test_reasoning_tool_calls_and_results(tmp_path):
    pieces = [
        "<think>",
        "Hmm.",
        "</think>",
        "<tool_call>",
        '{"name":"f",',
        '"arguments":{"a":1}}',
        "</tool_call>",
    ]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    with serving(write_parrot(tmp_path, pieces)) as parrot:
        chat = {**CHAT, "tools": tools}
        choice = ChatCompletion.model_validate(
            parrot.post("/v1/chat/completions", **chat).json()
        ).choices[0]
        with parrot.openai.chat.completions.stream(**chat) as stream:
            gathered = stream.get_final_completion().choices[0]
        for each in (choice, gathered):
            (call,) = each.message.tool_calls
            assert (call.function.name, call.function.arguments) == ("f", '{"a": 1}')
            assert (each.finish_reason, each.message.reasoning_content) == ("tool_calls", "Hmm.")
            assert not each.message.content
        result = {"role": "tool", "tool_call_id": call.id, "content": "42"}
        later = {**chat, "messages": [*HELLO, choice.message, result], "tool_choice": "none"}
        assert parrot.openai.chat.completions.create(**later).choices[0].finish_reason == "stop"


def test_every_setting_read_back_equals_explain(server, tiny):
    arguments = ("--model", tiny(), "--port", 0, "--parallel", 8, "--cache-clear-interval", 64)
    shown, running = (
        json.loads(launch("explain", "--json", *arguments).stdout),
        server.get("/v1/plan").json(),
    )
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
    bodies = [client.body(Ask(8, 3), str(number)) for number in range(256)]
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


def test_a_paused_upload_holds_up_nobody(server):
    def body():
        yield b" " * 100_000
        assert server.post(prompt="a", max_tokens=1, padding="x" * 100_000).status_code == 200
        yield b'{"prompt": "a", "max_tokens": 1}'

    assert server.http.post("/v1/completions", content=body()).status_code == 200
