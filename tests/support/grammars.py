"""Building grammars in the test's own process, for schemas that cannot crash or hang it."""

from functools import cache

from launcher.text.grammar.matcher import BYTE_VOCABULARY, TokenTables, find_fault
from launcher.text.grammar.spec import build_grammar
from launcher.text.prompt import BadPrompt


@cache
def _tables():
    return TokenTables(BYTE_VOCABULARY)


def _check(grammar):
    if fault := find_fault(_tables().matcher(grammar)):
        raise BadPrompt(fault)
    return grammar


def grammar_of(prompt):
    """Return the Grammar that a server would give the engine for this prompt, or None."""
    return prompt.grammar_spec and build_grammar(prompt.grammar_spec, _check)
