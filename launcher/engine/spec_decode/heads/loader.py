"""Build a draft head with mlx-lm's own loader, which knows every quantization that it can read."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from launcher.engine.model.loader import load_weights
from launcher.engine.model.stored_tensors import TensorReader
from launcher.engine.spec_decode.heads import KINDS
from launcher.engine.spec_decode.heads.base import Config, DraftHead
from launcher.hardware.gauge import Reading
from launcher.memory.model_spec import ModelSpec
from launcher.settings.schema import Settings


class _WholeConfig:
    """Takes the place of a model's arguments class, so that a head gets the configuration as is."""

    @staticmethod
    def from_dict(config: Config) -> Config:
        return config


def loader_options(kind: str) -> dict[str, Any]:
    """Return the options that make mlx-lm's `load_model` build a head, and run no foreign code."""
    return {
        "get_model_classes": lambda config: (KINDS[kind], _WholeConfig),
        "model_config": {"model_file": None},
    }


def load_head(
    folder: Path,
    model_spec: ModelSpec,
    settings: Settings,
    read_memory: Callable[[], Reading],
    drop_page_cache: bool,
    read_tensors: TensorReader | None = None,
) -> DraftHead:
    """Load the head of `model_spec` from `folder`, in the model's dtype."""
    head_spec = model_spec.draft_head
    assert head_spec
    files = replace(
        model_spec,
        name=head_spec.name or model_spec.name,
        revision=head_spec.revision,
        file_stamps=head_spec.file_stamps,
        adapter=None,
    )
    options = loader_options(head_spec.kind)
    head: DraftHead = load_weights(
        folder, files, settings, read_memory, drop_page_cache, read_tensors, **options
    )
    return head
