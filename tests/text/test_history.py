from dataclasses import replace

import pytest

from launcher.engine.protocol.request import Request
from launcher.text.conversation import Call, Conversation, Message, NamedTool, Tool
from launcher.text.processor import Processor
from launcher.text.prompt import BadPrompt
from launcher.text.tokens import common_prefix
from tests.support.chat import FAMILIES, make_processor, read
from tests.support.plans import engine_for, plan_for, run

TOOLS = [Tool("f", "Finds it.")]
HELLO = Message("user", "hi")
TURN = "<|turn|>{{ m.role }}:{{ m.content }}<|end|>"
ASK = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"


def each(body):
    return "{% for m in messages %}" + body + "{% endfor %}" + ASK


def refuse(condition):
    return f"{{{{ raise_exception('No') if {condition} else '' }}}}"


PICKY = {
    "raises on a late system message": each(refuse("m.role == 'system' and not loop.first") + TURN),
    "skips it": each("{% if m.role != 'system' or loop.first %}" + TURN + "{% endif %}"),
    "takes turns": each(refuse("m.role != loop.cycle('user', 'assistant')") + TURN),
    "skips results": each("{% if m.role != 'tool' %}" + TURN + "{% endif %}"),
    "fails on tools": refuse("tools") + each(TURN),
    "needs a result's call": FAMILIES["hermes"].template.replace(
        "<|turn|>{{", refuse("message.role == 'tool' and not loop.previtem.tool_calls") + "{{", 1
    ),
    "refuses a user after a result": FAMILIES["hermes"]
    .template.replace(
        "<|turn|>{{", refuse("message.role == 'user' and loop.previtem.role == 'tool'") + "{{", 1
    )
    .replace("and loop.previtem.role", "and not loop.first and loop.previtem.role"),
}
CUT_OFF = Call("call_abc123456789", "f", '{"a": "#6')
WHOLE = Call("b", "f", '{"a": "#7"}')
ODD = [
    Message("system", "#0"),
    Message("system", "#1"),
    Message("assistant", "#2"),
    Message("user", "#3"),
    Message("user", "#4"),
    Message("assistant", "#5", "thought"),
    Message("assistant", calls=[CUT_OFF, WHOLE]),
    Message("system", "#8"),
    Message("tool", "#9", call_id=WHOLE.id),
    Message("tool", "", call_id=CUT_OFF.id),
    Message("tool", "#A", call_id="lost"),
    Message("assistant", "#B", calls=[]),
    Message("system", "#C"),
    Message("user", "#D"),
]


def text_of(processor, *messages, **options):
    return processor.decode(processor.encode_chat(Conversation(messages, **options), 10**5).tokens)


@pytest.mark.parametrize("name", [*FAMILIES, *PICKY])
def test_every_message_and_tool_reaches_the_prompt(family, tmp_path, name):
    processor = family(name) if name in FAMILIES else make_processor(tmp_path, PICKY[name])
    text = text_of(processor, *ODD, tools=TOOLS)
    assert [text.count(f"#{mark}") for mark in "0123456789ABCD"] == [1] * 14
    assert text.index("#B") < text.index("#C") < text.index("#D")
    assert text.count("Finds it.") == 1


def test_a_template_that_fails_on_a_schema_gets_the_tools_as_text(tmp_path):
    template = refuse("tools and 'anyOf' in tools[0].function.parameters")
    processor = make_processor(tmp_path, template + FAMILIES["glm"].template)
    text = text_of(processor, HELLO, tools=[Tool("f", "Finds it.", {"anyOf": [{}]})])
    assert "Finds it." in text and "<arg_key>argument_name</arg_key>" in text


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_reaches_the_template_under_each_name(tmp_path, key):
    processor = make_processor(tmp_path, each(f"{{{{ m.{key} }}}}{TURN}"))
    assert "Hmm." in text_of(processor, HELLO, Message("assistant", "Yes", "Hmm."), HELLO)


def test_results_follow_the_order_of_their_calls(family):
    calls = Message("assistant", calls=[Call("a", "f", "{}"), Call("b", "f", "{}")])
    results = [Message("tool", "second", call_id="b"), Message("tool", "first", call_id="a")]
    for name in ("hermes", "llama", "generic"):
        text = text_of(family(name), HELLO, calls, *results, tools=TOOLS)
        assert text.index("first") < text.index("second")


@pytest.mark.parametrize(
    ("switch", "options", "ending"),
    [
        ("{{ enable_thinking }}", {"effort": "none"}, "False"),
        ("{{ enable_thinking }}", {"thinking": False, "effort": "high"}, "False"),
        ("{{ enable_thinking }}", {}, "True"),
        ("{{ thinking | default(false) }}", {"thinking": True}, "True"),
        ("{{ reasoning_effort | default('none') }}", {"thinking": True}, "high"),
        ("{{ {'none': 0, 'high': 1}[reasoning_effort or 'none'] + 0 }}", {"effort": "low"}, "1"),
        ("<think>", {"thinking": False}, "<think></think>"),
    ],
)
def test_the_templates_own_switch_for_thinking_is_set(tmp_path, switch, options, ending):
    processor = make_processor(tmp_path, each(TURN) + switch)
    assert text_of(processor, HELLO, **options).endswith(f"assistant:{ending}")


def test_a_partial_reply_is_continued(tmp_path):
    processor = make_processor(
        tmp_path, each(TURN.replace("content", "content | trim")) + "<think>"
    )

    def continued(begun, rest):
        chat = Conversation([HELLO, Message("assistant", begun)], continue_last=True)
        prompt = processor.encode_chat(chat, 999)
        assert processor.decode(prompt.tokens).endswith(f"assistant:{begun}")
        return read(processor, prompt, rest)[:2]

    assert continued("Once ", "\nupon <think>") == ("\nupon <think>", "")
    assert continued("<think>Hm", "m</think>Yes") == ("Yes", "m")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"tool_choice": NamedTool("g"), "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"continue_last": True}, "messages"),
    ],
)
def test_a_request_that_contradicts_itself_is_refused(family, options, field):
    with pytest.raises(BadPrompt) as refusal:
        text_of(family("hermes"), HELLO, **options)
    assert refusal.value.field == field


def test_later_prompts_find_a_boundary_where_they_part(tmp_path):
    """This template shows reasoning only after the user's last message."""
    last_user = "messages[loop.index:] | selectattr('role', 'eq', 'user') | list"
    shown = f"('' if message.role != 'assistant' or {last_user} else "
    shown += "'<think>' ~ message.reasoning ~ '</think>') + message.content"
    template = FAMILIES["hermes"].template.replace("message.content", shown)
    processor = make_processor(tmp_path, template.replace("{{ lead }}", "<think>"))
    system = Message("system", "Be brief. " * 40)
    task = Message("user", "Fix the build. " * 40)
    call = Message("assistant", reasoning="Look first.", calls=[Call("a", "f", "{}")])
    step = [call, Message("tool", "A long log. " * 30, call_id="a")]

    def prompt(*messages):
        return processor.encode_chat(Conversation([system, *messages], TOOLS), 10**5)

    now = prompt(task, *step)
    later = [
        prompt(Message("user", "Other work.")),
        prompt(task, *step, Message("assistant", "Done."), HELLO),
        prompt(task, *step, replace(call, reasoning=""), step[1]),
    ]
    shared = [
        min(common_prefix(now.tokens, later_prompt.tokens), len(now.tokens) - 1)
        for later_prompt in later
    ]
    assert now.boundaries == tuple(shared)
    assert prompt(task).boundaries == tuple(shared[:2])


def test_an_agents_next_turn_reuses_a_hybrid_models_state(tiny):
    folder = tiny("hybrid")
    processor = Processor(folder, plan_for(folder).fit.model_spec, False)
    engine = engine_for(folder)
    messages = [Message("system", "Be brief."), HELLO]
    shared = 0
    for turn in range(3):
        prompt = processor.encode_chat(
            Conversation(messages, TOOLS, variables={"lead": "<think>"}), 999
        )
        request = Request(turn, prompt.tokens, 4, boundaries=prompt.boundaries)
        assert run(engine, [request])[turn][0].cached_tokens == shared // 16 * 16
        shared = len(prompt.tokens) - 1  # the history will not have the reasoning's marker
        call = Call(str(turn), "f", "{}")
        messages += [Message("assistant", calls=[call]), Message("tool", "ok", call_id=call.id)]
