import json
import shutil
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.text.conversation import Conversation, Message, Tool
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt, PromptTooLong
from tests.support import chat
from tests.support.models import END
from tests.support.plans import plan_for

TOOLS = [Tool("f")]
HELLO = [Message("user", "hi")]


@pytest.fixture(scope="module")
def processor(tiny):
    return Processor(tiny(), replace(plan_for(tiny()).fit.model_spec, batches=False), False)


def read(processor, text, prompt=None, **options):
    prompt = prompt or processor.encode_chat(Conversation(HELLO, TOOLS), 999)
    return chat.read(processor, prompt, text, **options)


@given(
    st.text("ab é🙂語\n", max_size=20),
    st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=1),
)
def test_characters_and_stop_strings_that_span_tokens_come_out_whole(processor, text, stop):
    content, *_ = read(processor, text, processor.encode_text("x", 99), stop=stop)
    assert content == (text.partition(stop[0])[0] if stop else text)


def test_reasoning_is_kept_apart(processor):
    assert read(processor, "<think>\nhm</think>\n\nYes <b>") == ("Yes <b>", "hm", [], "stop")
    opened = processor.encode_chat(Conversation(HELLO, variables={"lead": "<think>\n"}), 999)
    assert read(processor, "hm</think>Yes", opened) == ("Yes", "hm", [], "stop")


def test_a_stop_string_ends_only_content_unless_it_is_a_marker(processor):
    text = "<think>a\nb</think>\n\nYes\nNo"
    assert read(processor, text, stop=["\n"]) == ("Yes", "a\nb", [], "stop")
    assert read(processor, text, stop=["</think>"]) == ("", "a\nb", [], "stop")
    call = '<tool_call>{"name": "f", "arguments": {"x": "ab"}}</tool_call>'
    assert read(processor, f"a{call}", stop=["ab"]) == ("a", "", [("f", {"x": "ab"})], "tool_calls")


def test_a_stop_string_may_begin_with_a_special_token(processor):
    for prompt in (None, processor.encode_text("x", 99)):
        text = "a<|turn|>usb<|turn|>user c"
        assert read(processor, text, prompt, stop=["<|turn|>user"]) == ("ausb", "", [], "stop")


def test_a_quoted_marker_stays_text(processor):
    text = "Write `<think>`, then `</think>`."
    assert read(processor, text) == (text, "", [], "stop")
    assert read(processor, f"<think>hm</think>{text}") == (text, "hm", [], "stop")


def test_a_text_that_begins_with_bos_gets_no_second(tmp_path):
    processor = chat.make_processor(tmp_path, "", adds_bos=True)
    for text in ("hi", "<s>hi"):
        assert processor.decode(processor.encode_text(text, 99).tokens) == "<s>hi"


def test_a_chat_of_any_length_is_counted(processor):
    for text in ("hi", "word " * 30_000):
        conversation = Conversation([Message("user", text)])
        assert processor.count_chat(conversation) == len(
            processor.encode_chat(conversation, 10**6).tokens
        )


def test_a_tokens_bytes_may_be_part_of_a_character(processor):
    assert (
        b"".join(map(processor.token_bytes, processor.tokenizer.encode(" é🙂"))) == " é🙂".encode()
    )


def test_a_huge_prompt_is_refused_after_its_first_pieces(processor):
    with pytest.raises(PromptTooLong, match="about 3000000 tokens"):
        processor.encode_text("word " * 600_000, 4096)


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "max_length"])
def test_a_client_cannot_replace_the_template(processor, name):
    with pytest.raises(BadPrompt, match="may not set"):
        processor.encode_chat(Conversation(HELLO, variables={name: "x"}), 999)


def test_the_generation_config_adds_stop_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    assert Processor(folder, plan_for(tiny()).fit.model_spec, False).stop_tokens == {3, 4, END}
