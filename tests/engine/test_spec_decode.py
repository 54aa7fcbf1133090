"""Lookup, and the rule that turns speculation off."""

from array import array

import pytest

from launcher.engine.scheduling.ngram_proposer import propose_ngram
from launcher.engine.scheduling.spec_decode import SpecThrottle


@pytest.mark.parametrize(
    ("text", "guess"),
    [
        ("the quick fox; the qu", "ick fo"),
        ("abcd. bcx. abc", "d. "),  # the longest match, though another is later
        ("abc1 abc2.abc", "2.a"),  # the latest of equals
        ("ab-ab", ""),
        ("aaaaaaaaaaaa", "aaaaaaa"),
        ("xabcabcabc", "abcabc"),
        ("a", ""),
    ],
)
def test_what_is_looked_up(text, guess):
    tokens = array("i", map(ord, text))
    assert "".join(map(chr, propose_ngram(tokens, 7))) == guess
    tokens.append(0)  # no view of it is left behind


def seconds_for(tokens, payoff, gain):
    """A plain step takes a second. One with guesses takes three, and gives `gain` tokens."""
    seconds = 0
    while tokens > 0:
        if payoff.allows:
            payoff.note_speculative(3, gain)
            seconds, tokens = seconds + 3, tokens - gain
        else:
            payoff.note_plain(1)
            seconds, tokens = seconds + 1, tokens - 1
    return seconds


def test_speculation_that_loses_costs_a_hundredth_and_comes_back_when_it_wins():
    payoff = SpecThrottle()
    assert seconds_for(5000, payoff, gain=1) < 5000 * 1.012
    assert seconds_for(5000, payoff, gain=6) < 5000 * 0.53
