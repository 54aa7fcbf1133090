"""List the values that all ranks of a cluster must agree on, and describe any mismatch."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path

from launcher import __version__
from launcher.checkpoint import fingerprint
from launcher.engine.protocol.config import EngineConfig

_MAX_DIFFERENCES_SHOWN = 4


def config_fingerprint(config: EngineConfig, folder: Path) -> dict[str, str]:
    """Return this rank's package versions, model checksums and planned settings.

    Models are compared by their contents, since each machine may keep them at another path.
    """
    assert config.parallel
    model_spec = config.estimate.model_spec
    adapter = model_spec.adapter
    return {
        "mlx-launcher": __version__,
        **{package: version(package) for package in ("mlx", "mlx-lm")},
        "weights": fingerprint(model_spec.name, folder),
        "adapter": fingerprint(adapter, Path(adapter)) if adapter else "none",
        **config.parallel.fingerprint,
    }


def differences(theirs: Mapping[str, str], ours: Mapping[str, str], our_rank: int) -> str:
    """Describe the first few differences between two fingerprints, or return "" if they match.

    A fingerprint lists causes before the values that follow from them, so the causes are shown.
    """
    mismatches = [
        f"{key} is {theirs.get(key, 'unknown')[:200]} there and {value} on rank {our_rank}"
        for key, value in ours.items()
        if theirs.get(key) != value
    ]
    return " ".join("; ".join(mismatches[:_MAX_DIFFERENCES_SHOWN]).split())
