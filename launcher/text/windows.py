"""Tokenizing a long text in overlapping windows, so that the tokenizer's memory stays small.

Each window starts at a token of the previous one. If both give the same tokens for their overlap,
the joined tokens equal those of the whole text. That holds because a list of BPE tokens is correct
whenever each adjacent pair of them, tokenized alone, gives that same pair.

The text may hold QUOTE_MARK, a character that `quoting.py` inserts and that yields no token.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from launcher.text.quoting import QUOTE_MARK

WINDOW_CHARACTERS = 8192
_OVERLAP_CHARACTERS = 1536
_UNSETTLED_CHARACTERS = 512  # at a window's end, where tokens may depend on what follows
_LOOKAHEAD_CHARACTERS = 64
_SPACES = re.compile(r"\s*")


class TokenSpan(NamedTuple):
    """A token, and the characters of the text that it covers."""

    id: int
    start: int  # in characters
    end: int
    word: int | None  # which of the pre-tokenizer's splits it is in


class Piece(NamedTuple):
    """The tokens of the next stretch of a text."""

    token_ids: list[int]
    end: int  # the number of characters that are done
    exact: bool  # False: no seam was found, so the tokens near the cut may be wrong


Tokenize = Callable[[str], list[TokenSpan]]


@dataclass(frozen=True)
class _Window:
    """The tokens of one window. Its `end` is a character offset in the whole text."""

    tokens: list[TokenSpan]  # with offsets in the whole text
    end: int
    is_covered: bool  # the tokenizer dropped no characters at its end
    lead: str  # the text that was put before it, and whose tokens were left out
    lead_word: int | None  # the `word` of the lead's last token, or -1 if there is no lead


class WindowedText:
    """Tokenizes one text, window by window. A seam is the token at which two windows join."""

    def __init__(self, text: str, tokenize: Tokenize, joins_in_words: bool) -> None:
        """`joins_in_words` allows a seam inside a word.

        That is safe for BPE only: a Unigram model's tokens depend on the whole word.
        """
        self._text = text
        self._tokenize = tokenize
        self._joins_in_words = joins_in_words
        self._spaces_end = 0
        self._last_line_break = -1

    def pieces(self) -> Iterator[Piece]:
        """Yield the text's tokens in order, one piece for each window."""
        window = self._window(0, "")
        while window.end < len(self._text):
            seam = self._choose_seam(window)
            following = self._join(window, seam) if seam else None
            if following:
                tokens = window.tokens[:seam]
                yield Piece([token.id for token in tokens], window.tokens[seam].start, exact=True)
            else:
                tokens = [token for token in window.tokens if token.start < window.end]
                yield Piece([token.id for token in tokens], window.end, exact=False)
            window = following or self._window(window.end, "")
        yield Piece([token.id for token in window.tokens], window.end, exact=True)

    def _choose_seam(self, window: _Window) -> int:
        """Return the index of the token that begins the next window, or 0 if none can.

        The start of a word is best. A character's bytes are never split.
        """
        seam_in_word = 0
        for index in reversed(range(1, len(window.tokens))):
            previous, token = window.tokens[index - 1 : index + 1]
            if token.start < window.end - WINDOW_CHARACTERS // 2:
                break
            if previous.end <= token.start <= window.end - _OVERLAP_CHARACTERS:
                if previous.word != token.word:
                    return index
                seam_in_word = seam_in_word or index
        can_join = (
            seam_in_word and self._joins_in_words and self._word_has_no_gap(window, seam_in_word)
        )
        return seam_in_word if can_join else 0

    def _word_has_no_gap(self, window: _Window, index: int) -> bool:
        """Tell whether the word at this token reaches the next word, or the end of the window.

        BPE drops a character that its vocabulary lacks, which shifts the word's later offsets.
        """
        word = window.tokens[index].word
        covered = 0
        for token in window.tokens[index:]:
            if token.word != word:
                return self._text[covered : token.start] in ("", QUOTE_MARK)
            covered = token.end
        return window.is_covered

    def _join(self, window: _Window, seam: int) -> _Window | None:
        """Return the next window if it agrees with this one on their overlap, or else None.

        A short lead is tokenized before the window, and then dropped. The first lead tried is the
        head of the word at the seam, so that the pre-tokenizer splits the rest of the word as
        before. The other leads absorb the space that SentencePiece puts at the start of a text:
        a line break and a digit seldom merge with what follows.
        """
        settled = window.end - _UNSETTLED_CHARACTERS
        overlap = [token[:3] for token in window.tokens[seam:] if token.end <= settled]
        for lead in (self._word_head(window, seam), "\n", "0"):
            following = self._window(window.tokens[seam].start, lead)
            if overlap and overlap == [token[:3] for token in following.tokens[: len(overlap)]]:
                return following
        return None

    def _word_head(self, window: _Window, seam: int) -> str:
        """Return the text of the first two tokens of the word that the seam is inside."""
        word = window.tokens[seam].word
        if word == window.lead_word:
            return window.lead
        head = [token for token in window.tokens[:seam] if token.word == word][:2]
        return self._text[head[0].start : head[-1].end] if head else ""

    def _window(self, start: int, lead: str) -> _Window:
        """Tokenize the window that begins at `start`, after `lead`, whose tokens are dropped."""
        end = min(start + WINDOW_CHARACTERS, len(self._text))
        shift = start - len(lead)
        text = lead + self._text[start:end] + self._lookahead(end)
        covered = 0
        tokens = []
        lead_word: int | None = -1
        for token in self._tokenize(text):
            covered = token.end
            if lead and token.end <= len(lead):
                lead_word = token.word
            else:
                tokens.append(
                    TokenSpan(token.id, token.start + shift, token.end + shift, token.word)
                )
        return _Window(tokens, end, text[covered:] in ("", QUOTE_MARK), lead, lead_word)

    def _lookahead(self, end: int) -> str:
        """Return the text after the white space at `end`, behind one line break if that has any.

        Pre-tokenizers split a run of white space at its last line break, however far off that is.
        """
        if not self._text[end : end + 1].isspace():
            return ""
        if end >= self._spaces_end and (spaces := _SPACES.match(self._text, end)):
            self._spaces_end = spaces.end()
            self._last_line_break = max(
                self._text.rfind(character, end, spaces.end()) for character in "\r\n"
            )
        line_break = "\n" if self._last_line_break >= end else ""
        return line_break + self._text[self._spaces_end : self._spaces_end + _LOOKAHEAD_CHARACTERS]
