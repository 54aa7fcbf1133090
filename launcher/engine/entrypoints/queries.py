"""Run queries that need MLX in a short-lived child process, so the caller never imports MLX."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from launcher.errors import LaunchError, Problem, SettingsError
from launcher.ipc.child import ChildEnded, ask
from launcher.memory.model_spec import ModelSpec
from launcher.planning.plan import Sizer
from launcher.settings.schema import Settings


def device_facts(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return `mx.device_info()`, or {"error": ...} if MLX cannot start."""
    try:
        return dict(ask("launcher.engine.entrypoints.device_info", None, _without_mlx(environ)))
    except LaunchError as error:
        return {"error": str(error)}


def model_sizer(environ: Mapping[str, str], bits: int | None = None) -> Sizer:
    """Return a function that sizes models in a child process, and caches the results.

    With `bits`, the target model is sized as if it were quantized. A draft model stays as it is.
    """

    @cache
    def ask_sizer(**question: object) -> list[ModelSpec]:
        try:
            return list(ask("launcher.engine.entrypoints.sizer", question, _without_mlx(environ)))
        except (ChildEnded, SettingsError):
            raise
        except LaunchError as error:
            raise SettingsError(Problem("", "", str(error))) from None

    def size(name: str, dtypes: Sequence[str | None], settings: Settings) -> list[ModelSpec]:
        is_draft = name != settings.model.name
        return ask_sizer(
            name=name,
            dtypes=tuple(dtypes),
            kv_bits=None if is_draft else settings.kv.bits,
            max_kv_size=None if is_draft else settings.kv.max_size,
            trust_remote_code=settings.model.trust_remote_code,
            adapter=None if is_draft else settings.model.adapter,
            bits=None if is_draft else bits,
            split=settings.cluster.split if settings.cluster.nodes and not is_draft else None,
            ranks=len(settings.cluster.nodes),
            task="generate" if is_draft else settings.model.stated_task,
            revision=None if is_draft else settings.model.revision,
            draft=None if is_draft else settings.model.draft,
        )

    return size


def _without_mlx(environ: Mapping[str, str]) -> dict[str, str]:
    """Drop the MLX_* variables.

    A bad value would make MLX throw in the child, and would be reported as a missing backend
    instead of as a bad setting.
    """
    return {name: value for name, value in environ.items() if not name.startswith("MLX_")}
