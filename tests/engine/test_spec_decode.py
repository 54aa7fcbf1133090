"""N-gram drafts, and the throttle that turns speculative decoding off."""

from array import array
from random import Random

import pytest

from launcher.engine.scheduling.draft_depth import DraftDepth
from launcher.engine.scheduling.ngram_proposer import propose_ngram
from launcher.engine.scheduling.spec_throttle import SpecThrottle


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


def test_one_stall_does_not_end_speculation_that_wins():
    throttle = SpecThrottle()
    seconds_for(100, throttle, gain=6)
    throttle.note_speculative(500, 6)
    assert throttle.allows


def test_compiling_at_each_new_depth_does_not_end_speculation_before_it_has_won_anything():
    throttle = SpecThrottle()
    for _ in range(2):
        throttle.note_plain(1)
    for _ in range(5):
        throttle.note_speculative(50, 2)
    assert throttle.allows
    for _ in range(2):
        throttle.note_speculative(50, 2)
    assert not throttle.allows  # steps that are always that slow do end it


def test_the_slow_plain_steps_at_a_batchs_start_do_not_hide_a_loss():
    throttle = SpecThrottle()
    for seconds in (2, 2):
        throttle.note_plain(seconds, is_steady=False)
    assert throttle.allows  # as it must while the batch is scheduled anew at every step
    throttle.note_plain(1)
    for seconds in (2, 2):
        throttle.note_plain(seconds, is_steady=False)
    assert seconds_for(5000, throttle, gain=2) < 5000 * 1.012


@pytest.mark.parametrize(
    ("num_context_tokens", "age", "is_kept"),
    [(19_000, 100, True), (90_000, 100, True), (10_000, 100, False), (20_000, 600, False)],
)
def test_a_new_batch_speculates_at_once_unless_the_old_times_may_flatter_it(
    num_context_tokens, age, is_kept
):
    throttle = SpecThrottle()
    for _ in range(2):
        throttle.note_plain(1, num_context_tokens=20_000)
    seconds_for(6 * age, throttle, gain=6)
    throttle.note_batch_change(num_context_tokens)
    assert throttle.allows == is_kept


def test_a_batchs_first_step_loses_at_most_one_plain_step():
    throttle = SpecThrottle()
    for _ in range(2):
        throttle.note_plain(1)
    throttle.note_batch_change(0)
    for seconds in (5, 5, 3.9):
        throttle.note_speculative(seconds, 3)
    assert throttle.allows
    throttle.note_speculative(4, 3)
    assert not throttle.allows


def adaptive_speed(depths, throttle, rate, seconds_per_draft_token, num_tokens=4000):
    """Return the tokens a second of one sequence, where a plain step takes 1 s."""
    random = Random(0)
    tokens = seconds = 0
    while tokens < num_tokens:
        depth = depths.choose(1) if throttle.allows else 0
        accepted = next((index for index in range(depth) if random.random() > rate), depth)
        step_seconds = 1 + depth * seconds_per_draft_token
        if depth:
            depths.note(1, [(depth, accepted)], step_seconds)
            throttle.note_speculative(step_seconds, 1 + accepted)
        else:
            throttle.note_plain(step_seconds)
        tokens += 1 + accepted
        seconds += step_seconds
    return tokens / seconds


@pytest.mark.parametrize("cost", [0.02, 0.1, 0.3, 1.0])
@pytest.mark.parametrize("rate", [0.0, 0.3, 0.75, 0.95])
def test_the_depth_comes_close_to_the_best_and_never_loses_three_percent(rate, cost):
    best = max(sum(rate**n for n in range(depth + 1)) / (1 + depth * cost) for depth in range(16))
    speed = adaptive_speed(DraftDepth(15), SpecThrottle(), rate, cost)
    assert speed > max(0.9 * best, 0.97)


def test_the_depth_follows_the_text_and_leaves_room_for_the_batch():
    depths = DraftDepth(7)
    throttle = SpecThrottle()
    adaptive_speed(depths, throttle, 0.4, 0.15, 500)
    assert depths.choose(1) <= 2
    adaptive_speed(depths, throttle, 0.98, 0.15, 2000)
    assert depths.choose(1) >= 5
    assert [depths.choose(num_seqs) for num_seqs in (4, 8, 16)] == [7, 3, 1]
