"""Reading a model's text with a tool format directly, which needs no tokenizer."""

import json
from itertools import pairwise

from launcher.text.parsing.events import CallBegun, gather
from launcher.text.parsing.output_parser import OutputParser
from launcher.text.parsing.reasoning_format import _HARMONY, _INKLING, ReasoningFormat
from launcher.text.prompt import ParserConfig
from launcher.text.tools.registry import FORMATS
from launcher.text.tools.signatures import pack_signatures

THINK = ReasoningFormat("<think>", "</think>")


def find_format(class_name, marker=""):
    return next(
        tool_format
        for tool_format in FORMATS
        if type(tool_format).__name__ == class_name and marker in "".join(tool_format.markers)
    )


TOOL_FORMATS = {
    "hermes": find_format("Hermes"),
    "qwen-xml": find_format("QwenXml"),
    "seed": find_format("SeedXml"),
    "glm": find_format("Glm"),
    "minimax": find_format("MiniMax"),
    "minimax-m3": find_format("MiniMaxM3"),
    "muse": find_format("Muse"),
    "harmony": find_format("Harmony"),
    "deepseek": find_format("DeepSeek"),
    "deepseek-fenced": find_format("FencedDeepSeek"),
    "dsml": find_format("Dsml", "tool_calls"),
    "kimi": find_format("Kimi"),
    "mistral": find_format("Mistral"),
    "mistral-list": find_format("MistralList"),
    "gemma": find_format("Gemma"),
    "lfm": find_format("Pythonic", "tool_call_start"),
    "olmo": find_format("Pythonic", "function_calls"),
    "inkling": find_format("Inkling"),
    "llama": find_format("Llama"),
}


def new_turn(family, tools, is_constrained=False, max_calls=None):
    reasoning_format = {"harmony": _HARMONY, "inkling": _INKLING}.get(family, THINK)
    parser_config = ParserConfig(
        tool_format=TOOL_FORMATS[family], tools=pack_signatures(tools), max_calls=max_calls
    )
    return OutputParser(reasoning_format, parser_config, is_constrained)


def read_pieces(turn, pieces, finish="stop"):
    """Return the text, the reasoning, the complete calls and the indexes of all begun calls."""
    events = [event for piece in pieces for event in turn.read(piece, None)]
    events += turn.read("", finish)
    message = gather(events)
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    begun = [event.index for event in events if isinstance(event, CallBegun)]
    return message.content, message.reasoning, calls, begun


def read_in_any_split(family, tools, text, finish="stop", **options):
    """Read a text whole, and check that pieces of 1, 2, 3 and 7 characters give the same."""
    whole = read_pieces(new_turn(family, tools, **options), [text], finish)
    for size in (1, 2, 3, 7):
        pieces = [text[start:stop] for start, stop in pairwise(range(0, len(text) + size, size))]
        assert read_pieces(new_turn(family, tools, **options), pieces, finish) == whole, text
    return whole
