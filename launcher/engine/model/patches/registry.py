"""The patches that hand a custom attention to a store, although it works on its own keys.

A patch is a function of one block. If it knows the block's attention, it patches that and returns
the fields that the specs of the block's caches gain, `LayerCacheSpec.view` among them. The patched
module must still run mlx-lm's code on any other cache. A dry run then confirms the patch.
"""

from collections.abc import Callable
from typing import Any

import mlx.nn as nn

from launcher.engine.model.patches import mla, softcap

AttentionPatch = Callable[[nn.Module], dict[str, Any] | None]

ATTENTION_PATCHES: tuple[AttentionPatch, ...] = (softcap.route, mla.route)
