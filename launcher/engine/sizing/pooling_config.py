"""Read a model's task and its `PoolingSpec` from the files that sentence-transformers writes.

Nothing is guessed. A wrong pooling gives vectors that look plausible, so a folder that does not
state its own, or that asks for a step that we lack, is refused.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from launcher.checkpoint.files import MODULES, is_classifier
from launcher.checkpoint.text_files import optional_json, read_json, read_text
from launcher.engine.model.pooling.pooler import DENSE_ACTIVATIONS, POOLING_MODES
from launcher.engine.model.pooling.registry import encoder_class
from launcher.engine.sizing.config import context_limit
from launcher.errors import LaunchError
from launcher.memory.pooling_spec import DenseSpec, PoolingSpec, Task

_MODE_FLAGS = {  # the older form of a pooling's config, in the order of concatenation
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Keys of sentence_bert_config.json that change an embedding in ways that we do not follow.
_UNSUPPORTED_OPTIONS = ("processing_kwargs", "query_expansion", "config_args", "config_kwargs")
_COPY_FIX = "Copy it from the model's sentence-transformers release."


class _Module(NamedTuple):
    """One entry of modules.json."""

    kind: str  # the name of its class, such as "Pooling"
    path: str


def detect_task(folder: Path, config: dict[str, Any]) -> Task:
    """Return what a model is for, by its modules.json and its architecture."""
    kinds = {module.kind for module in _read_modules(folder)}
    if "LogitScore" in kinds or (is_classifier(config) and "Pooling" not in kinds):
        return "rerank"
    return "embed" if kinds or encoder_class(config) else "generate"


def read_pooling_spec(name: str, folder: Path, config: dict[str, Any], task: Task) -> PoolingSpec:
    """Describe how the model `name` does `task`, or raise LaunchError if it cannot."""
    if config.get("auto_map") or config.get("is_causal") is False:
        raise LaunchError(
            f"{name} changes its architecture with code of its own, which cannot run on MLX. "
            "Choose another model."
        )
    options = optional_json(folder / "sentence_bert_config.json")
    model_options = optional_json(folder / "config_sentence_transformers.json")
    try:
        prompts = {key: text or "" for key, text in (model_options.get("prompts") or {}).items()}
        pooling_spec = PoolingSpec(
            task,
            _max_length(folder, config, options),
            prompts=prompts,
            default_prompt=prompts.get(model_options.get("default_prompt_name"), ""),
            lower_case=bool(options.get("do_lower_case")),
        )
        if task == "rerank":
            return _with_scoring(pooling_spec, name, folder, config, model_options)
        _check_embedding_options(name, options)
        pooling_spec = _with_pooling(pooling_spec, name, folder, config)
        dimensions = model_options.get("truncate_dim") or pooling_spec.dimensions
        return replace(pooling_spec, dimensions=min(dimensions, pooling_spec.dimensions))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise LaunchError(
            f"The sentence-transformers files of {name} are damaged ({type(error).__name__}: "
            f"{error}). Correct them, or fetch the model again."
        ) from None


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES
    if not path.exists():
        return []
    try:
        entries = json.loads(read_text(path))
        return [_Module(entry["type"].rpartition(".")[2], entry["path"]) for entry in entries]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise LaunchError(f"{path} is not a list of modules. {_COPY_FIX}") from None


def _module_config(name: str, folder: Path, module: _Module) -> dict[str, Any]:
    """Return a module's config.json. Its folder must have the name that downloads look for."""
    if not (module.path.endswith(f"_{module.kind}") and Path(module.path).name == module.path):
        raise LaunchError(
            f"{name} keeps a {module.kind} module in {module.path!r}. Name that folder like "
            f"1_{module.kind}, in {MODULES} too."
        )
    path = folder / module.path / "config.json"
    if not path.exists():
        raise LaunchError(f"{name} lacks {module.path}/config.json. {_COPY_FIX}")
    return read_json(path)


def _max_length(folder: Path, config: dict[str, Any], options: dict[str, Any]) -> int:
    """Return the stated limit on a text's tokens, within the model's own positions."""
    encoder = encoder_class(config)
    num_positions = context_limit(config) - (encoder.first_position(config) if encoder else 0)
    stated = options.get("max_seq_length") or optional_json(folder / "tokenizer_config.json").get(
        "model_max_length"
    )
    return int(min(stated or num_positions, num_positions))


def _check_embedding_options(name: str, options: dict[str, Any]) -> None:
    unsupported = [key for key in _UNSUPPORTED_OPTIONS if options.get(key)]
    if "message" in (options.get("modality_config") or {}):
        unsupported.append("a chat template")
    if unsupported:
        raise _unsupported(name, f"{unsupported[0]} (sentence_bert_config.json)")


def _with_pooling(
    pooling_spec: PoolingSpec, name: str, folder: Path, config: dict[str, Any]
) -> PoolingSpec:
    """Add an embedding model's modules: a pooling, any dense layers, and any normalization."""
    modules = [module for module in _read_modules(folder) if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if "Pooling" not in kinds:
        raise LaunchError(
            f"{name} does not say how to pool its tokens into a vector: it has no {MODULES} with "
            "a Pooling module. Name a sentence-transformers model, or copy that file and "
            "1_Pooling/ from the model's release."
        )
    normalize = kinds[-1] == "Normalize"
    dense_modules = modules[2 : len(modules) - normalize]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:][: len(dense_modules)]) - {"Dense"}:
        raise _unsupported(name, f"the modules {', '.join(kinds)}")
    pooling = _module_config(name, folder, modules[1])
    stated = pooling.get("pooling_mode") or [
        mode for flag, mode in _MODE_FLAGS.items() if pooling.get(flag)
    ]
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if not modes or set(modes) - POOLING_MODES.keys():
        raise _unsupported(name, f"the pooling modes {list(modes)}")
    dense = tuple(_dense_spec(name, folder, module) for module in dense_modules)
    return replace(
        pooling_spec,
        dimensions=dense[-1].out_features if dense else len(modes) * config["hidden_size"],
        modes=modes,
        include_prompt=bool(pooling.get("include_prompt", True)),
        dense=dense,
        normalize=normalize,
    )


def _dense_spec(name: str, folder: Path, module: _Module) -> DenseSpec:
    dense = _module_config(name, folder, module)
    activation = dense.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in DENSE_ACTIVATIONS or dense.get("use_residual"):
        raise _unsupported(name, f"the activation or residual of {module.path}")
    in_features = int(dense["in_features"])
    out_features = int(dense["out_features"])
    return DenseSpec(module.path, in_features, out_features, dense.get("bias", True), activation)


def _with_scoring(
    pooling_spec: PoolingSpec,
    name: str,
    folder: Path,
    config: dict[str, Any],
    model_options: dict[str, Any],
) -> PoolingSpec:
    """Add a reranker's head and the activation of its score."""
    modules = _read_modules(folder)
    kinds = [module.kind for module in modules]
    if "Pooling" in kinds:
        raise LaunchError(f"{name} is an embedding model, so it cannot rerank. Use --task embed.")
    if set(kinds) - {"Transformer", "LogitScore"}:
        raise _unsupported(name, f"the modules {', '.join(kinds)}")
    is_encoder = encoder_class(config) is not None
    num_labels = len(config["id2label"]) if "id2label" in config else config.get("num_labels", 2)
    if is_encoder and not (is_classifier(config) and num_labels == 1):
        raise LaunchError(
            f"{name} cannot rerank: it has no classifier with one label. Name a cross-encoder."
        )
    if not is_encoder and is_classifier(config):
        raise LaunchError(
            f"{name} has a classifier on {config.get('model_type')}, which is not supported. Of a "
            'decoder, name the release that answers "yes" or "no", with --task rerank.'
        )
    label_tokens = []
    if "LogitScore" in kinds:
        labels = _module_config(name, folder, modules[kinds.index("LogitScore")])
        stated = (labels["true_token_id"], labels.get("false_token_id"))
        label_tokens = [int(token) for token in stated if token is not None]
    activation = (
        model_options.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    ).rpartition(".")[2]
    if activation not in ("Sigmoid", "Identity"):
        raise _unsupported(name, f"the activation {activation}")
    return replace(
        pooling_spec,
        scores_tokens=not is_encoder,
        label_tokens=tuple(label_tokens),
        sigmoid=activation == "Sigmoid",
    )


def _unsupported(name: str, what: str) -> LaunchError:
    return LaunchError(f"{name} needs {what}, which this engine lacks. Choose another model.")
