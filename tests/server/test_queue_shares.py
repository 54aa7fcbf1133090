from contextlib import ExitStack

from server.http.queue_shares import QueueShares


def fill(shares, stack, name, amount=1):
    count = 0
    while shares.has_room(name, amount):
        stack.enter_context(shares.hold(name, amount))
        count += 1
    return count


def test_one_model_may_use_all():
    with ExitStack() as stack:
        assert fill(QueueShares(56, ["a"]), stack, "a") == 56


def test_a_flood_leaves_each_other_model_its_part_and_gives_its_own_back():
    shares = QueueShares(60, ["flooded", "pinned", "third"])
    with ExitStack() as stack:
        assert [fill(shares, stack, name) for name in ("flooded", "pinned", "third")] == [
            40,
            10,
            10,
        ]
    with ExitStack() as stack:
        assert fill(shares, stack, "pinned") == 40


def test_a_models_only_request_may_take_everything():
    with ExitStack() as stack:
        assert fill(QueueShares(60, ["a", "b"]), stack, "a", 60) == 1
