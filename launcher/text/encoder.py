"""Text to token ids, in bounded memory, with quoted control tokens spelled as plain text."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from launcher.text.prompt import BadPrompt, PromptTooLong
from launcher.text.quoting import QUOTE_MARK
from launcher.text.windows import WINDOW_CHARACTERS, Piece, TokenSpan, WindowedText

_SEAM_TOKENS = 16  # an inexact cut between two windows adds at most about this many tokens
_USUAL_CHARACTERS_PER_TOKEN = 8
_ALWAYS_WHOLE_CHARACTERS = 8 * WINDOW_CHARACTERS


class Encoder:
    """Tokenizes text. It is immutable, so several threads may use it at once."""

    def __init__(self, tokenizer: Any, control_tokens: Mapping[int, str]) -> None:
        self._tokenizer = tokenizer
        self._control_tokens = control_tokens
        # transformers resets the backend's options on first use, which two threads must not do.
        self._line_break = self._encode_plain("\n")
        self._unquoting = _unquoting_tokenizer(tokenizer, control_tokens)

    def encode(self, text: str, limit: int, special: bool) -> list[int]:
        """Tokenize a text. Raise PromptTooLong as soon as a long text is clearly over `limit`.

        The tokenizer needs hundreds of bytes for each token, so a long text is first counted in
        windows. `special` adds the tokenizer's special tokens, such as BOS.
        """
        if len(text) <= WINDOW_CHARACTERS or (len(text) <= limit and len(text.encode()) <= limit):
            return self._encode_whole(text, special)
        token_ids: list[int] = []
        num_inexact_cuts = 0
        for piece in self._pieces(text):
            token_ids += piece.token_ids
            if not piece.exact:
                num_inexact_cuts += 1
            if len(token_ids) - _SEAM_TOKENS * num_inexact_cuts > limit:
                raise PromptTooLong(len(token_ids) * len(text) // piece.end, limit)
        max_characters = max(_USUAL_CHARACTERS_PER_TOKEN * limit, _ALWAYS_WHOLE_CHARACTERS)
        if len(text) <= max_characters:
            return self._encode_whole(text, special)
        if num_inexact_cuts:
            raise BadPrompt(
                f"The prompt is too long: it has {len(text)} characters, and this model's "
                f"tokenizer can take {max_characters} at once. Remove its padding."
            )
        return self.with_special_tokens(token_ids) if special else token_ids

    def encode_start(self, text: str, limit: int) -> list[int]:
        """Return a text's tokens, or if there are over `limit`, more than `limit` of the first."""
        with suppress(BadPrompt):
            return self.encode(text, limit, special=False)
        token_ids: list[int] = []
        for piece in self._pieces(text):
            token_ids += piece.token_ids
            if len(token_ids) > limit:
                break
        return token_ids

    def count(self, text: str) -> int:
        """Count the tokens of a text of any length. Each inexact cut may add a few."""
        num_tokens = 0
        is_exact = True
        for piece in self._pieces(text):
            num_tokens += len(piece.token_ids)
            is_exact &= piece.exact
        if not is_exact and len(text) <= _ALWAYS_WHOLE_CHARACTERS:
            return len(self._encode_whole(text, special=False))
        return num_tokens

    def _pieces(self, text: str) -> Iterator[Piece]:
        """Tokenize a text window by window. Without `_unquoting`, every cut is inexact."""
        if self._unquoting:
            is_bpe = isinstance(self._unquoting.model, models.BPE)
            yield from WindowedText(text, self._tokenize, is_bpe).pieces()
            return
        for start in range(0, len(text), WINDOW_CHARACTERS):
            end = min(start + WINDOW_CHARACTERS, len(text))
            yield Piece(self._encode_whole(text[start:end], False), end, exact=end == len(text))

    def _encode_whole(self, text: str, special: bool) -> list[int]:
        """Tokenize a text in one call, with quoted control tokens as plain text."""
        if QUOTE_MARK not in text:
            return list(self._tokenizer.encode(text, add_special_tokens=special))
        if self._unquoting:
            token_ids = [token.id for token in self._iterate_tokens(text)]
        else:
            token_ids = self._encode_between_marks(text)
        return self.with_special_tokens(token_ids) if special else token_ids

    def _tokenize(self, text: str) -> list[TokenSpan]:
        return list(self._iterate_tokens(text))

    def _iterate_tokens(self, text: str) -> Iterator[TokenSpan]:
        """Yield the tokens of a text that may hold quote marks, with their offsets."""
        tokenizer = self._unquoting
        assert tokenizer
        (encoding,) = tokenizer.encode_batch([text])  # unlike `encode`, it releases the GIL
        for index, token_id in enumerate(encoding.ids):
            start, end = encoding.token_to_chars(index)
            word = encoding.token_to_word(index)
            control = self._control_tokens.get(token_id)
            if control and control[0] + QUOTE_MARK + control[1:] in text[start:end]:
                # The base vocabulary also has this control token, and the model has merged the
                # quoted characters back into it. Spell it out one character at a time.
                for character in control:
                    for token in tokenizer.model.tokenize(character):
                        yield TokenSpan(token.id, start, end, word)
            else:
                yield TokenSpan(token_id, start, end, word)

    def _encode_between_marks(self, text: str) -> list[int]:
        """Tokenize each stretch between quote marks separately, which splits every quoted token.

        This is the fallback when there is no unquoting tokenizer. SentencePiece adds a space at the
        start of a text, so a line break is put before each stretch to absorb it.
        """
        first, *stretches = text.split(QUOTE_MARK)
        token_ids = self._encode_plain(first)
        num_lead_tokens = len(self._line_break)
        for stretch in stretches:
            with_lead = self._encode_plain("\n" + stretch)
            is_apart = with_lead[:num_lead_tokens] == self._line_break
            token_ids += with_lead[num_lead_tokens:] if is_apart else self._encode_plain(stretch)
        return token_ids

    def with_special_tokens(self, token_ids: list[int]) -> list[int]:
        """Add the tokens that the tokenizer puts around any text, such as BOS."""
        sample = self._encode_plain("a")
        framed = list(self._tokenizer.encode("a", add_special_tokens=True))
        start = framed.index(sample[0])
        return framed[:start] + token_ids + framed[start + len(sample) :]

    def _encode_plain(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))


def _unquoting_tokenizer(tokenizer: Any, control_tokens: Mapping[int, str]) -> Tokenizer | None:
    """Build a tokenizer that looks for control tokens first, and then deletes the quote marks.

    It shares the model's vocabulary, and has no post-processor, which would trim the offsets.
    Return None if the model's tokenizer is written in Python, or if the two disagree on a sample.
    """
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, Tokenizer):
        return None
    unquoting = Tokenizer(backend.model)
    steps = [normalizers.Replace(QUOTE_MARK, "")]
    if backend.normalizer is not None:
        steps.append(backend.normalizer)
    unquoting.normalizer = normalizers.Sequence(steps)
    if backend.pre_tokenizer is not None:
        unquoting.pre_tokenizer = backend.pre_tokenizer
    added_tokens = sorted(backend.get_added_tokens_decoder().items())
    unquoting.add_tokens(
        [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and token_id not in control_tokens,
            )
            for token_id, token in added_tokens
        ]
    )
    samples = [f"a{space}{token}{space}b" for _, token in added_tokens for space in ("", " ")]
    for text in ("A b\n", *samples):
        if unquoting.encode(text).ids != tokenizer.encode(text, add_special_tokens=False):
            return None
    return unquoting
