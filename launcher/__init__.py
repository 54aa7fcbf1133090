"""Serve language models on MLX inside a memory budget.

plan = launcher.make_plan({"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct"})
print(launcher.explain(plan)["budget"])
print("".join(launcher.Generator(plan).stream("Hello")))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from launcher.errors import DoesNotFit, LaunchError, SettingsError

if TYPE_CHECKING:
    from launcher.api import Generator
    from launcher.planner import make_plan
    from launcher.planning.plan import Plan
    from launcher.pooling_api import Embedder, Reranker
    from launcher.reports.explain import explain

__version__ = "0.1.0"
__all__ = [
    "DoesNotFit",
    "Embedder",
    "Generator",
    "LaunchError",
    "Plan",
    "Reranker",
    "SettingsError",
    "explain",
    "make_plan",
]

# Imported on first use, so that a child process pays only for what it needs.
_LAZY_EXPORTS = {
    "Embedder": "launcher.pooling_api",
    "Generator": "launcher.api",
    "Plan": "launcher.planning.plan",
    "Reranker": "launcher.pooling_api",
    "explain": "launcher.reports.explain",
    "make_plan": "launcher.planner",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'launcher' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)
