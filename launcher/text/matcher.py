"""llguidance's tables for one vocabulary, from which a matcher is made for each grammar."""

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from launcher.text.rules import LIMITS
from launcher.text.vocabulary import Vocabulary

_SPECIAL = b"\xff"  # llguidance's mark for a token that matches no text
# Tokens that fit these are allowed in bulk inside a string. The default four take twice the memory.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}']


class Tables:
    def __init__(self, vocabulary: Vocabulary) -> None:
        source = TokenizerWrapper(_Spelling(vocabulary))
        self._tokenizer = LLTokenizer(source, eos_token=list(vocabulary.stops), slices=_SLICES)

    def matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)


class _Spelling:
    """Stands in for a tokenizer. Our grammars force no tokens, so any spelling will do."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        spelled = vocabulary.tokens()
        self.eos_token_id = vocabulary.stops[0]
        self.tokens = [
            data if data and data[:1] != _SPECIAL else _SPECIAL + b"<[%d]>" % token
            for token, data in enumerate(spelled)
        ]
        self._single = {data[0]: token for token, data in enumerate(spelled) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._single[byte] for byte in text if byte in self._single]
