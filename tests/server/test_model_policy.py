"""The policy for several models, in simulated time."""

from dataclasses import dataclass, field

from hypothesis import given, settings
from hypothesis import strategies as st

from server.models.loans import Loan
from server.models.policy import LINGER_SECONDS, TURN_LOADS, ModelState, decide

TICK = 0.25
LOAD = 2.0
STOP = 0.5
REPAY = 0.5


@dataclass(eq=False)
class Request:
    model: str
    arrival: float
    seconds: float = 0.5
    think: float | None = None  # its client sends another so long after the answer
    began: float | None = None


@dataclass
class World:
    """Engines that take LOAD to start and STOP to end, and answer all their requests at once."""

    models: list[ModelState]
    shareable_bytes: int
    requests: list[Request]
    now: float = 0
    answered: list[Request] = field(default_factory=list)
    events: list[tuple[str, str]] = field(default_factory=list)
    engines: dict[str, float] = field(default_factory=dict)  # when each one's start or end is due
    borrowed: dict[str, int] = field(default_factory=dict)  # each engine fills its loan at once
    repayments: dict[str, float] = field(default_factory=dict)  # when each is due

    def run(self, seconds):
        for _ in range(int(seconds / TICK)):
            for model in self.models:
                self._serve(model)
            for model in decide(self.models, self.shareable_bytes, self.now):
                if model.state in ("loading", "stopping"):
                    assert not (model.pinned and model.state == "stopping")
                    assert not any(request.began is not None for request in self._arrived(model))
                    self.events.append((model.state, model.name))
                    self.engines[model.name] = self.now + (
                        LOAD if model.state == "loading" else STOP
                    )
            for model in self.models:
                self._borrow(model)
            held = [model.share_bytes for model in self.models if model.name in self.engines]
            assert sum(held) + sum(self.borrowed.values()) <= self.shareable_bytes
            self.now += TICK
        return self

    def named(self, state):
        return [name for new_state, name in self.events if new_state == state]

    @property
    def longest_wait(self):
        began = [
            (request, self.now if request.began is None else request.began)
            for request in self.answered + self.requests
        ]
        return max(at - request.arrival for request, at in began)

    def _arrived(self, model):
        return [
            request
            for request in self.requests
            if request.model == model.name and request.arrival <= self.now
        ]

    def _borrow(self, model):
        name = model.name
        if model.loan.granted_bytes >= self.borrowed.get(name, 0) or name not in self.engines:
            self.borrowed[name] = model.loan.granted_bytes
            self.repayments.pop(name, None)
        elif self.now >= self.repayments.setdefault(name, self.now + REPAY):
            self.borrowed[name] = model.loan.granted_bytes
            del self.repayments[name]
            model.loan.note_repaid()

    def _serve(self, model):
        if model.state == "loading" and self.now >= self.engines[model.name]:
            model.note_ready(self.now)
        if model.state == "stopping" and self.now >= self.engines[model.name]:
            del self.engines[model.name]
            model.note_ended()
        for request in self._arrived(model):
            if request.began is None and model.state == "open":
                request.began = self.now
            elif request.began is not None and self.now >= request.began + request.seconds:
                self.requests.remove(request)
                self.answered.append(request)
                if (think := request.think) is not None:
                    self.requests.append(
                        Request(model.name, self.now + think, request.seconds, think)
                    )
        admitted = sum(request.began is not None for request in self._arrived(model))
        model.note_requests(admitted, len(self._arrived(model)) - admitted, self.now)


def models(**shares):
    return [ModelState(name, share) for name, share in shares.items()]


def in_turn(*names):
    return [Request(name, 10 * number) for number, name in enumerate(names)]


def test_models_that_fit_together_stay_and_serve_at_once():
    world = World(models(a=5, b=5), 10, [Request(name, 0, think=0) for name in "ab"]).run(60)
    assert (world.named("loading"), world.named("stopping")) == (["a", "b"], [])
    assert world.longest_wait == LOAD


def test_the_idle_one_that_was_used_longest_ago_leaves():
    world = World(models(a=5, b=5, c=5), 10, in_turn("a", "b", "a", "c", "b")).run(60)
    assert (world.named("loading"), world.named("stopping")) == ([*"abcb"], [*"ba"])


def test_a_small_model_stays_where_its_leaving_would_not_help():
    world = World(models(small=2, a=8, b=8), 10, in_turn("small", "a", "b")).run(40)
    assert world.named("stopping") == ["a"]


def test_an_idle_model_leaves_before_a_busy_one_that_came_earlier():
    requests = [Request("a", 0, seconds=100), Request("b", 10), Request("c", 20)]
    assert World(models(a=5, b=5, c=5), 10, requests).run(40).named("stopping") == ["b"]


def test_a_model_that_falls_idle_leaves_in_place_of_one_with_a_long_answer():
    requests = [Request("a", 0, 100), Request("b", 5, 20), Request("c", 15), Request("a", 16)]
    world = World(models(a=5, b=5, c=5), 10, requests).run(40)
    assert (world.named("stopping"), len(world.answered)) == (["b"], 3)


def test_two_busy_models_take_turns_of_many_requests():
    clients = [Request(name, 0, think=LINGER_SECONDS / 2) for name in "ab"]
    world = World(models(a=6, b=6), 10, clients).run(300)
    served = [sum(request.model == name for request in world.answered) for name in "ab"]
    assert min(served) > 0.9 * max(served)
    assert len(world.answered) >= 5 * len(world.named("loading"))
    assert world.longest_wait <= (2 + TURN_LOADS) * LOAD + 2 * STOP + 1.5


def test_one_slow_load_does_not_lengthen_a_turn_but_slow_loads_do():
    model = ModelState("a", 1)
    turns = []
    for seconds in (4, 30, 4, 30, 30):
        model.note_ready(seconds)
        turns.append((model.turn_ends - seconds) / TURN_LOADS)
    assert turns == [4, 4, 4, 4, 30]


def test_an_idle_model_gives_up_the_rest_of_its_turn():
    world = World(models(a=6, b=6), 10, [Request("a", 0), Request("b", 0)]).run(20)
    assert world.longest_wait == LOAD + 0.5 + LINGER_SECONDS + STOP + LOAD


def test_a_small_model_loads_while_a_large_one_waits_for_room():
    requests = [Request("a", 0, seconds=100), Request("b", 10), Request("small", 20)]
    world = World(models(a=8, b=8, small=2), 10, requests).run(40)
    assert [request.model for request in world.answered] == ["small"]


def test_a_closed_model_opens_again_when_its_rival_loses_its_client():
    rival = Request("b", 10)
    world = World(models(a=6, b=6), 10, [Request("a", 0, 100), rival, Request("a", 11)]).run(20)
    assert not world.answered
    world.requests.remove(rival)
    assert (len(world.run(2).answered), world.events) == (1, [("loading", "a")])


def test_the_idle_timeout_counts_from_the_last_answer():
    world = World([ModelState("a", 1, idle_timeout=10)], 10, [Request("a", 0, seconds=30)])
    assert world.run(LOAD + 39).named("stopping") == []
    assert world.run(2).named("stopping") == ["a"]


def test_a_model_that_failed_rests_for_longer_each_time_and_pushes_no_other_out():
    broken = ModelState("broken", 6)
    sound = ModelState("sound", 6, state="open", turn_ends=0)
    broken.note_failure(0)
    broken.note_failure(5)
    broken.note_requests(0, 1, 6)
    assert decide([broken, sound], 10, 14.9) == []
    assert (decide([broken, sound], 10, 15), sound.state) == ([sound], "stopping")


def test_loaded_models_borrow_the_free_room_and_repay_it_before_another_loads():
    chat = ModelState("chat", 30, pinned=True, loan=Loan(70))
    small = ModelState("small", 10, idle_timeout=5, loan=Loan(5))
    large = ModelState("large", 60, loan=Loan(10))
    world = World([chat, small, large], 100, [Request("small", 10), Request("large", 30)])
    assert world.run(9).borrowed == {"chat": 70, "small": 0, "large": 0}
    assert world.run(6).borrowed == {"chat": 55, "small": 5, "large": 0}
    assert world.run(14).borrowed == {"chat": 70, "small": 0, "large": 0}
    assert world.run(10).borrowed == {"chat": 4, "small": 0, "large": 6}
    assert LOAD + REPAY <= world.longest_wait <= LOAD + REPAY + TICK


def test_a_swap_recalls_only_what_the_incoming_model_needs():
    chat = ModelState("chat", 30, pinned=True, loan=Loan(70))
    world = World([chat, *models(a=40, b=40)], 100, in_turn("a", "b")).run(5)
    assert {world.run(TICK).borrowed["chat"] for _ in range(60)} == {30}
    assert world.named("loading") == ["chat", "a", "b"]


@settings(max_examples=60)
@given(st.data())
def test_under_any_load_the_room_holds_and_nobody_starves(data):
    shares = data.draw(st.lists(st.integers(1, 10), min_size=2, max_size=5))
    pinned = data.draw(st.integers(1, 5))
    models = [ModelState("pinned", pinned, pinned=True)] + [
        ModelState(str(number), share, idle_timeout=data.draw(st.sampled_from([None, 0.25, 3])))
        for number, share in enumerate(shares)
    ]
    for model in models:
        model.loan = Loan(data.draw(st.sampled_from([0, 2, 10])))
    client = st.builds(
        Request,
        st.sampled_from([model.name for model in models]),
        st.integers(0, 20),
        st.sampled_from([0.25, 1, 3]),
        st.sampled_from([None, 0, 0.25, 1, 5]),
    )
    world = World(models, 10 + pinned, data.draw(st.lists(client, min_size=4, max_size=12))).run(
        150
    )
    assert world.named("loading").count("pinned") == 1
    assert world.longest_wait <= len(shares) * (
        (1 + TURN_LOADS) * LOAD + 3 + STOP + REPAY + 3 * TICK
    )
