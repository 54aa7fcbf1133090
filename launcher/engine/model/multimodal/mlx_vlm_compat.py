"""Every name that the engine takes from mlx-vlm. Check this file first after an upgrade of it.

Only a family's `vision` and `config` modules are imported. Its package would also import its
processors, and with them transformers, which is a third of an engine's process.
"""

from importlib import import_module
from typing import Any

import mlx.nn as nn

from launcher.ipc.lazy_imports import defer_package


def vision_model(package: str, vision_config: dict[str, Any]) -> nn.Module:
    """Build the tower of `mlx_vlm.models.<package>`, with lazy random weights.

    Raise ImportError if mlx-vlm or Pillow is not installed.
    """
    defer_package("mlx_vlm")
    import_module("mlx_vlm.models")
    package = f"mlx_vlm.models.{package}"
    defer_package(package)
    config = import_module(f"{package}.config").VisionConfig.from_dict(vision_config)
    return import_module(f"{package}.vision").VisionModel(config)
