"""Find and size a draft head: the one that `model.draft` names, or one inside the checkpoint."""

import copy
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn

from launcher import checkpoint
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.hidden_tap import HiddenTap
from launcher.engine.model.loader import model_from_tensors
from launcher.engine.model.meta_tensors import lazy_tensors, never_evaluating
from launcher.engine.model.mlx_lm_compat import (
    SwitchLinear,
    decode_tagged_floats,
    make_prompt_cache,
)
from launcher.engine.model.patching import leaf_modules
from launcher.engine.model.weights import cast, dtype_of, parameter_bytes
from launcher.engine.sizing import skeleton
from launcher.engine.sizing.config import lookup
from launcher.engine.sizing.state import kv_cache_specs
from launcher.engine.spec_decode.head_runner import BoundHead
from launcher.engine.spec_decode.heads import KINDS, kind_inside, kind_of_folder
from launcher.engine.spec_decode.heads.base import BlockHead, Config, DraftHead
from launcher.engine.spec_decode.heads.loader import loader_options
from launcher.errors import LaunchError
from launcher.memory.model_spec import DraftHeadSpec, join_groups

_COUNT_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers")
_LEFT_OUT = (
    "this release was converted without it. Name a release of the head alone with --draft-model"
)


class HeadSource(NamedTuple):
    """The files that hold a head."""

    kind: str
    name: str | None  # None if they are the model's own
    files: checkpoint.Checkpoint
    config: Config


def named_head(draft: str | None) -> HeadSource | None:
    """Return the head that `model.draft` names, or None if that is anything else."""
    if not draft:
        return None
    try:
        files = checkpoint.describe(draft)
        config = decode_tagged_floats(checkpoint.read_json(files.folder / "config.json"))
    except LaunchError:  # it is reported when the same name is sized as a draft model
        return None
    kind = kind_of_folder(config)
    return HeadSource(kind, draft, files, config) if kind else None


def head_inside(files: checkpoint.Checkpoint, config: Config) -> HeadSource | None:
    """Return the head that lies inside a model's checkpoint, or None."""
    kind = kind_inside(config, files.headers)
    return HeadSource(kind, None, files, config) if kind else None


def missing_head(files: checkpoint.Checkpoint, config: Config) -> DraftHeadSpec | None:
    """Describe a head that the configuration declares and the weights lack, if it is of use."""
    model_type = config.get("model_type")
    kind = next((kind for kind, head in KINDS.items() if model_type in head.model_types), None)
    if kind and files.headers and lookup(config, *_COUNT_KEYS):
        return DraftHeadSpec(kind, problem=_LEFT_OUT)
    return None


def size_head(
    source: HeadSource,
    model: nn.Module,
    model_config: Config,
    model_layout: CacheLayout,
    kv_bits: int | None,
    max_kv_size: int | None,
) -> DraftHeadSpec:
    """Size a head for a lazy model. If it cannot draft for that model, `problem` says why."""
    described = DraftHeadSpec(source.kind, source.name)
    try:
        head = _build(source, dtype_of(model))
        if mismatch := _mismatch(head, model_config):
            return replace(described, problem=mismatch)
        bound = BoundHead.of(head, model, kv_bits, max_kv_size)
        if problem := _why_it_cannot_run(bound, model_layout):
            return replace(described, problem=problem)
        return _measure(described, source, bound, model)
    except Exception as error:  # a foreign configuration or set of tensors may raise anything
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(".")
        return replace(described, problem=f"it cannot be built for this model ({cause})")


def _build(source: HeadSource, dtype: str) -> DraftHead:
    """Build a lazy head from its tensors' headers, or else from its configuration alone."""
    with never_evaluating():
        if source.files.headers:
            tensors = lazy_tensors(source.files.headers)
            options = loader_options(source.kind)
            head: DraftHead = model_from_tensors(source.files.folder, tensors, False, **options)
        else:
            head = KINDS[source.kind](copy.deepcopy(source.config))
            skeleton.quantize_as_configured(head, source.config)
    cast(head, dtype)
    return head


def _mismatch(head: DraftHead, model_config: Config) -> str | None:
    """Return how the model differs from the one that the head was made for, or None."""
    model_type = model_config["model_type"]
    if head.model_types and model_type not in head.model_types:
        return f"it is for {' or '.join(head.model_types)} models, and this one is {model_type}"
    for key, expected in head.expected_of_model().items():
        if (actual := lookup(model_config, key)) not in (None, expected):
            return f"it is for a model whose {key} is {expected}, and this one's is {actual}"
    return None


def _why_it_cannot_run(bound: BoundHead, model_layout: CacheLayout) -> str | None:
    for layout in (model_layout, bound.cache_layout):
        if not layout.packs:
            return f"draft tokens are verified in a batch, and {layout.fallback_reason}"
    borrowed = (model_layout.layers[index] for index in bound.head.borrowed_caches())
    if reason := next(
        (layer.fallback_reason for layer in borrowed if layer.kind != "attention"), None
    ):
        return f"it reads the model's KV, and {reason}"
    return None


def _measure(
    described: DraftHeadSpec, source: HeadSource, bound: BoundHead, model: nn.Module
) -> DraftHeadSpec:
    head = bound.head
    files = source.files
    token = mx.zeros((1, 1), mx.int32)
    _, hidden = HiddenTap(head.tapped_modules()).run(lambda: model(token, make_prompt_cache(model)))
    return replace(
        described,
        weights_bytes=parameter_bytes(head),
        weights_basis="checkpoint headers" if files.headers else "from config.json",
        caches=join_groups(chain(*kv_cache_specs(head, bound.cache_layout))),
        hidden_bytes=hidden.nbytes,
        block_size=head.block_size if isinstance(head, BlockHead) else None,
        float_experts=any(isinstance(leaf, SwitchLinear) for leaf in leaf_modules(head)),
        revision=files.folder.name if source.name and checkpoint.is_on_hub(source.name) else None,
        file_stamps=files.stamps,
    )
