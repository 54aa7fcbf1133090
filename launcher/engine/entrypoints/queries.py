"""Questions that need MLX, put to a short-lived child so that the asker never starts it."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from launcher.errors import LaunchError, Problem, SettingsError
from launcher.ipc.child import ChildEnded, ask
from launcher.memory.model_spec import ModelSpec
from launcher.planning.plan import Sizer
from launcher.settings.schema import Settings


def device_facts(environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(ask("launcher.engine.entrypoints.device_info", None, _without_mlx(environ)))
    except LaunchError as error:
        return {"error": str(error)}


def model_sizer(environ: Mapping[str, str], bits: int | None = None) -> Sizer:
    """With `bits`, the model is sized as if it were quantized. A draft model stays as it is."""

    @cache
    def shapes(**question: object) -> list[ModelSpec]:
        try:
            return list(ask("launcher.engine.entrypoints.sizer", question, _without_mlx(environ)))
        except (ChildEnded, SettingsError):
            raise
        except LaunchError as error:
            raise SettingsError(Problem("", "", str(error))) from None

    def size(name: str, dtypes: Sequence[str | None], settings: Settings) -> list[ModelSpec]:
        is_draft = name != settings.model.name
        return shapes(
            name=name,
            dtypes=tuple(dtypes),
            kv_bits=None if is_draft else settings.kv.bits,
            max_kv_size=None if is_draft else settings.kv.max_size,
            trust_remote_code=settings.model.trust_remote_code,
            adapter=None if is_draft else settings.model.adapter,
            bits=None if is_draft else bits,
            split=settings.cluster.split if settings.cluster.nodes and not is_draft else None,
            ranks=len(settings.cluster.nodes),
        )

    return size


def _without_mlx(environ: Mapping[str, str]) -> dict[str, str]:
    """A value that makes MLX throw must be reported as a setting, not as a missing backend."""
    return {name: value for name, value in environ.items() if not name.startswith("MLX_")}
