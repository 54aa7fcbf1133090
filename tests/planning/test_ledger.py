"""Every sum of fixed costs comes from one list."""

import pytest

from launcher.planning import ledger
from launcher.settings.sizes import GIB, MIB
from tests.support.plans import plan_for


@pytest.fixture
def add_cost(monkeypatch):
    def add(category, size_bytes):
        cost = ledger.FixedCost("new use", category, lambda *_: size_bytes, lambda _: "a test")
        monkeypatch.setattr(ledger, "FIXED_COSTS", (*ledger.FIXED_COSTS, cost))

    return add


def test_a_new_cost_is_listed_and_taken_from_the_requests(tiny, add_cost):
    estimate = plan_for(tiny()).fit
    before = estimate.available_bytes(256)
    add_cost("engine", 7 * MIB)
    assert estimate.available_bytes(256) == before - 7 * MIB
    assert ledger.Line("new use", 7 * MIB, "a test") in plan_for(tiny()).model.ledger


def test_a_new_cost_appears_in_the_shortfall(tiny, add_cost):
    add_cost("weights", 100 * GIB)
    assert ": 100.00 GiB weights + " in plan_for(tiny(), advice=False).model.shortfall


def test_a_new_server_cost_is_in_the_ledger_that_several_models_share(tiny, add_cost):
    add_cost("server", 7 * MIB)
    plan = plan_for(None, {"models.a.name": str(tiny()), "models.b.name": str(tiny())})
    assert ledger.Line("new use", 7 * MIB, "a test") in plan.multi_model.ledger
