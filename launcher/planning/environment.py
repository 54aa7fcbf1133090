"""The MLX variables that the engine starts with."""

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
    merged: ResolvedSettings, hardware: Hardware, environ: Mapping[str, str], cache_folder: Path
) -> dict[str, Origin]:
    wanted = dict(hardware.backend.environment)
    if hardware.backend.compiles_kernels and not environ.get("MLX_PTX_CACHE_DIR"):
        # MLX finds a compiled module by its name alone, whatever it was compiled by or for.
        target = f"mlx-{metadata.version('mlx')}-{hardware.architecture or hardware.family}"
        wanted["MLX_PTX_CACHE_DIR"] = str(cache_folder / "kernels" / target), "kept across restarts"
    variables = {name: Origin(value, "default", why) for name, (value, why) in wanted.items()}
    for name, value in environ.items():
        # MLX reads no secret, and these variables are shown, exported and saved with results.
        if name.startswith("MLX_") and value and not is_secret_name(name):
            variables[name] = Origin(value, "env", name)
    for key, declaration in DECLARATIONS.items():
        origin = merged[key]
        if declaration.option.mlx_variable and origin.value is not None:
            where = key if origin.layer == "default" else origin.where
            variables[declaration.option.mlx_variable] = Origin(
                str(int(origin.value)), origin.layer, where
            )
    return dict(sorted(variables.items()))


def misread_variables(environ: Mapping[str, str]) -> list[str]:
    """A warning for each variable that MLX would read as something else than was meant."""
    warnings = []
    for name, value in sorted(environ.items()):
        if value and _NUMERIC.fullmatch(name) and not re.fullmatch(r"\s*\d+\s*", value):
            read = as_mlx_reads(value)
            warnings.append(f"MLX reads {name}={value} as {read}. Write a whole number; 1 is on.")
        elif name == "MLX_DISABLE_COMPILE" and value.lower() in ("0", "false", "no", "off"):
            warnings.append(f"{name}={value} turns compiling off, as any value does. Unset it.")
    return warnings
