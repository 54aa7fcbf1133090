"""The parsers run on the server's event loop, so no text or schema may make them fail or crawl."""

import json
import pickle
import re
from random import Random

import pytest

from launcher.text.conversation import Tool
from launcher.text.parsing import reader as reader_module
from launcher.text.parsing.detokenizer import Detokenizer
from launcher.text.parsing.stop_strings import StopScanner
from launcher.text.tools import schema_types
from launcher.text.tools.signatures import pack_signatures, unpack_signatures
from tests.support.newer_families import M3
from tests.support.turns import TOOL_FORMATS, new_turn, read_in_any_split, read_pieces

PROPERTIES = {"a": {"type": "string"}, "b": {"type": ["array", "object"]}, "c": {}}
TOOLS = [Tool("f", "", {"properties": PROPERTIES})]

# A call of `f` for each family, with STRING for the text of `a` and VALUE for the JSON of `b`.
_JSON = '{"a": "STRING", "b": VALUE}'
_ENVELOPE = '{"name": "f", "arguments": ' + _JSON + "}"
CALLS = {
    "hermes": f"<tool_call>\n{_ENVELOPE}\n</tool_call>",
    "qwen-xml": "<tool_call>\n<function=f>\n<parameter=a>\nSTRING\n</parameter>\n"
    "<parameter=b>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    "glm": "<tool_call>f<arg_key>a</arg_key><arg_value>STRING</arg_value>"
    "<arg_key>b</arg_key><arg_value>VALUE</arg_value></tool_call>",
    "minimax": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">STRING</parameter>\n'
    '<parameter name="b">VALUE</parameter>\n</invoke>\n</minimax:tool_call>',
    "minimax-m3": '@<tool_call>\n@<invoke name="f">@<a>STRING@</a>@<b>VALUE@</b>'
    "@<c>@<item>1@</item>@</c>@</invoke>\n@</tool_call>".replace("@", M3),
    "harmony": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{_JSON}",
    "deepseek": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{_JSON}"
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseek-fenced": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n"
    f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "dsml": '<@tool_calls>\n<@invoke name="f">\n<@parameter name="a" string="true">STRING'
    '</@parameter>\n<@parameter name="b" string="false">VALUE</@parameter>\n</@invoke>\n'
    "</@tool_calls>".replace("@", "｜DSML｜"),
    "kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0"
    f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "mistral": f"[TOOL_CALLS]f[ARGS]{_JSON}",
    "mistral-list": f"[TOOL_CALLS][{_ENVELOPE}]",
    "gemma": '<|tool_call>call:f{a:<|"|>STRING<|"|>,b:VALUE}<tool_call|>',
    "lfm": "<|tool_call_start|>[f(a='STRING', b=VALUE)]<|tool_call_end|>",
    "olmo": '<function_calls>f(a="STRING", b=VALUE)</function_calls>',
    "inkling": f"f<|content_invoke_tool_json|>{_ENVELOPE}<|end_message|>",
    "llama": _ENVELOPE,
}
CALLS["muse"] = re.sub(
    "(</?)(?:minimax:)?", r"\1atem:", CALLS["minimax"].replace("tool_call", "function_calls")
)
CALLS["seed"] = CALLS["qwen-xml"].replace("tool_call", "seed:tool_call")
NOISE = [*"\n\n \t\"'\\{}[](),:=<>`7-.é🙂\x00", "```", "~~~", "<think>", "</think>", "null", "\\u"]
NOISE += ["\\ud800", "1e999", '"""', "<|end|>", "<|message|>", "<|content_text|>", " to=", "call:"]
every_family = pytest.mark.parametrize("family", TOOL_FORMATS)


def damaged_calls(family, random):
    """Return a few calls with parts cut out, copied or replaced."""
    call = CALLS[family].replace("STRING", "text").replace("VALUE", '[1, {"k": true}]')
    text = random.choice(["", "<think>", "So.\n"]) + "\n".join([call] * random.randint(1, 3))
    for _ in range(random.randint(0, 4)):
        tag_starts = [index for index, character in enumerate(text) if character in "<\n"]
        start = random.choice([*tag_starts, *random.choices(range(len(text) + 1), k=10)])
        source = random.randrange(len(call))
        insert = random.choice(["", random.choice(NOISE), call[source:], call[:source]])
        text = text[:start] + insert + text[start + random.choice([0, 0, 1, 12]) :]
    return text


@every_family
def test_damaged_calls_read_alike_in_any_split_and_give_valid_json(family):
    random = Random(family)
    num_calls = 0
    for _ in range(25):
        text = damaged_calls(family, random)
        finish = random.choice(["stop", "stop", "length"])
        result = read_in_any_split(
            family, TOOLS, text, finish, is_constrained=random.random() < 0.2
        )
        json.dumps(result[:2], ensure_ascii=False).encode()  # raises on a lone surrogate
        assert result[3] == list(range(len(result[3])))
        num_calls += len(result[2])
    assert num_calls


@every_family
@pytest.mark.parametrize("level", ["[", '{"k": ', f"{M3}<item>"])
def test_deep_nesting_is_no_call(family, level):
    text = CALLS[family].replace("VALUE", level * 2000)
    calls = read_pieces(new_turn(family, TOOLS), [text])[2]
    assert all(isinstance(arguments["b"], str) for _, arguments in calls)


def test_deep_json_within_a_string_is_not_unpacked():
    deep = "[" * 500 + "]" * 500
    text = '<tool_call>{"name": "f", "arguments": "{\\"b\\": ' + deep + '}"}</tool_call>'
    assert read_pieces(new_turn("hermes", TOOLS), [text])[2] == []
    text = CALLS["qwen-xml"].replace("=b", "=c").replace("VALUE", deep)
    assert read_pieces(new_turn("qwen-xml", TOOLS), [text])[2][0][1]["c"] == deep


def long_answers(family):
    """Map a name to (start, part to repeat, end) of answers that invite quadratic work."""
    call = CALLS[family].replace("VALUE", "[]")
    head, _, tail = call.partition("STRING")
    before_value = CALLS[family].partition("VALUE")[0]
    return {
        "one line": ("", "word `a` ", ""),
        "blank": ("", " \n", "x"),
        "string": (head, "some text\n", tail),
        "blank string": (head, " \n", tail),
        "blank after a value": (before_value + "[1", " ", "x"),
        "digits": (before_value + "[", "1", "x"),
        "unclosed calls": ("", head + "\n", ""),
        "unclosed plans": ("<think>", head + "\n", ""),
        "calls": ("", call + "\n", ""),
        "calls in a string": (head, call + "\n", tail),
        "endings in a string": (head + head, tail, ""),
        "calls that quote keys": ("", head + head + tail + tail, ""),
    }


class CountingPattern:
    """Counts the characters that a pattern scans, as a deterministic measure of time."""

    def __init__(self, pattern, counts):
        self._pattern = pattern
        self._counts = counts

    def match(self, text, position, partial):
        match = self._pattern.match(text, position, partial=partial)
        self._counts.append((match.end() if match else position) - position + 20)
        return match

    def search(self, text, position, partial):
        match = self._pattern.search(text, position, partial=partial)
        self._counts.append((match.end() if match else len(text)) - position + 20)
        return match


@pytest.mark.parametrize("family", ["hermes", "qwen-xml", "minimax-m3", "gemma"])
@pytest.mark.parametrize("kind", long_answers("hermes"))
def test_work_grows_linearly_with_a_completion_fed_in_small_pieces(monkeypatch, family, kind):
    start, part, end = long_answers(family)[kind]
    compiled = reader_module._compiled
    between = reader_module.Reader.between
    counts = []

    def counted_between(reader, first, last):
        counts.append(last - first)
        return between(reader, first, last)

    monkeypatch.setattr(reader_module, "_compiled", lambda p: CountingPattern(compiled(p), counts))
    monkeypatch.setattr(reader_module.Reader, "between", counted_between)
    work = []
    for length in (4000, 16_000):
        text = start + part * (length // len(part)) + end
        counts.clear()
        read_pieces(new_turn(family, TOOLS), [text[i : i + 16] for i in range(0, len(text), 16)])
        work.append(sum(counts))
    assert work[1] < 6 * work[0]


def test_stop_strings_pass_exactly_the_text_before_the_first_one():
    random = Random(0)
    for _ in range(300):
        stops = {"".join(random.choices("ab", k=random.randint(2, 6))) for _ in range(3)}
        text = "".join(random.choices("abc", k=30))
        scanner = StopScanner(stops)
        passed = "".join(map(scanner.scan, text)) + scanner.flush()
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert passed == (text[: min(ends)[1]] if ends else text)


def test_the_detokenizer_decodes_a_bounded_window_of_any_bytes():
    def decode(tokens):
        assert len(tokens) <= 32
        return bytes(tokens).decode(errors="replace")

    data = Random(0).randbytes(2000) + b"\xff" * 100 + "é🙂".encode()
    detokenizer = Detokenizer(decode, [])
    text = "".join(map(detokenizer.add, [*data, None]))
    assert text.endswith("é🙂")
    assert text.encode("ascii", "ignore") == data.decode("ascii", "ignore").encode()


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


def chain(link, length):
    """Return definitions 0 to `length`, each made by `link` from a reference to the next."""
    definitions = {str(number): link(number + 1) for number in range(length)}
    return definitions | {str(length): {"type": "string"}}


@pytest.mark.parametrize(
    "definitions",
    [
        chain(reference, 1000),
        chain(lambda next_name: {"allOf": [reference(next_name) for _ in range(10)]}, 100),
        chain(lambda next_name: {"anyOf": [reference(next_name) for _ in range(10)]}, 100),
        {"0": {"anyOf": [{"const": str(number)} for number in range(2000)]}},
        {"0": {"type": "string", "allOf": [reference(1)]}, "1": reference(0)},
    ],
    ids=["chain", "allOf", "anyOf", "choices", "cycle"],
)
def test_a_schema_is_walked_once_however_its_references_run(monkeypatch, definitions):
    resolve = schema_types.resolve
    visits = []
    monkeypatch.setattr(schema_types, "resolve", lambda *args: visits.append(1) or resolve(*args))
    schema = {"properties": {f"p{n}": reference(0) for n in range(5000)}, "$defs": definitions}
    packed = pack_signatures([Tool("f", "", schema)])
    assert len(visits) < 20_000
    assert len(packed) < len(json.dumps(schema))
    assert unpack_signatures(packed)["f"].member("p4999").types == {"string"}


def test_a_schema_of_any_shape_has_a_signature():
    random = Random(0)
    keywords = ["type", "enum", "const", "anyOf", "allOf", "$ref", "properties", "items", "a"]
    leaves = [None, True, 7, "string", "array", "#", "#/anyOf/0", "#/anyOf/²", "#/properties/a"]

    def value(depth):
        kind = random.random() if depth else 0
        if kind < 0.3:
            return random.choice(leaves)
        if kind < 0.5:
            return [value(depth - 1) for _ in range(2)]
        return {keyword: value(depth - 1) for keyword in random.sample(keywords, 3)}

    for _ in range(300):
        schema = {keyword: value(3) for keyword in random.sample(keywords, 4)}
        signature = unpack_signatures(pack_signatures([Tool("f", "", schema)]))["f"]
        assert signature.member("a").item.member("a").types


@every_family
def test_a_format_can_be_sent_to_another_process_after_use(family):
    read_pieces(new_turn(family, TOOLS), [CALLS[family]])
    tool_format = TOOL_FORMATS[family]
    assert pickle.loads(pickle.dumps(tool_format)).opening == tool_format.opening
