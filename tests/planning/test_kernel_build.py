"""The compiler of the CPU kernels runs only where the budget holds it."""

from dataclasses import replace

import pytest

from launcher.engine.core.checked_load import load_checked
from launcher.engine.protocol.config import EngineConfig
from launcher.hardware import kernel_build
from tests.support.plans import MACHINE, plan_for


def machine(needs_build):
    return replace(MACHINE, compiler="g++", cpu_cores=1, needs_kernel_build=needs_build)


@pytest.mark.parametrize(
    ("mib", "needs_build", "is_on"), [(439, True, False), (440, True, True), (439, False, True)]
)
def test_a_budget_too_small_for_a_build_that_is_due_turns_the_kernels_off(mib, needs_build, is_on):
    plan = plan_for(None, {"memory.budget_gib": mib / 1024}, hardware=machine(needs_build))
    assert plan.settings.fast.cpu_kernels is is_on
    assert any("compiling them needs a budget" in text for text in plan.warnings) is not is_on


def test_one_of_several_engines_never_compiles(tiny, monkeypatch):
    flags = {"models.first.name": str(tiny()), "models.second.name": str(tiny())}
    plan = plan_for(None, flags, hardware=machine(True)).engine_plans[0]
    monkeypatch.setattr(kernel_build, "is_built", lambda: False)
    allocator = type("Allocator", (), {"clear": lambda *_: None})()
    config, _, warnings = load_checked(EngineConfig.from_plan(plan), allocator, lambda _: None)
    assert plan.settings.fast.cpu_kernels and not config.settings.fast.cpu_kernels
    assert "build" in warnings[0]
