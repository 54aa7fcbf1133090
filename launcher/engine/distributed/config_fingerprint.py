"""What the ranks of a cluster must have in common, and the words for where two differ."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from launcher import __version__
from launcher.checkpoint.locate import fingerprint
from launcher.engine.protocol.config import EngineConfig

_SHOWN = 4


def config_fingerprint(config: EngineConfig, folder: Path) -> dict[str, str]:
    """Models are compared by their contents, since each machine may keep them elsewhere."""
    assert config.parallel
    shape = config.estimate.model_spec
    return {
        "mlx-launcher": __version__,
        **{package: version(package) for package in ("mlx", "mlx-lm")},
        "weights": fingerprint(shape.name, folder),
        "adapter": fingerprint(shape.adapter, Path(shape.adapter)) if shape.adapter else "none",
        **config.parallel.fingerprint,
    }


def differences(theirs: Mapping[str, str], ours: Mapping[str, str], own_rank: int) -> str:
    """Empty if there are none. Causes come before what follows from them."""
    found = [
        f"{key} is {theirs.get(key, 'unknown')[:200]} there and {value} on rank {own_rank}"
        for key, value in ours.items()
        if theirs.get(key) != value
    ]
    return " ".join("; ".join(found[:_SHOWN]).split())
