"""Choose the MLX_* environment variables that the engine starts with."""

import re
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from launcher.hardware.machine import Hardware
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import Origin, as_mlx_reads
from launcher.settings.masking import is_secret_name
from launcher.settings.merge import ResolvedSettings

_NUMERIC = re.compile(
    r"MLX_(MAX_\w+|ENABLE_\w+|USE_\w+|CUDA_USE_\w+|\w+_CACHE_SIZE|BFS_MAX_WIDTH|METAL_FAST_SYNCH)"
)


def mlx_environment(
    resolved: ResolvedSettings, hardware: Hardware, environ: Mapping[str, str], cache_folder: Path
) -> dict[str, Origin]:
    """Return each variable with its origin.

    Settings override inherited variables, which override the backend's defaults.
    """
    defaults = dict(hardware.backend.environment)
    if hardware.backend.compiles_kernels and not environ.get("MLX_PTX_CACHE_DIR"):
        # MLX looks up a compiled kernel by name alone, so each MLX version and GPU architecture
        # needs its own folder.
        target = f"mlx-{metadata.version('mlx')}-{hardware.architecture or hardware.family}"
        folder = cache_folder / "kernels" / target
        defaults["MLX_PTX_CACHE_DIR"] = (str(folder), "kept across restarts")
    variables = {
        name: Origin(value, "default", reason) for name, (value, reason) in defaults.items()
    }
    for name, value in environ.items():
        # Secrets are dropped: MLX reads none, and these variables are shown, exported and saved
        # with benchmark results.
        if name.startswith("MLX_") and value and not is_secret_name(name):
            variables[name] = Origin(value, "env", name)
    for key, declaration in DECLARATIONS.items():
        origin = resolved[key]
        if declaration.option.mlx_variable and origin.value is not None:
            where = key if origin.layer == "default" else origin.where
            variables[declaration.option.mlx_variable] = Origin(
                str(int(origin.value)), origin.layer, where
            )
    return dict(sorted(variables.items()))


def misread_variables(environ: Mapping[str, str]) -> list[str]:
    """Warn about each variable that MLX would interpret differently than the user meant."""
    warnings = []
    for name, value in sorted(environ.items()):
        if value and _NUMERIC.fullmatch(name) and not re.fullmatch(r"\s*\d+\s*", value):
            parsed = as_mlx_reads(value)
            warnings.append(f"MLX reads {name}={value} as {parsed}. Write a whole number; 1 is on.")
        elif name == "MLX_DISABLE_COMPILE" and value.lower() in ("0", "false", "no", "off"):
            warnings.append(f"{name}={value} turns compiling off, as any value does. Unset it.")
    return warnings
