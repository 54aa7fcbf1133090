"""Slips (calls that are not quite in the model's format), and prose that only looks like a call."""

import pytest

from launcher.text.conversation import Tool
from launcher.text.tools.names import ToolNames
from tests.support.newer_families import M3
from tests.support.turns import read_in_any_split

PROPERTIES = {"path": {"type": "string"}, "depth": {"type": "integer"}}
TOOLS = [Tool("list_files", "", {"properties": PROPERTIES}), Tool("save-note")]
CALL = ("list_files", {"path": "src", "depth": 2})

JSON = '{"path": "src", "depth": 2}'
ENVELOPE = '{"name": "list_files", "arguments": ' + JSON + "}"
PATH = "<parameter=path>\nsrc\n</parameter>\n"
DEPTH = "<parameter=depth>\n2\n</parameter>\n"
FUNCTION = f"<function=list_files>\n{PATH}{DEPTH}</function>"
QWEN = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GLM_REST = "<arg_value>src</arg_value><arg_key>depth</arg_key><arg_value>2</arg_value></tool_call>"
GEMMA = '{path:<|"|>src<|"|>,depth:2}<tool_call|>'
INVOKE = (
    '<invoke name="list_files">\n<parameter name="path">src</parameter>\n'
    '<parameter name="depth">2</parameter>\n</invoke>'
)
M3_INVOKE = '@<invoke name="list_files">@<path>src@</path>@<depth>2@</depth>@</invoke>'
DSML = (
    '<@invoke name="list_files">\n<@parameter name="path" string="true">src</@parameter>\n'
    '<@parameter name="depth" string="false">2</@parameter>\n</@invoke>'
).replace("@", "｜DSML｜")
KIMI = "<|tool_call_begin|>ID<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>"
KIMI_SECTION = f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"
DEEPSEEK = f"<｜tool▁call▁begin｜>list_files<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
FENCED = DEEPSEEK.replace(
    f"list_files<｜tool▁sep｜>{JSON}", f"function<｜tool▁sep｜>list_files\n```json\n{JSON}\n```"
)

# These lack their marker or are in another format, so only their place tells them from prose.
UNMARKED = [
    ("qwen-xml", FUNCTION),
    ("qwen-xml", f"<tool_call>\n{ENVELOPE}\n</tool_call>"),
    ("hermes", ENVELOPE),
    ("hermes", f"<tools>\n{ENVELOPE}\n</tools>"),
    ("glm", f"<tool_call>{ENVELOPE}</tool_call>"),
    ("gemma", "call:list_files" + GEMMA),
    ("gemma", "<|tool_call>:list_files" + GEMMA),
    ("gemma", "<|tool_call>list_files" + GEMMA),
    ("minimax", INVOKE),
    ("minimax-m3", M3_INVOKE.replace("@", M3)),
    ("dsml", DSML),
    ("kimi", KIMI.replace("ID", "functions.list_files:0")),
    ("deepseek", DEEPSEEK),
    ("deepseek", f"<｜tool▁calls▁begin｜>{FENCED}<｜tool▁calls▁end｜>"),
    ("deepseek-fenced", FENCED),
    ("mistral", f"[TOOL_CALLS][{ENVELOPE}]"),
    ("mistral-list", f"[TOOL_CALLS]list_files[ARGS]{JSON}"),
    ("llama", ENVELOPE),
    ("llama", f"<function=list_files>{JSON}</function>"),
    ("llama", "[list_files(path='src', depth=2)]"),
]
MISSPELT = [
    ("qwen-xml", FUNCTION + "\n</tool_call>"),
    ("qwen-xml", "<tool_call>\n" + FUNCTION),
    ("qwen-xml", QWEN.replace("src\n</parameter>", "src")),
    ("qwen-xml", QWEN.replace("2\n</parameter>", "2")),
    ("qwen-xml", QWEN.replace(PATH + DEPTH, DEPTH + "<parameter=path>\nsrc\n")),
    ("qwen-xml", QWEN.replace("</parameter>", "</parameter/>")),
    ("qwen-xml", QWEN.replace("</parameter>", "</parameter1>")),
    ("qwen-xml", QWEN.replace("</parameter>", "</parameter")),
    ("qwen-xml", QWEN.replace("list_files", "functions.ListFiles")),
    ("hermes", "<tool_call>\n{" + ENVELOPE + "}\n</tool_call>"),
    ("hermes", "<tool_call>\n" + ENVELOPE + "}\n</tool_call>"),
    ("hermes", f"<tool_call>{ENVELOPE}</tool_call>".replace('"name"', '"function"')),
    ("glm", "<tool_call>list_filespath</arg_key>" + GLM_REST),
    ("glm", "<tool_call>list_files path</arg_key>" + GLM_REST),
    ("glm", "<tool_call>list_files<tool_call>path</arg_key>" + GLM_REST),
    ("glm", "<tool_call>list_files</arg_value><arg_key>path</arg_key>" + GLM_REST),
    ("glm", "<tool_call>list_files<arg_key>path</arg_key>" + GLM_REST.replace("<arg_value>", "")),
    ("gemma", "<|tool_call>call:home:mcp:list_files" + GEMMA),
    ("gemma", '<|tool_call>call:list_files(depth=2, path:<|"|>src<|"|>)<tool_call|>'),
    ("gemma", "<|tool_call>call:list_files{path:src,depth:2}<tool_call|>"),
    ("gemma", "<|tool_call>call:list_files{path: 'src', depth: 2}<tool_call|>"),
    ("minimax", INVOKE + "\n</minimax:tool_call>"),
    ("dsml", f"<｜DSML｜toolcalls>\n{DSML}\n</｜DSML｜tool_calls>"),
    ("dsml", f"<｜DSML｜function_calls>\n{DSML}\n</｜DSML｜function_calls>"),
    ("dsml", "<｜DSML｜tool_calls>" + DSML.replace(' string="false"', "")),
    ("kimi", KIMI_SECTION.replace("ID", "functions_list_files_3")),
    ("kimi", KIMI_SECTION.replace("ID", "functions.list_files")),
    ("kimi", KIMI_SECTION.replace("ID", "list_files:0").replace("calls_", "call_")),
    ("mistral", f"[TOOL_CALLS]list_files{JSON}"),
]


@pytest.mark.parametrize(("family", "slip"), UNMARKED + MISSPELT)
def test_a_slip_is_a_call(family, slip):
    assert read_in_any_split(family, TOOLS, slip) == ("", "", [CALL], [0])
    twice = f"<think>Hm.</think>I will look.\n\n{slip}\n{slip}\n"
    text, reasoning, calls, begun = read_in_any_split(family, TOOLS, twice)
    assert (text.strip(), reasoning, calls, begun) == ("I will look.", "Hm.", [CALL] * 2, [0, 1])
    assert read_in_any_split(family, TOOLS, twice, max_calls=1)[2:] == ([CALL], [0])


@pytest.mark.parametrize(("family", "slip"), UNMARKED)
def test_prose_that_shows_a_slip_stays_prose(family, slip):
    for text in (
        f"A call looks like this:\n{slip}\nShall I make it?",
        f"You could write {slip} to see them.",
        f"Like `{slip}`",
        f"Like this:\n```xml\n{slip}\n```",
        f"Like this:\n~~~\n{slip}",
        f"Like this:\n````\n```\n{slip}",
        f"Like this:\n\n    {slip}",
        "Here.\n" + slip.replace("list_files", "remove_files"),
    ):
        assert read_in_any_split(family, TOOLS, text) == (text, "", [], [])


@pytest.mark.parametrize(("family", "slip"), UNMARKED)
def test_a_slip_that_is_cut_off_is_no_call(family, slip):
    text = "Here.\n" + slip[: slip.index("src") + 2]
    assert read_in_any_split(family, TOOLS, text, "length") == (text, "", [], [])


@pytest.mark.parametrize(
    ("text", "content"),
    [
        (f"I will look.{FUNCTION}", "I will look."),
        (f"Let me look: {FUNCTION}\n</tool_call>", "Let me look:"),
        (f"{FUNCTION}\nThat lists them.", "That lists them."),
        (f"Well:\n{FUNCTION}\n</tool_call>\nOne moment.", "Well:One moment."),
        (f"```\nls\n```\n{FUNCTION}", "```\nls\n```"),
    ],
)
def test_text_around_a_call_with_no_opening_tag(text, content):
    assert read_in_any_split("qwen-xml", TOOLS, text) == (content, "", [CALL], [0])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=list_files <|constrain|>json",
        " to=list_files<|channel|>commentary",
        "<|channel|>analysis to=functions.list_files code",
        "<|channel|>commentary to=functions.list_files<|channel|>commentary",
        "<|channel|>commentary to=functions.functions.list_files",
    ],
)
def test_harmony_headers(header):
    text = f"{header}<|message|>{JSON}"
    assert read_in_any_split("harmony", TOOLS, text) == ("", "", [CALL], [0])


def test_a_tools_declaration_is_no_call():
    text = '{"name": "list_files", "description": "Lists", "parameters": {"type": "object"}}'
    for family in ("hermes", "llama"):
        assert read_in_any_split(family, TOOLS, text) == (text, "", [], [])


@pytest.mark.parametrize(
    "path",
    [
        "a\n<parameter=other>\nb",
        "a\n<parameter=depth>\n1\n</parameter>\n</function>b",
        "a\n<parameter=depth>\nb",
        "a\n</function>\n</tool_call>\nb",
    ],
)
def test_tags_in_a_closed_string_are_no_slip(path):
    call = ("list_files", {"path": path, "depth": 2})
    assert read_in_any_split("qwen-xml", TOOLS, QWEN.replace("src", path))[2] == [call]


@pytest.mark.parametrize(
    ("written", "offered", "meant"),
    [
        ("home:mcp:save-note", ["save-note", "note"], "save-note"),
        ("save-note", ["mcp__home__save-note", "read"], "mcp__home__save-note"),
        ("SaveNote", ["save_note"], "save_note"),
        ("repo_list", ["repo.list", "list"], "repo.list"),
        ("a.read", ["a.read", "read"], "a.read"),
        ("read", ["a.read", "b.read"], None),
        ("home:mcp:read", ["mcp:read", "read"], None),
        ("READ", ["Read", "read"], None),
        ("b.read", ["a.read"], None),
        ("unread", ["read"], None),
        ("do_not_read", ["read"], None),
        ("::", ["-"], None),
    ],
)
def test_a_name_means_a_tool_only_if_it_can_mean_no_other(written, offered, meant):
    assert ToolNames(offered).resolve(written) == meant


@pytest.mark.parametrize(
    ("family", "slip"),
    [
        ("hermes", ENVELOPE),
        ("qwen-xml", f"<tool_call>\n{ENVELOPE}\n</tool_call>"),
        ("gemma", "<|tool_call>:list_files" + GEMMA),
        ("llama", f"<function=list_files>{JSON}</function>"),
        ("harmony", f" to=list_files<|message|>{JSON}"),
        ("qwen-xml", f"```\n<function=save-note>\n```\n{QWEN}"),
    ],
)
def test_under_a_grammar_only_what_it_checks_is_a_call(family, slip):
    assert read_in_any_split(family, TOOLS, slip)[2] == [CALL]
    assert read_in_any_split(family, TOOLS, slip, is_constrained=True)[2:] == ([], [])


@pytest.mark.parametrize(
    "path", ["a\n<parameter=depth>\n99", "a</parameter> <parameter=depth>99", "a</parameter1>"]
)
def test_under_a_grammar_a_string_cannot_add_an_argument(path):
    text = QWEN.replace(DEPTH, "").replace("src", path)
    calls = read_in_any_split("qwen-xml", TOOLS, text, is_constrained=True)[2]
    assert calls == [("list_files", {"path": path})]
