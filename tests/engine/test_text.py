import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.engine.protocol.request import Sampling
from launcher.text.answer import Answer
from launcher.text.codec import BadPrompt, Codec, PromptTooLong
from launcher.text.conversation import Conversation, Message, Tool
from launcher.text.events import gather
from tests.support.models import END
from tests.support.plans import plan_for

TOOLS = [Tool("f")]
HELLO = [Message("user", "hi")]


@pytest.fixture(scope="module")
def codec(tiny):
    return Codec(tiny(), replace(plan_for(tiny()).fit.shape, batches=False), False)


def read(codec, text, prompt=None, **options):
    answer = Answer(codec, prompt or codec.encode_chat(Conversation(HELLO, TOOLS), 999), **options)
    deltas = []
    for token in [*codec.tokenizer.encode(text), END]:
        if not answer.finish:
            deltas.append(gather(answer.feed(token, "stop" if token == END else None)))
    calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.calls]
    return (
        "".join(d.content for d in deltas),
        "".join(d.reasoning for d in deltas),
        calls,
        answer.finish,
    )


@given(
    st.text("ab é🙂語\n", max_size=20),
    st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=1),
)
def test_characters_and_stop_strings_that_span_tokens_come_out_whole(codec, text, stop):
    content, *_ = read(codec, text, codec.encode_text("x", 99), stop=stop)
    assert content == (text.partition(stop[0])[0] if stop else text)


def test_reasoning_is_kept_apart(codec):
    assert read(codec, "<think>\nhm</think>\n\nYes <b>") == ("Yes <b>", "hm", [], "stop")
    opened = codec.encode_chat(Conversation(HELLO, variables={"lead": "<think>\n"}), 999)
    assert read(codec, "hm</think>Yes", opened) == ("Yes", "hm", [], "stop")


def test_tool_calls(codec):
    call = '<tool_call>{"name": "f", "arguments": {"x": "é"}}</tool_call>'
    assert read(codec, f"On it.{call}\n{call}") == (
        "On it.",
        "",
        [("f", {"x": "é"})] * 2,
        "tool_calls",
    )
    single = codec.encode_chat(Conversation(HELLO, TOOLS, parallel_calls=False), 999)
    assert read(codec, call * 2, single) == ("", "", [("f", {"x": "é"})], "tool_calls")
    broken = "<tool_call>{oops</tool_call>"
    assert read(codec, broken) == (broken, "", [], "stop")
    assert read(codec, call, codec.encode_chat(Conversation(HELLO), 999)) == (call, "", [], "stop")


def test_a_stop_string_ends_only_content_unless_it_is_a_marker(codec):
    text = "<think>a\nb</think>\n\nYes\nNo"
    assert read(codec, text, stop=["\n"]) == ("Yes", "a\nb", [], "stop")
    assert read(codec, text, stop=["</think>"]) == ("", "a\nb", [], "stop")
    call = '<tool_call>{"name": "f", "arguments": {"x": "ab"}}</tool_call>'
    assert read(codec, f"a{call}", stop=["ab"]) == ("a", "", [("f", {"x": "ab"})], "tool_calls")


def test_a_tokens_bytes_may_be_part_of_a_character(codec):
    assert b"".join(map(codec.token_bytes, codec.tokenizer.encode(" é🙂"))) == " é🙂".encode()


def test_snapshots_fall_after_the_system_prompt_and_before_the_answer(codec):
    prompt = codec.encode_chat(Conversation([Message("system", "Be brief."), *HELLO]), 999)
    system, chat = (codec.decode(prompt.tokens[:at]) for at in prompt.boundaries)
    assert system == "<|turn|>system\nBe brief.<|end|><|turn|>user\n"
    assert chat == f"{system}hi<|end|>"


def test_a_huge_prompt_is_refused_after_its_first_pieces(codec):
    with pytest.raises(PromptTooLong, match="about 3000000 tokens"):
        codec.encode_text("word " * 600_000, 4096)


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "max_length"])
def test_a_client_cannot_replace_the_template(codec, name):
    with pytest.raises(BadPrompt, match="may not set"):
        codec.encode_chat(Conversation(HELLO, variables={name: "x"}), 999)


def test_sampling_defaults_come_from_the_model(tiny, tmp_path, codec):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    generation = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [3, 4]}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    own = Codec(folder, plan_for(tiny()).fit.shape, False)
    sampling = Sampling.over(own.sampling_defaults, temperature=None, top_k=-1, top_p=0.5)
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.6, 0, 0.5)
    assert own.stop_tokens == {3, 4, END}
    assert Sampling.over(codec.sampling_defaults).temperature == 0
