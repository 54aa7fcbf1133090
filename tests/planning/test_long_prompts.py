"""A long prompt where attention is not fused: its ledger, and the chunks that it is read in."""

import pytest

from launcher.cli.plan_view import headline
from launcher.engine.protocol.request import Request
from launcher.memory import score_limit
from launcher.planning.ledger import ACTIVATIONS, PROMPT_CACHE
from launcher.reports.explain import explain
from launcher.settings.sizes import GIB, MIB
from tests.support.models import write_config
from tests.support.plans import plan_for
from tests.support.simulation import Simulation

# Metal does not fuse attention with heads of this size.
WIDE_HEADS = {"head_dim": 256, "num_attention_heads": 16, "num_key_value_heads": 2}


@pytest.mark.parametrize("context", [None, 30_000])
@pytest.mark.parametrize("budget_gib", [2, 40])
def test_the_ledger_is_for_the_context_that_the_headline_names(tmp_path, budget_gib, context):
    write_config(tmp_path, **WIDE_HEADS, max_position_embeddings=262_144)
    budget = {"memory.budget_gib": budget_gib}
    plan = plan_for(tmp_path, budget, profile="m-series-64g", hardware=None, context=context)
    document = explain(plan)
    named = context or plan.settings.kv.max_context
    sizes = {line.name: line.bytes for line in plan.model.ledger}
    assert plan.model.context == named
    assert f" {named:,} tokens" in headline(document | document["model"]).plain
    assert sum(sizes.values()) <= plan.budget.bytes
    assert sizes[ACTIVATIONS] < 5 * GIB
    assert sizes[PROMPT_CACHE] > (budget_gib - 12) * GIB


def test_chunks_shrink_as_the_context_grows(monkeypatch):
    monkeypatch.setattr(score_limit, "MAX_SCORES_BYTES", 4 * MIB)  # a score takes 4 bytes here
    simulation = Simulation(500, batch__prefill_step=1024)
    simulation.add(Request(0, list(range(7)) * 1200, max_tokens=1))
    sizes = [len(simulation.step().scheduled_seqs[0].tokens) for _ in range(44)]
    assert sizes == [1024, 512, 512, *[256] * 8, *[128] * 33]
