"""N-gram drafts, and the throttle that turns speculative decoding off."""

from array import array

import pytest

from launcher.engine.scheduling.ngram_proposer import propose_ngram
from launcher.engine.scheduling.spec_decode import SpecThrottle


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ("the quick fox; the qu", "ick fo"),
        ("abcd. bcx. abc", "d. "),  # the longest match, though another is later
        ("abc1 abc2.abc", "2.a"),  # the latest of equally long matches
        ("ab-ab", ""),
        ("aaaaaaaaaaaa", "aaaaaaa"),
        ("xabcabcabc", "abcabc"),
        ("a", ""),
    ],
)
def test_an_ngram_draft_continues_the_longest_match(text, draft):
    tokens = array("i", map(ord, text))
    assert "".join(map(chr, propose_ngram(tokens, 7))) == draft
    tokens.append(0)  # this raises if a NumPy view of the array is still alive


def seconds_for(tokens, throttle, gain):
    """Time a decode. A plain step takes 1 s, and a speculative one 3 s for `gain` tokens."""
    seconds = 0
    while tokens > 0:
        if throttle.allows:
            throttle.note_speculative(3, gain)
            seconds += 3
            tokens -= gain
        else:
            throttle.note_plain(1)
            seconds += 1
            tokens -= 1
    return seconds


def test_speculation_that_loses_costs_a_hundredth_and_comes_back_when_it_wins():
    throttle = SpecThrottle()
    assert seconds_for(5000, throttle, gain=1) < 5000 * 1.012
    assert seconds_for(5000, throttle, gain=6) < 5000 * 0.53
