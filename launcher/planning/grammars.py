"""The limits on a grammar, and the host memory that llguidance takes within them.

The sizes were measured on x86-64 Linux, with vocabularies of 49,000 and 250,000 tokens.
"""

from launcher.settings.sizes import KIB

MAX_GRAMMAR_BYTES = 256 * KIB
MAX_LEXER_STATES = 32_768  # they are made as the answer goes, and kept

_TABLE_BYTES_PER_TOKEN = 360  # at the peak, while they are built
_LEXER_STATE_BYTES = 512
_COMPILED_BYTES_PER_BYTE = 72
_PARSER_BYTES_PER_TOKEN = 448


def tables_bytes(vocab_size: int) -> int:
    return _TABLE_BYTES_PER_TOKEN * vocab_size


def matcher_bytes(grammar_bytes: int, answer_tokens: int) -> int:
    compiled = _COMPILED_BYTES_PER_BYTE * grammar_bytes
    lexer = _LEXER_STATE_BYTES * MAX_LEXER_STATES
    return compiled + lexer + _PARSER_BYTES_PER_TOKEN * answer_tokens
