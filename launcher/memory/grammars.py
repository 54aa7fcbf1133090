"""The limits on a grammar, and the host memory that llguidance takes within them.

The sizes were measured on x86-64 Linux, with vocabularies of 49,000 and 250,000 tokens.
"""

from dataclasses import dataclass

from launcher.settings.sizes import KIB, MIB

MAX_GRAMMAR_BYTES = 256 * KIB
MAX_LEXER_STATES = 32_768  # llguidance creates states during decoding, and keeps them
MAX_COMPILE_SECONDS = 5  # of CPU time, for one grammar
CHECKER_PROCESS_BYTES = 28 * MIB  # Python and llguidance, before any grammar is compiled

_TABLE_BYTES_PER_TOKEN = 360  # at the peak, while the token tables are built
_LEXER_STATE_BYTES = 512
_PARSER_BYTES_PER_TOKEN = 448
_PARSER_BYTES_PER_BRANCH = 32  # for each token: the parser keeps every branch that was open


@dataclass(frozen=True)
class Grammar:
    """A grammar in llguidance's Lark, with the sizes that its limits and memory follow from."""

    text: str
    num_branches: int = 0  # at most this many properties or alternatives are open at once
    compiled_bytes: int = 0  # what compiling it took, as the grammar checker measured
    max_lexer_states: int = MAX_LEXER_STATES


def lexer_state_limit(grammar_memory: int) -> int:
    """Return the limit on lexer states, lowered where the budget cannot spare the full one."""
    return min(grammar_memory // 4 // _LEXER_STATE_BYTES, MAX_LEXER_STATES)


def tables_bytes(vocab_size: int) -> int:
    """Return the memory of llguidance's token tables, which all grammars share."""
    return _TABLE_BYTES_PER_TOKEN * vocab_size


def matcher_bytes(grammar: Grammar, num_completion_tokens: int) -> int:
    """Return the memory to reserve for constraining one completion of this length."""
    lexer_bytes = _LEXER_STATE_BYTES * grammar.max_lexer_states
    token_bytes = _PARSER_BYTES_PER_TOKEN + _PARSER_BYTES_PER_BRANCH * grammar.num_branches
    return grammar.compiled_bytes + lexer_bytes + token_bytes * num_completion_tokens
