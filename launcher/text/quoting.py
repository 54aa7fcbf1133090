"""Marking the control tokens that a text merely quotes, so that they are tokenized as text.

A user's message or a tool's result may contain `<|im_end|>`, for example. `QUOTE_MARK` goes after
the first character of each such token. Neither the chat template nor the tokenizer then recognizes
the token, and the encoder takes the mark out again.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import regex

from launcher.text.conversation import Call, Message, Tool, parse_arguments
from launcher.text.prompt import PromptTooLong
from launcher.text.templates.schema_references import SCHEMA_MAPS

# The mark survives JSON, `repr` and `upper`. It is random, so that no client's text contains it.
QUOTE_MARK = f"^{secrets.randbelow(10**9):09}"

_TAG = regex.compile(r"(?s)(?!▁)[\p{P}\p{S}].*\p{L}.*[\p{P}\p{S}]")
_SYMBOL_AND_LETTER = regex.compile(r"(?s)(?=.*(?!▁)[\p{P}\p{S}]).*\p{L}")
# Gemma's vocabulary has these as added tokens, and its training text used them for plain HTML.
_HTML_TAG = re.compile(
    r"</?(a|b|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|s|span"
    r"|strong|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


def find_control_tokens(tokenizer: Any, markers: str) -> dict[int, str]:
    """Return the added tokens that structure a prompt: the special ones, and any other tag.

    A token that is no tag counts if it has a symbol and is in `markers` or in the chat template.
    Added words, runs of white space and single characters are the normal spelling of their text.
    """
    written = f"{markers}\n{tokenizer.chat_template}"
    named_special = set(tokenizer.all_special_ids)  # BOS and EOS are not always flagged
    control_tokens = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        text = token.content.strip()
        is_tag = _TAG.fullmatch(text) and not _HTML_TAG.fullmatch(text)
        is_marker = _SYMBOL_AND_LETTER.match(text) and text in written
        is_special = token.special or token_id in named_special
        if len(text) > 1 and (is_special or is_tag or is_marker):
            control_tokens[token_id] = text
    return control_tokens


def quote_pattern(control_tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches the first character of every control token in a text."""
    branches = [
        f"{re.escape(first)}(?={_any_of([token[1:] for token in tokens])})"
        for first, tokens in groupby(sorted(control_tokens), lambda token: token[0])
    ]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(sorted_texts: list[str]) -> str:
    """Build a pattern for any of the texts, as a trie.

    A flat list of thousands of alternatives would be tried in full at each `<`.
    """
    if len(sorted_texts) == 1 or not sorted_texts[0]:
        return re.escape(sorted_texts[0])
    branches = [
        re.escape(first) + _any_of([text[1:] for text in texts])
        for first, texts in groupby(sorted_texts, lambda text: text[0])
    ]
    return f"(?:{'|'.join(branches)})"


class Quoter:
    """Marks the quoted control tokens in one conversation. Over `limit` raise PromptTooLong.

    A quote takes at least one token and its mark takes memory, so quotes are counted as they come.
    `image_pattern` matches the tokens that stand for pictures, which not even trusted text keeps.
    """

    def __init__(
        self, pattern: re.Pattern[str], limit: int, image_pattern: re.Pattern[str] | None = None
    ) -> None:
        self._pattern = pattern
        self._image_pattern = image_pattern
        self._limit = limit
        self._num_quotes = 0

    def message(self, message: Message) -> Message:
        """Mark a message. System and assistant content is trusted, and keeps its control tokens."""
        is_trusted = message.role in ("system", "assistant")
        return replace(
            message,
            content=self._trusted(message.content) if is_trusted else self.text(message.content),
            reasoning=self._trusted(message.reasoning),
            calls=[self._call(call) for call in message.calls],
            call_id=self.text(message.call_id),
            name=self.text(message.name),
        )

    def tool(self, tool: Tool) -> Tool:
        """Mark a tool's name, description and schema."""
        return replace(
            tool,
            name=self.text(tool.name),
            description=self.text(tool.description),
            parameters=self._schema(tool.parameters),
        )

    def data(self, value: Any) -> Any:
        """Mark every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, Mapping):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return value

    def text(self, text: str) -> str:
        """Put a quote mark into every control token in a text."""
        return self._mark(self._pattern, text)

    def _trusted(self, text: str) -> str:
        return self._mark(self._image_pattern, text) if self._image_pattern else text

    def _mark(self, pattern: re.Pattern[str], text: str) -> str:
        max_replacements = self._limit - self._num_quotes + 1
        marked, num_quotes = pattern.subn(rf"\g<0>{QUOTE_MARK}", text, max_replacements)
        self._num_quotes += num_quotes
        if self._num_quotes > self._limit:
            raise PromptTooLong(self._num_quotes, self._limit)
        return marked

    def _schema(self, schema: Any, names_fields: bool = False) -> Any:
        """Mark a schema's strings, and any keyword that would become a control token.

        Qwen3-Coder's template writes an unknown keyword as a tag, so `think` would become
        `<think>`. `names_fields` says that the keys are property names, and not keywords.
        """
        if not isinstance(schema, Mapping):
            return self.data(schema)
        marked = {}
        for key, value in schema.items():
            is_tag = not names_fields and any(map(self._pattern.match, (f"<{key}>", f"</{key}>")))
            marked_key = (QUOTE_MARK if is_tag else "") + self.text(key)
            marked[marked_key] = self._schema(value, key in SCHEMA_MAPS and not names_fields)
        return marked

    def _call(self, call: Call) -> Call:
        """Mark a call, whose arguments are data: often the very text that a tool returned."""
        num_quotes = self._num_quotes
        arguments = self.data(parse_arguments(call.arguments))  # JSON may spell `<` as an escape
        if self._num_quotes > num_quotes:
            call = replace(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return replace(call, id=self.text(call.id), name=self.text(call.name))
