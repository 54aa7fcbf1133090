"""The template's switches for thinking, and templates that write nothing."""

import pytest

from launcher.text.conversation import Conversation, Message, Tool
from launcher.text.prompt import BadPrompt
from tests.support.chat import make_processor

HELLO = [Message("user", "hi")]
TURNS = "{% for m in messages %}<|turn|>{{ m.content }}<|end|>{% endfor %}"
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


def prompt_text(processor, **options):
    return processor.decode(processor.encode_chat(Conversation(HELLO, **options), 999).tokens)


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        pytest.param(
            "{% set e = reasoning_effort | default('xhigh') %}"
            "{{ e if e in ['low', 'medium', 'xhigh'] else raise_exception('No') }}",
            "low low medium medium xhigh xhigh",
            id="raises on other efforts",
        ),
        pytest.param(
            "{{ (reasoning_effort if reasoning_effort in ['low', 'high'] else 'max') | title }}",
            "Low Low Low High High Max",
            id="takes its highest for other efforts",
        ),
        pytest.param(
            "{{ {'low': 'low', 'medium': 'medium', 'high': 'xhigh', 'xhigh': 'xhigh'}"
            "[reasoning_effort or 'xhigh'] + '' }}",
            "low low medium medium xhigh xhigh",
            id="has an alias for a higher effort",
        ),
        pytest.param(
            "{{ {'low': 'brief', 'high': 'long'}.get(reasoning_effort, 'usual') }}",
            "brief brief usual long long long",
            id="has a default that it does not name",
        ),
        pytest.param(
            "{{ {'none': 'off', 'high': 'on'}[reasoning_effort or 'none'] + '' }}",
            "on on on on on on",
            id="has only off below",
        ),
    ],
)
def test_an_effort_that_the_template_lacks_is_rounded_down(tmp_path, switch, expected):
    processor = make_processor(tmp_path, TURNS + switch)
    endings = [prompt_text(processor, effort=effort).partition("<|end|>")[2] for effort in EFFORTS]
    assert endings == expected.split()


def test_thinking_mode_is_set_where_it_is_the_switch(tmp_path):
    processor = make_processor(tmp_path, TURNS + "{{ thinking_mode | default('adaptive') }}")
    for thinking, mode in ((True, "enabled"), (False, "disabled"), (None, "adaptive")):
        assert prompt_text(processor, thinking=thinking).endswith(mode)


def test_a_template_that_reads_only_parts_gets_the_text(tmp_path):
    parts = "{% for part in m.content %}{{ part.text }}{% endfor %}"
    processor = make_processor(tmp_path, TURNS.replace("{{ m.content }}", parts))
    assert prompt_text(processor) == "<|turn|>hi<|end|>"


@pytest.mark.parametrize("template", ["", " \n\n", "{# to do #}\n"])
def test_an_empty_template_is_named_as_the_cause(tmp_path, template):
    processor = make_processor(tmp_path, template)
    with pytest.raises(BadPrompt, match="chat template is empty"):
        prompt_text(processor)
    with pytest.raises(BadPrompt, match="chat template is empty"):
        processor.count_chat(Conversation(HELLO))
    assert processor.decode(processor.encode_text("hi", 99).tokens) == "hi"


@pytest.mark.parametrize("name", ["hermes", "generic"])
def test_a_deferred_tool_can_be_called_and_leaves_the_prompt_unchanged(family, name):
    tools = [Tool("search")]
    before = family(name).encode_chat(Conversation(HELLO, tools), 999)
    loaded = [*tools, Tool("loaded_later", deferred=True)]
    after = family(name).encode_chat(Conversation(HELLO, loaded, "required"), 999)
    assert after.tokens == before.tokens
    assert "loaded_later" in after.parser_config.tools
