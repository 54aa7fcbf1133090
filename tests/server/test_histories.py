"""A history that a client can send once can be sent again, and its text reaches the model."""

import base64
import json

import pytest
from anthropic.types import MessageParam
from anthropic.types.beta import BetaMessageParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam

from launcher.text.conversation import Message
from server.api.common.errors import ApiError
from server.api.common.media import MediaFilter
from tests.support.bodies import CHAT, HELLO, MESSAGES, RESPONSES, parse_body
from tests.support.chat import FAMILIES, make_processor
from tests.support.sdk_samples import PAYLOAD, WORDS, samples

LEFT_OUT = "was left out here"
URL = f"data:image/png;base64,{PAYLOAD}"
ANSWER = {"role": "assistant", "content": "Yes."}
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": URL}},
    RESPONSES: {"type": "input_image", "image_url": URL},
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": PAYLOAD}},
}
BILLING = "x-anthropic-billing-header: cc_version=2.1.0.abc; cc_entrypoint=cli; cch=0a1b2;"


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("processor"), FAMILIES["hermes"].template)


def history(route, *entries):
    return {"input" if route == RESPONSES else "messages": list(entries)}


def translate(route, *entries, **fields):
    return parse_body(route, **history(route, *entries), **fields).conversation()


def user(*parts):
    return {"role": "user", "content": list(parts)}


def text(route, words):
    return {"type": "input_text" if route == RESPONSES else "text", "text": words}


def exchange(route, content="Done."):
    """Return a call and its result."""
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "c", "output": content}]
    if route == MESSAGES:
        call = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": content}
        return [{"role": "assistant", "content": [call]}, user(result)]
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": content}
    return [{"role": "assistant", "tool_calls": [call]}, result]


def holds_text(value):
    """Whether a sample has a text of its own, outside annotations of other text."""
    if isinstance(value, list):
        return any(map(holds_text, value))
    if not isinstance(value, dict) or value.get("file_type") in ("image", "pdf"):
        return False
    names = ("text", "content", "output", "stdout", "logs", "snippet", "diff", "code")
    return any(value.get(name) == WORDS for name in names) or any(map(holds_text, value.values()))


@pytest.mark.parametrize(
    ("route", "kind", "min_entries"),
    [
        (CHAT, ChatCompletionMessageParam, 20),
        (RESPONSES, ResponseInputItemParam, 200),
        (MESSAGES, MessageParam, 100),
        (MESSAGES, BetaMessageParam, 100),
    ],
    ids=["chat", "responses", "messages", "beta"],
)
def test_whatever_an_sdk_allows_in_a_history_is_served(processor, route, kind, min_entries):
    entries = samples(kind)
    assert len(entries) >= min_entries
    prompts = {}
    for entry in entries:
        if entry.keys() <= {"id", "type"} and entry.get("type") in (None, "item_reference"):
            continue  # it refers to what we never stored
        body = history(route, *HELLO, entry, ANSWER, *HELLO)
        translated = parse_body(route, **body).conversation()
        if (key := repr(translated)) not in prompts:
            prompts[key] = processor.decode(processor.encode_chat(translated, 10**5).tokens)
        prompt = prompts[key]
        assert PAYLOAD[:40] not in prompt, entry
        is_shown = entry.get("type") != "reasoning" and entry.get("clear_at") != "next_user_message"
        assert WORDS in prompt or not (is_shown and holds_text(entry)), entry
        if "base64" in json.dumps(entry) and "tools" not in entry:
            assert LEFT_OUT in prompt, entry
        filtered = json.loads(MediaFilter().feed(json.dumps(body).encode()))
        assert parse_body(route, **filtered).conversation() == translated, entry


@pytest.mark.parametrize("route", IMAGES)
def test_an_image_in_the_newest_result_becomes_a_line(route):
    parts = [text(route, "A chart."), IMAGES[route]]
    result = translate(route, *HELLO, *exchange(route, parts)).messages[-1]
    assert (result.role, result.call_id) == ("tool", "c")
    assert result.content.startswith("A chart.\n")
    assert result.content.endswith(
        "[An image was left out here, because this model can read only text.]"
    )


@pytest.mark.parametrize("route", IMAGES)
def test_images_that_an_agent_adds_after_a_result_begin_no_turn(route):
    added = user(text(route, "From the tool:"), IMAGES[route])
    messages = translate(route, *HELLO, *exchange(route), added, added).messages
    assert [(message.reminder, LEFT_OUT in message.content) for message in messages[-2:]] == [
        (True, True)
    ] * 2


@pytest.mark.parametrize("route", IMAGES)
def test_only_the_users_newest_attachment_is_refused(route):
    attached = user(text(route, "See this."), IMAGES[route])
    reminder = {"role": "system", "content": "Be brief."}
    for entries in ([attached], [attached, reminder], [*HELLO, *exchange(route), ANSWER, attached]):
        with pytest.raises(ApiError, match="newest message holds images"):
            translate(route, *entries)
    for later in (HELLO, [ANSWER, *HELLO], exchange(route)):
        assert LEFT_OUT in translate(route, attached, *later).messages[0].content


def test_a_partial_reply_does_not_make_an_attachment_old():
    with pytest.raises(ApiError, match="newest message holds images"):
        translate(MESSAGES, user(IMAGES[MESSAGES]), ANSWER)


@pytest.mark.parametrize(
    ("route", "part"),
    [
        (MESSAGES, {"type": "document", "source": {"type": "text", "data": "né\nx"}}),
        (MESSAGES, {"type": "search_result", "content": [{"type": "text", "text": "né\nx"}]}),
        (
            RESPONSES,
            {
                "type": "input_file",
                "file_data": "data:text/plain;base64,"
                + base64.b64encode("né\nx".encode()).decode(),
            },
        ),
    ],
)
def test_an_attachment_made_of_text_is_read(route, part):
    assert translate(route, user(part)).messages[0].content.endswith("né\nx")


def test_what_a_hosted_tool_found_is_a_result_and_never_the_assistants_text():
    search_result = {
        "type": "web_search_result",
        "title": "Rivers",
        "url": "u",
        "encrypted_content": "e",
    }
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "nile"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [search_result]},
    ]
    search = {
        "type": "web_search_call",
        "id": "s",
        "action": {"type": "search", "query": "nile"},
        "results": [{"type": "text_result", "title": "Rivers"}],
    }
    for route, entry in ((MESSAGES, {"role": "assistant", "content": blocks}), (RESPONSES, search)):
        _, answer, result, _ = translate(route, *HELLO, entry, *HELLO).messages
        (call,) = answer.calls
        assert (answer.content, call.name, "nile" in call.arguments) == ("", "web_search", True)
        assert (result.role, result.call_id, "Rivers" in result.content) == ("tool", "s", True)


@pytest.mark.parametrize(
    "system",
    [
        [text(MESSAGES, BILLING), text(MESSAGES, "Be brief.")],
        [text(MESSAGES, "Be brief."), text(MESSAGES, "x-anthropic-billing-header: a new form")],
        f"{BILLING}\nBe brief.",
        f"{BILLING}Be brief.",
    ],
)
def test_the_billing_header_is_left_out(system):
    expected = [Message("system", "Be brief."), Message("user", "Hi")]
    assert translate(MESSAGES, *HELLO, system=system).messages == expected
    for route in IMAGES:
        assert translate(route, {"role": "system", "content": system}, *HELLO).messages == expected


def test_a_user_may_quote_the_billing_header():
    assert translate(MESSAGES, user(text(MESSAGES, BILLING))).messages[0].content == BILLING


def test_a_moving_cache_mark_changes_no_text():
    part = {"type": "search_result", "title": "T", "content": [text(MESSAGES, "x")]}
    marked = part | {"cache_control": {"type": "ephemeral"}}
    assert translate(MESSAGES, user(marked)) == translate(MESSAGES, user(part))


def test_a_system_message_is_cleared_by_the_users_next_turn_but_not_inside_a_loop():
    notice = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    loop = [*HELLO, notice, *exchange(MESSAGES)]
    assert Message("system", "Hurry.") in translate(MESSAGES, *loop).messages
    assert Message("system", "Hurry.") not in translate(MESSAGES, *loop, ANSWER, *HELLO).messages


@pytest.mark.parametrize(("kind", "words"), [("image", "image"), ("document", "PDF")])
def test_a_refusal_has_the_words_on_which_claude_code_takes_an_attachment_back(kind, words):
    with pytest.raises(ApiError, match=f"^Could not process {words}"):
        translate(MESSAGES, user(IMAGES[MESSAGES] | {"type": kind}))


@pytest.mark.parametrize(
    "output", [{"id": 42, "type": "invoice", "audio": "stereo"}, [{"type": "file", "path": "a.py"}]]
)
def test_a_functions_output_that_is_plain_data_is_kept_whole(output):
    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": output}
    conversation = translate(RESPONSES, user(text(RESPONSES, "hi")), call, result)
    assert json.loads(conversation.messages[-1].content) == output
