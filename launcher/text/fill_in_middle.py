"""Prompts that ask a code model for the text between a prefix and a suffix (fill in the middle)."""

from collections.abc import Callable
from typing import Any, NamedTuple

from launcher.text.prompt import BadPrompt


class _Format(NamedTuple):
    """The markers that come before the prefix, before the suffix, and before the completion."""

    prefix: str
    suffix: str
    middle: str = ""
    suffix_first: bool = False

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.prefix, self.suffix, self.middle) if marker]


_FORMATS = (
    _Format("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    _Format("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    _Format("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Format("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    _Format("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Format("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Format("[PREFIX]", "[SUFFIX]", suffix_first=True),  # Codestral
)
# Models end the middle with one of these, which a chat model's configuration may not name.
_END_MARKERS = (
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|EOT|>", "▁<EOT>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>", "<repo_name>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
)

Encode = Callable[[str], list[int]]


class FillInMiddle:
    """The fill-in-the-middle format of one tokenizer, found from its added tokens."""

    def __init__(self, tokenizer: Any) -> None:
        added_tokens = tokenizer.added_tokens_decoder.items()
        self._token_ids = {str(text): token_id for token_id, text in added_tokens}
        formats = (known for known in _FORMATS if self._token_ids.keys() >= set(known.markers))
        self._format = next(formats, None)
        self._adds_space = "".join(tokenizer.tokenize("a")).startswith("▁")
        markers = self._format.markers if self._format else []
        self._marker_tokens = frozenset(self._token_ids[marker] for marker in markers)
        self.stop_tokens = self._marker_tokens.union(
            self._token_ids[marker] for marker in _END_MARKERS if marker in self._token_ids
        )

    def tokens(self, prefix: str, suffix: str, encode: Encode) -> list[int]:
        """Return the prompt, without BOS. `encode` must spell control tokens as plain text."""
        if not self._format:
            raise BadPrompt(
                "This model cannot fill in the middle: its tokenizer has no markers for that, such "
                "as <|fim_prefix|>. Leave out `suffix`, or use a code model such as Qwen2.5-Coder.",
                "suffix",
            )
        parts = [
            (self._format.prefix, encode(prefix)),
            (self._format.suffix, self._encode_suffix(suffix, encode)),
        ]
        tokens = []
        for marker, text_tokens in reversed(parts) if self._format.suffix_first else parts:
            if not self._marker_tokens.isdisjoint(text_tokens):  # as Code Llama's <FILL_ME> does
                raise BadPrompt("The tokenizer reads a part of this text as a marker. Remove it.")
            tokens += [self._token_ids[marker], *text_tokens]
        if self._format.middle:
            tokens.append(self._token_ids[self._format.middle])
        return tokens

    def _encode_suffix(self, suffix: str, encode: Encode) -> list[int]:
        """Tokenize the suffix without the space that SentencePiece may put before a text."""
        if self._adds_space:
            line_break = encode("\n")  # it takes the space, and is then cut off
            tokens = encode("\n" + suffix)
            if tokens[: len(line_break)] == line_break:
                return tokens[len(line_break) :]
        return encode(suffix)
