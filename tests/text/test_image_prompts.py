"""Pictures in prompts: through each protocol and chat template, to their spans of tokens."""

from dataclasses import replace
from itertools import pairwise

import pytest

from launcher.memory.image_layouts import GridLayout, Size
from launcher.text.conversation import Conversation, Message
from launcher.text.images import MessageImage
from launcher.text.prompt import BadPrompt, PromptTooLong
from server.api.common.errors import ApiError
from server.api.common.image_parts import ImageParts
from server.api.common.truncation import encode_truncated
from tests.support.bodies import CHAT, MESSAGES, RESPONSES, parse_body
from tests.support.chat import FAMILIES, encode, make_processor
from tests.support.pictures import body_of, tool_step, user

LAYOUT = GridLayout(
    marker="<|image|>",
    around_marker=("<|open|>", "<|close|>"),
    image_token="<|pad|>",
    image_token_id=259,
    cell=8,
    min_pixels=64,
    max_pixels=2**21,
    row_break="<|row|>",
    after="\n",
)
SPECIAL = "<|pad|> <|image|> <|open|> <|close|> <|row|>"
SIZE = Size(24, 16)
SHOWN = f"<|open|>{'<|pad|>' * 3}<|row|>{'<|pad|>' * 3}\n<|close|>"
FILE = b"\x89PNG\r\n\x1a\n"
# It numbers a user's pictures, and takes none in another role.
WITH_PARTS = (
    "{% for message in messages %}<|turn|>{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{{ raise_exception('No images here') if message.role != 'user' else '' }}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}#{{ loop.index }}<|open|><|image|><|close|>{% endif %}{% endfor %}"
    "{% endif %}<|end|>{% endfor %}{{ extra }}<|turn|>assistant:"
)
ROUTES = [CHAT, RESPONSES, MESSAGES]


def mark(number=0):
    return MessageImage(number, SIZE).mark


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    return make_processor(tmp_path_factory.mktemp("parts"), WITH_PARTS, SPECIAL, layout=LAYOUT)


def translate(route, *entries, max_images=9, fault=None):
    body = parse_body(route, **body_of(route, *entries))
    parts = ImageParts(body.contents(), max_images)
    parts.replace([fault or MessageImage(number, SIZE) for number in range(len(parts.sources))])
    return body.conversation()


def test_a_users_pictures_are_the_templates_own_parts(processor):
    conversation = Conversation([Message("user", f"{mark(1)}Same?{mark(0)}")])
    prompt = processor.encode_chat(conversation, 999)
    text = f"<|turn|>user:#1{SHOWN}Same?#3{SHOWN}<|end|><|turn|>assistant:"
    assert list(prompt.tokens) == encode(processor, text)
    assert [span.number for span in prompt.image_spans] == [1, 0]
    for _, offset, length in prompt.image_spans:
        assert processor.decode(prompt.tokens[offset - 1 : offset + length + 2]) == SHOWN
    assert processor.count_chat(conversation) == len(prompt.tokens)
    with pytest.raises(PromptTooLong, match=f"about {len(prompt.tokens)} tokens"):
        processor.encode_chat(conversation, len(prompt.tokens) - 1)


@pytest.mark.parametrize("takes_parts", [False, True])
def test_a_tools_picture_stands_where_the_template_puts_it(tmp_path, takes_parts):
    """The template writes a result's pictures after its text, or else leaves them out."""
    pictures = (
        "{% for part in parts if part.type == 'image' %}<|open|><|image|><|close|>{% endfor %}"
    )
    content = (
        "{% set parts = [{'type': 'text', 'text': message.content}] "
        "if message.content is string else message.content %}"
        "{{ message.role }}\n({{ parts | map(attribute='text', default='') | join }})"
        + (pictures if takes_parts else "")
    )
    hermes = FAMILIES["hermes"]
    template = hermes.template.replace("{{ message.role + '\n' + message.content }}", content)
    processor = make_processor(tmp_path, template, f"{SPECIAL} {hermes.tokens}", layout=LAYOUT)
    conversation = translate(CHAT, user(CHAT, "Look."), *tool_step(CHAT, 0, "Shot:", FILE))
    text = processor.decode(processor.encode_chat(conversation, 999).tokens)
    assert (f"tool\n(Shot:){SHOWN}" if takes_parts else f"tool\n(Shot:{SHOWN})") in text


def test_boundaries_count_image_tokens(processor):
    messages = [Message("system", "Be brief."), Message("user", f"{mark()} and {mark(1)}")]
    prompt = processor.encode_chat(Conversation(messages), 999)
    assert prompt.boundaries[-1] == len(prompt.tokens) - 1
    assert processor.decode(prompt.tokens[: prompt.boundaries[0]]).endswith("<|turn|>user:")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_quoted_placeholder_stays_text(processor, role):
    messages = [Message(role, "<|image|> <|pad|>"), Message("user", mark())]
    prompt = processor.encode_chat(Conversation(messages), 999)
    assert "<|image|> <|pad|>" in processor.decode(prompt.tokens)
    assert prompt.tokens.count(LAYOUT.image_token_id) == LAYOUT.num_tokens(SIZE)
    assert len(prompt.image_spans) == 1


def test_an_image_token_from_a_variable_is_refused(processor):
    conversation = Conversation([Message("user", mark())], variables={"extra": "<|pad|>"})
    with pytest.raises(BadPrompt, match="stands for no image"):
        processor.encode_chat(conversation, 999)


@pytest.mark.parametrize("family", ["hermes", "generic"])
def test_a_loop_of_screenshots_only_grows_even_if_the_template_takes_no_parts(family, tmp_path):
    special = f"{SPECIAL} {FAMILIES[family].tokens}"
    processor = make_processor(tmp_path, FAMILIES[family].template, special, layout=LAYOUT)
    by_route = []
    for route in ROUTES:
        entries = [user(route, FILE, "Fix this.")]
        prompts = []
        for step in range(4):
            prompts.append(processor.encode_chat(translate(route, *entries), 9999))
            entries += tool_step(route, step, "Shot:", FILE)
        for earlier, later in pairwise(prompts):
            assert later.tokens[: len(earlier.tokens)] == earlier.tokens
            assert later.image_spans[:-1] == earlier.image_spans
        assert processor.decode(prompts[-1].tokens).count(f"Shot:{SHOWN}") == 3
        by_route.append(prompts)
    assert by_route[0] == by_route[1] == by_route[2]


@pytest.mark.parametrize("route", ROUTES)
def test_a_picture_right_after_a_result_begins_no_turn(route):
    entries = [user(route, "Look."), *tool_step(route, 0, "See below."), user(route, FILE)]
    assert translate(route, *entries).messages[-1] == Message("user", mark(), reminder=True)


@pytest.mark.parametrize("route", ROUTES)
def test_a_bad_picture_is_refused_only_where_the_user_can_remove_it(route):
    with pytest.raises(ApiError, match=r"^Could not process image: it is cut\.$"):
        translate(route, user(route, FILE), fault="it is cut.")
    entries = [user(route, "Look."), *tool_step(route, 0, FILE)]
    result = translate(route, *entries, fault="it is cut.").messages[-1]
    assert result.content == "[An image was left out: it is cut.]"


def test_past_the_limit_the_oldest_pictures_go_half_of_it_at_a_time():
    entries = [user(CHAT, "Look.")]
    counts = []
    for step in range(9):
        entries += tool_step(CHAT, step, FILE)
        results = translate(CHAT, *entries, max_images=4).messages[2::2]
        is_left_out = ["left out" in result.content for result in results]
        assert is_left_out == sorted(is_left_out, reverse=True)
        counts.append(sum(is_left_out))
    assert counts == [0, 0, 0, 0, 2, 2, 4, 4, 6]
    answer = {"role": "assistant", "content": "Done."}
    newest = translate(CHAT, *entries, answer, user(CHAT, *[FILE] * 4), max_images=4).messages[-1]
    assert newest.content == "".join(map(mark, range(4)))
    with pytest.raises(ApiError, match=r"may have 4 images \(media.max_images\)"):
        translate(CHAT, user(CHAT, *[FILE] * 5), max_images=4)


def test_truncation_counts_pictures_and_drops_them_with_their_messages(processor):
    large = MessageImage(0, Size(160, 80))
    messages = []
    for number in range(3):
        messages += [
            Message("user", large._replace(number=number).mark),
            Message("assistant", "Ok"),
        ]
    conversation = Conversation(messages[:-1])
    prompt = encode_truncated(conversation, processor, 600, 10)
    assert [span.number for span in prompt.image_spans] == [1, 2]
    shorter = replace(conversation, messages=messages[2:-1])
    assert prompt.tokens == processor.encode_chat(shorter, 600).tokens


@pytest.mark.parametrize("kind", ["video_url", "input_audio"])
def test_video_and_audio_are_refused(kind):
    with pytest.raises(ApiError, match=f"Could not process {kind}: .* audio, video"):
        translate(CHAT, user(CHAT, FILE, {"type": kind}))
