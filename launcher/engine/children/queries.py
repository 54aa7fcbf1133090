"""Questions that need MLX, put to a short-lived child so that the asker never starts it."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from launcher.engine.children import spawn
from launcher.errors import LaunchError, Problem, SettingsError
from launcher.planning.plan import Sizer
from launcher.planning.shape import ModelShape
from launcher.settings.schema import Settings


def device_facts(environ: Mapping[str, str]) -> dict[str, Any]:
    try:
        return dict(spawn.ask("launcher.engine.children.device_info", None, _without_mlx(environ)))
    except LaunchError as error:
        return {"error": str(error)}


def model_sizer(environ: Mapping[str, str]) -> Sizer:
    @cache
    def ask(question: str) -> Any:
        return spawn.ask(
            "launcher.engine.children.sizer", json.loads(question), _without_mlx(environ)
        )

    def size(name: str, dtypes: Sequence[str | None], settings: Settings) -> list[ModelShape]:
        is_draft = name != settings.model.name
        question = {
            "name": name,
            "dtypes": list(dtypes),
            "kv_bits": None if is_draft else settings.kv.bits,
            "max_kv_size": None if is_draft else settings.kv.max_size,
            "trust_remote_code": settings.model.trust_remote_code,
        }
        answer = ask(json.dumps(question))
        if "error" in answer:
            raise SettingsError(Problem("", "", answer["error"]))
        return TypeAdapter(list[ModelShape]).validate_python(answer["shapes"])

    return size


def _without_mlx(environ: Mapping[str, str]) -> dict[str, str]:
    """A value that makes MLX throw must be reported as a setting, not as a missing backend."""
    return {name: value for name, value in environ.items() if not name.startswith("MLX_")}
