"""Draft heads: small networks that predict further tokens from a model's own hidden states.

A new kind is a subclass of `DraftHead` in a file of its own, and one line in `KINDS`.
"""

from collections.abc import Collection

from launcher.engine.spec_decode.heads.base import Config, DraftHead
from launcher.engine.spec_decode.heads.dflash import DFlashHead
from launcher.engine.spec_decode.heads.gemma4 import Gemma4Assistant
from launcher.engine.spec_decode.heads.glm import GlmHead
from launcher.engine.spec_decode.heads.qwen3_5 import QwenHead

KINDS: dict[str, type[DraftHead]] = {
    "Qwen MTP": QwenHead,
    "Gemma 4 assistant": Gemma4Assistant,
    "GLM MTP": GlmHead,
    "DFlash": DFlashHead,
}


def kind_of_folder(config: Config) -> str | None:
    """Return the kind of head that a folder with this config.json holds, or None."""
    return next((kind for kind, head in KINDS.items() if head.is_folder(config)), None)


def kind_inside(config: Config, tensor_names: Collection[str]) -> str | None:
    """Return the kind of head that lies inside a model's checkpoint, or None."""
    return next(
        (kind for kind, head in KINDS.items() if head.is_inside(config, tensor_names)), None
    )
