"""llguidance's tables for one vocabulary, from which a matcher is made for each grammar."""

import os
import re
from array import array
from random import Random

from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from launcher.memory.grammars import Grammar
from launcher.settings.sizes import MIB
from launcher.text.grammar.vocabulary import Vocabulary

# llguidance recurses. The engine has the larger stack, so a grammar that compiled in the checker's
# process cannot overflow it.
CHECKER_STACK_BYTES = 8 * MIB
ENGINE_STACK_BYTES = 64 * MIB
# One token for each byte, and a stop token. With it, a grammar is checked for any model.
BYTE_VOCABULARY = Vocabulary(bytes(range(256)), array("H", [1] * 256 + [0]), (256,))

_TRIAL_BYTES = 64  # of a random completion: enough to pass a call's name and reach its arguments
_OVER_LIMIT = re.compile("too many|too complex|max is", re.IGNORECASE)
_MAX_TOKEN_BYTES = 1000  # llguidance panics over a longer token, so no grammar allows one
_SPECIAL = b"\xff"  # llguidance's mark for a token that matches no text
# Tokens that fit these are allowed in bulk inside a string. The default four take twice the memory.
_SLICES = [r'[^"\\\x00-\x1F\x7F]{1,30}']


class TokenTables:
    """llguidance's view of one vocabulary. It is costly to build, so all matchers share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        source = TokenizerWrapper(_TokenizerAdapter(vocabulary))
        self._tokenizer = LLTokenizer(source, eos_token=list(vocabulary.stops), slices=_SLICES)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        """Compile a grammar. Only the grammar checker's process may compile an unchecked one."""
        return LLMatcher(self._tokenizer, grammar.text, log_level=0, limits=_limits(grammar))


class BackgroundConsumer:
    """Advances a matcher without holding the GIL, which `LLMatcher.consume_token` keeps.

    llguidance releases the GIL only for a batch of two or more, so a dummy matcher that is in the
    error state fills the batch.
    """

    def __init__(self, tables: TokenTables) -> None:
        os.environ["RUST_MIN_STACK"] = str(ENGINE_STACK_BYTES)  # for the executor's thread
        self._executor = LLExecutor(1)
        self._filler = tables.matcher(Grammar("start: missing_rule"))

    def consume_token(self, matcher: LLMatcher, token: int) -> None:
        batch = [(matcher, token), (self._filler, token)]
        self._executor.consume_token_par(batch)


def find_fault(matcher: LLMatcher) -> str:
    """Return why a new matcher's grammar is unusable, as a clause for an error, or "" if usable.

    This also walks the start of a random completion, because llguidance checks its parser's limits
    only when it computes a mask.
    """
    if matcher.is_error():
        return describe_error(matcher)
    random = Random(0)
    for _ in range(_TRIAL_BYTES):
        allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if not allowed:
            break
        matcher.consume_token(random.choice(allowed))
    return describe_error(matcher) if _OVER_LIMIT.search(matcher.get_error()) else ""


def describe_error(matcher: LLMatcher) -> str:
    """Return llguidance's error as a short clause, without its quotation of the grammar."""
    reason = re.split(r"\n\s*(?:\d+ \||<)", matcher.get_error())[0]
    reason = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", reason)
    reason = re.sub(r"\. Enable 'coerce_one_of'.*", " where their choices may overlap", reason)
    return " ".join(reason.split())[:300].rstrip(".")


def _limits(grammar: Grammar) -> LLParserLimits:
    """Return llguidance's defaults, raised for a grammar with hundreds of optional properties."""
    defaults = LLParserLimits()
    branches = grammar.num_branches
    return LLParserLimits(
        max_items_in_row=defaults.max_items_in_row + 6 * branches,
        step_max_items=defaults.step_max_items + 1000 * branches,
        step_lexer_fuel=defaults.step_lexer_fuel + 1000 * branches,
        initial_lexer_fuel=defaults.initial_lexer_fuel + 1000 * branches,
        max_lexer_states=grammar.max_lexer_states,
        verbose_errors=False,
    )


class _TokenizerAdapter:
    """The tokenizer interface that llguidance needs, built from a Vocabulary.

    It tokenizes text byte by byte. That is enough, because our grammars never force tokens.
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        token_bytes = vocabulary.tokens()
        self.eos_token_id = vocabulary.stops[0]
        self.tokens = [
            data
            if 0 < len(data) <= _MAX_TOKEN_BYTES and data[:1] != _SPECIAL
            else _SPECIAL + b"<[%d]>" % token
            for token, data in enumerate(token_bytes)
        ]
        self._token_by_byte = {
            data[0]: token for token, data in enumerate(token_bytes) if len(data) == 1
        }

    def __call__(self, text: bytes) -> list[int]:
        return [self._token_by_byte[byte] for byte in text if byte in self._token_by_byte]
