"""What an engine's process imports, and what a reload takes over from an earlier engine."""

import subprocess
import sys
from pathlib import Path

import pytest

from launcher.engine.backends.cuda.graph import GraphCache
from launcher.engine.backends.kernel_check.error_report import ErrorReport
from launcher.engine.core import capacity_profiler as profiler
from launcher.engine.core.reload import reload_engine
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.messages import Start
from launcher.engine.protocol.request import Request, SamplingParams
from launcher.hardware.gauge import Reading
from launcher.memory.grammars import Grammar
from launcher.text.processor import Processor
from tests.support.commands import environment
from tests.support.plans import plan_for, run, start


@pytest.mark.e2e
def test_an_engine_imports_no_transformers_until_something_calls_for_it(tiny):
    script = f"""if True:
        import sys
        sys.modules["torch"] = None
        from launcher.engine.model.light_import import import_models_only
        import_models_only()
        import launcher.engine.core.startup
        from launcher.engine.sizing.measure import size_model
        assert not size_model("{tiny()}", [None], None, None, False)[0].unsupported_reason
        print(sorted({{"transformers", "huggingface_hub", "rich"}} & sys.modules.keys()))
        from mlx_lm import load
        print(type(load("{tiny()}")[1]).__name__)
    """
    output = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True)
    assert output.split() == ["[]", "TokenizerWrapper"]


def reloaded(plan, earlier, monkeypatch):
    """Reload the plan's engine. The test fails if anything is checked or profiled again."""

    def forbidden(*_):
        pytest.fail("the earlier engine has done this")

    for owner, name in ((ErrorReport, "check"), (GraphCache, "check"), (profiler, "profile_run")):
        monkeypatch.setattr(owner, name, forbidden)
    folders = [Path(plan.settings.model.name)] * (2 if plan.settings.model.draft else 1)
    vocabulary = Processor(folders[0], plan.fit.model_spec, False).vocabulary
    message = Start(EngineConfig.from_plan(plan), folders, vocabulary, earlier=earlier)
    return reload_engine(message, lambda: Reading(None, None))[0]


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_reloaded_engine_has_the_same_capacity_and_answers(tiny, monkeypatch, family):
    plan = plan_for(tiny(family), {"batch.prefill_step": 16})
    first, engine_info = start(plan)
    requests = [Request(n, [n + 1] * 20, 6, SamplingParams(logprobs=0)) for n in range(2)]
    expected = run(first, requests)
    engine = reloaded(plan, engine_info, monkeypatch)
    assert engine.scheduler.capacity == engine_info.capacity
    assert engine.scheduler.vocabulary  # for thinking budgets
    assert run(engine, requests) == expected
    (output,) = run(engine, [Request(5, [1], 1, grammar=Grammar('start: "q"'))])[5]
    assert (
        output.token.id
        == Processor(tiny(family), plan.fit.model_spec, False).encode("q", 9, False)[0]
    )
