"""Inside a tool loop, nothing that an agent appends changes the earlier prompt."""

import random

import pytest

from launcher.engine.protocol.request import Request
from launcher.text.conversation import Call, Conversation, Message, Tool
from tests.support.chat import FAMILIES, make_processor
from tests.support.plans import engine_for, run

TOOLS = [Tool("f", "Finds it.")]
START = [Message("system", "Be brief."), Message("user", "Fix the build.")]


def refusing(condition):
    return f"{{{{ raise_exception('No') if {condition} else '' }}}}"


def reasoning_template(kept, check=""):
    """Return a template that shows a message's reasoning only while `kept` holds of `later`."""
    before = f"{{% set later = messages[loop.index:] %}}{check}<|turn|>{{{{"
    shown = (
        f"('<think>' ~ message.reasoning ~ '</think>' if message.reasoning and ({kept}) else '')"
    )
    template = FAMILIES["hermes"].template.replace("message.content", f"{shown} + message.content")
    return template.replace("<|turn|>{{", before, 1)


NO_USER = "not later | selectattr('role', 'eq', 'user') | list"
NO_ANSWER = "not later | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list"
NO_LATE_SYSTEM = refusing("message.role == 'system' and not loop.first")
TEMPLATES = {
    "drops reasoning at a user": reasoning_template(NO_USER),
    "also refuses a late system": reasoning_template(NO_USER, NO_LATE_SYSTEM),
    "drops it at a system too": reasoning_template(
        "not later | selectattr('role', 'in', ['user', 'system']) | list"
    ),
    "drops it at an answer": reasoning_template(
        NO_ANSWER, refusing("message.tool_calls and message.content")
    ),
    "drops it only on request": reasoning_template(
        f"keep is not false or {NO_USER}", NO_LATE_SYSTEM
    ),
}


def step(number, text=""):
    call = Call(f"call{number:05}", "f", "{}")
    return [
        Message("assistant", text, f"Thought {number}.", [call]),
        Message("tool", f"Result {number}.", call_id=call.id),
    ]


def growing_loop(seed):
    """Yield each request of a loop in which an agent appends things at random."""
    rng = random.Random(seed)
    messages = list(START)
    for number in range(4):
        messages += step(number, rng.choice(["", f"Looking {number}."]))
        yield list(messages)
        for count in range(rng.randrange(4)):
            text = f"Note {number}-{count}."
            reminders = [
                Message("system", text),
                Message("user", text, reminder=True),
                Message("user", f"<system-reminder>{text}</system-reminder>"),
            ]
            messages.append(rng.choice(reminders))
            yield list(messages)


def prompt_text(processor, messages, **options):
    return processor.decode(
        processor.encode_chat(Conversation(messages, TOOLS, **options), 10**5).tokens
    )


def check_loop_keeps_its_prompt(processor, seed, **options):
    earlier = ""
    for messages in growing_loop(seed):
        text = prompt_text(processor, messages, **options)
        assert text.startswith(earlier)
        before, newest, _ = text.partition(messages[-1].content)
        assert newest
        earlier = before + newest


@pytest.mark.parametrize("name", [*FAMILIES, *TEMPLATES])
def test_nothing_that_an_agent_appends_changes_the_earlier_prompt(family, tmp_path, name):
    processor = family(name) if name in FAMILIES else make_processor(tmp_path, TEMPLATES[name])
    for seed in range(4):
        check_loop_keeps_its_prompt(processor, seed, variables={"keep": False} if seed % 2 else {})


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_result_without_its_call_keeps_the_loops_reasoning(tmp_path, name):
    messages = [*START, *step(0, "Looking."), Message("tool", "Stray.", call_id="lost")]
    text = prompt_text(make_processor(tmp_path, TEMPLATES[name]), messages)
    assert "Thought 0." in text and "Looking." in text and "Stray." in text


def test_a_reminder_keeps_its_role_where_the_template_allows(family, tmp_path):
    messages = [*START, *step(0), Message("system", "Note.")]
    processor = make_processor(tmp_path, TEMPLATES["drops reasoning at a user"])
    assert "<|turn|>system\nNote." in prompt_text(processor, messages)
    messages[-1] = Message("user", "Note.", reminder=True)
    assert "<|turn|>user\nNote." in prompt_text(family("hermes"), messages)


def test_the_users_own_message_still_begins_a_turn(tmp_path):
    processor = make_processor(tmp_path, TEMPLATES["also refuses a late system"])
    text = prompt_text(processor, [*START, *step(0), Message("user", "Stop.")])
    assert "<|turn|>user\nStop." in text and "Thought 0." not in text


@pytest.mark.parametrize("keeps_reminders", [True, False])
def test_a_hybrid_model_reuses_its_state_across_reminders(tiny, tmp_path, keeps_reminders):
    processor = make_processor(tmp_path, TEMPLATES["also refuses a late system"])
    engine = engine_for(tiny("hybrid"))
    history = list(START)
    requests = []
    for number in range(3):
        history += step(number)
        reminded = [*history, Message("system", "Keep your list of tasks up to date.")]
        requests += [list(history), reminded] if keeps_reminders else [reminded]
        history = list(reminded if keeps_reminders else history)
    reusable = 0
    for number, messages in enumerate(requests):
        prompt = processor.encode_chat(Conversation(messages, TOOLS), 999)
        request = Request(number, prompt.tokens, 1, boundaries=prompt.boundaries)
        assert run(engine, [request])[number][0].cached_tokens >= reusable
        text = processor.decode(prompt.tokens)
        up_to_result = text[: text.rindex("Result")]
        reusable = len(processor.encode(up_to_result, 999, special=False)) // 16 * 16
