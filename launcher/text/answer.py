"""Turning an answer's tokens into whole characters, stop strings, reasoning and tool calls."""

import json
import secrets
from collections.abc import Callable, Collection, Sequence

from launcher.text.codec import Codec, Prompt
from launcher.text.conversation import Call
from launcher.text.events import (
    Arguments,
    CallBegun,
    CallEnded,
    End,
    Event,
    Finish,
    Reasoning,
    Text,
)
from launcher.text.markup import CONTENT, REASONING, TOOL

_MAX_HELD_TOKENS = 16  # bytes that are still no character by then never will be


class Detokenizer:
    """Decodes each token after the ones before it, since spaces and characters span tokens."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens = [] if decode(before).endswith("\ufffd") else list(before)
        self._read = len(self._tokens)
        self._known = len(decode(self._tokens))

    def add(self, token: int | None) -> str:
        """None flushes what is held."""
        self._tokens += [] if token is None else [token]
        if len(self._tokens) == self._read:
            return ""
        text = self._decode(self._tokens)
        unfinished = text.endswith("\ufffd") and len(self._tokens) - self._read < _MAX_HELD_TOKENS
        if unfinished and token is not None:
            return ""
        new, self._tokens = text[self._known :], self._tokens[self._read :]
        self._read, self._known = len(self._tokens), len(self._decode(self._tokens))
        return new


class Scanner:
    """Finds markers in a stream of text, holding back what may be the start of one."""

    def __init__(self) -> None:
        self.held = ""

    def scan(self, text: str, markers: Collection[str], last: bool) -> tuple[str, str | None]:
        """The text up to the first marker, and that marker if there is one."""
        text = self.held + text
        found = [(at, -len(marker), marker) for marker in markers if (at := text.find(marker)) >= 0]
        if found:
            at, _, marker = min(found)
            self.held = text[at + len(marker) :]
            return text[:at], marker
        starts = range(max(len(text) - max(map(len, markers), default=0) + 1, 0), len(text))
        begun = (at for at in starts if any(marker.startswith(text[at:]) for marker in markers))
        cut = len(text) if last else next(begun, len(text))
        self.held = text[cut:]
        return text[:cut], None


class Answer:
    def __init__(self, codec: Codec, prompt: Prompt, stop: Sequence[str] = ()) -> None:
        self.finish: Finish | None = None
        self.reasoning_tokens = 0
        self._stopped: str | None = None
        self.tokens = self.calls = 0
        self._codec, self._tools, self._max_calls = codec, prompt.tools, prompt.max_calls
        self._stop = [text for text in stop if text]
        is_chat = prompt.section is not None
        self._moves = codec.markup.transitions(bool(prompt.tools)) if is_chat else {CONTENT: {}}
        self._section = prompt.section or CONTENT
        self._detokenizer = Detokenizer(codec.decode, [] if is_chat else prompt.tokens[-4:])
        self._stops, self._sections = Scanner(), Scanner()
        self._call = ""
        self._after_marker = False

    def feed(self, token: int, finish: Finish | None) -> list[Event]:
        """`finish` is the engine's reason, if this is its last token."""
        self.tokens += 1
        self.reasoning_tokens += self._section == REASONING
        hidden = None if self._section == TOOL else self._codec.markup.hidden.get(token)
        if hidden in self._stop:
            finish, self._stopped = "stop", hidden
        text = "" if hidden or finish == "stop" else self._detokenizer.add(token)
        text += self._detokenizer.add(None) if finish else ""
        self.finish = finish
        events = self._sort(text)
        if self.calls and (self.finish == "stop" or self.calls == self._max_calls):
            self.finish = "tool_calls"
        return events + ([End(self.finish, self._stopped)] if self.finish else [])

    def _sort(self, text: str) -> list[Event]:
        """Stop strings end the content; reasoning and a call's arguments may hold them."""
        events: list[Event] = []
        while self.calls != self._max_calls:
            moves = self._moves.get(self._section, {})
            part, marker = self._sections.scan(text, moves, last=bool(self.finish))
            if self._after_marker and self._section != TOOL:
                part = part.lstrip("\n")
                self._after_marker = not part
            stopped = None
            if self._section == CONTENT:
                part, stopped = self._stops.scan(part, self._stop, bool(marker or self.finish))
                events += [Text(part)] if part else []
            elif self._section == REASONING:
                events += [Reasoning(part)] if part else []
            elif self._section == TOOL:
                self._call += part
                if marker or self.finish:
                    self._end_call(events, marker or "")
            if stopped or marker in self._stop:
                self.finish, self._stopped = "stop", stopped or marker
                break
            if marker is None:
                break
            self._section, self._after_marker, text = moves[marker], True, ""
        return events

    def _end_call(self, events: list[Event], closing: str) -> None:
        tokenizer, text, self._call = self._codec.tokenizer, self._call, ""
        try:
            parsed = tokenizer.tool_parser(text, self._tools)
            calls = [
                _tool_call(each) for each in (parsed if isinstance(parsed, list) else [parsed])
            ]
        except Exception:  # each parser fails in its own way; the client then sees what was written
            events.append(Text(f"{tokenizer.tool_call_start}{text}{closing}"))
        else:
            for call in calls[: self._max_calls]:
                begun = CallBegun(self.calls, call.id, call.name)
                events += [begun, Arguments(call.arguments), CallEnded()]
                self.calls += 1


def _tool_call(parsed: dict[str, object]) -> Call:
    arguments = parsed.get("arguments", {})
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Call(str(parsed.get("id") or f"call_{secrets.token_hex(12)}"), str(parsed["name"]), text)
