"""Tracking the Markdown of a completion's text, to tell a real tool call from a mention of one."""

import regex

_PIECE = regex.compile(r"\n|`+|~+|[^\S\n]+|[^\s`~][^\n`~]*")
_SENTENCE_ENDS = (".", "!", "?", "\u3002", "\uff01", "\uff1f")  # and their Chinese forms
_MIN_FENCE_LENGTH = 3
_CODE_INDENT = 4


class Prose:
    """Tracks the text since the last call: its code spans and blocks, and its trailing space.

    A chat template writes its own white space before a call. The model's trailing white space is
    therefore held back, and dropped if a call follows.
    """

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        """Forget the text so far, and drop its trailing white space."""
        self._last_character = ""  # the last one that is not white space
        self._held_space: list[str] = []
        self._fence = ""  # the character of the open code block's fence
        self._fence_length = 0
        self._start_line()

    @property
    def is_empty(self) -> bool:
        return not self._last_character

    @property
    def at_line_start(self) -> bool:
        return self._line_is_blank

    @property
    def at_sentence_start(self) -> bool:
        """Return whether a new statement begins here. An indented line is a code block."""
        if self._line_is_blank:
            return self._indent < _CODE_INDENT or self.is_empty
        return self._last_character in _SENTENCE_ENDS

    @property
    def in_code(self) -> bool:
        """Whether the text so far ends inside a fenced code block or an inline code span."""
        if self._lead_length >= _MIN_FENCE_LENGTH and self._tick_runs <= 1:
            return not self._closes_fence
        return bool(self._fence) or self._tick_runs % 2 == 1

    def add(self, text: str) -> str:
        """Take the next text, and return what can be sent now."""
        for piece in _PIECE.findall(text):
            if piece == "\n":
                self._end_line()
            else:
                self._extend_line(piece)
        visible = text.rstrip()
        if not visible:
            self._held_space.append(text)
            return ""
        self._last_character = visible[-1]
        ready = self.take_space() + visible
        self._held_space.append(text[len(visible) :])
        return ready

    def take_space(self) -> str:
        """Return the white space that was held back, and stop holding it."""
        space = "".join(self._held_space)
        self._held_space.clear()
        return space

    @property
    def _closes_fence(self) -> bool:
        return self._lead == self._fence and self._lead_length >= self._fence_length

    def _start_line(self) -> None:
        self._line_is_blank = True
        self._indent = 0
        self._lead = ""  # the backtick or tilde that the line begins with
        self._lead_length = 0
        self._in_lead = False
        self._tick_runs = 0  # runs of backticks on this line: an odd count is an open code span
        self._previous_character = ""

    def _extend_line(self, piece: str) -> None:
        character = piece[0]
        if self._line_is_blank and piece.isspace():
            self._indent += len(piece.replace("\t", " " * _CODE_INDENT))
            return
        if self._line_is_blank and character in "`~":
            self._lead = character
            self._in_lead = True
        self._line_is_blank = False
        self._in_lead &= character == self._lead
        if self._in_lead:
            self._lead_length += len(piece)
        if character == "`" and self._previous_character != "`":
            self._tick_runs += 1
        self._previous_character = character

    def _end_line(self) -> None:
        if self._lead_length >= _MIN_FENCE_LENGTH and self._tick_runs <= 1:
            if not self._fence:
                self._fence = self._lead
                self._fence_length = self._lead_length
            elif self._closes_fence:
                self._fence = ""
        self._start_line()
