"""Resolve what shapes a model's requests: its [defaults] and its chat template."""

import os
from pathlib import Path

from launcher.checkpoint.files import GENERATION_CONFIG
from launcher.checkpoint.text_files import read_text
from launcher.errors import LaunchError, SettingsError
from launcher.memory.model_spec import ModelSpec
from launcher.planning.derive import refuse
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.layers import Layer, Origin
from launcher.settings.merge import ResolvedSettings

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def check_chat_template(resolved: ResolvedSettings) -> None:
    """Raise if model.chat_template cannot be read. Only a cluster's rank 0 renders chats."""
    name = resolved["model.chat_template"].value
    if not name or resolved["cluster.rank"].value:
        return
    if not os.path.isfile(name):
        message = "there is no such file. Give the path of a Jinja file, not a template's text."
        raise refuse(resolved, "model.chat_template", message)
    try:
        read_text(Path(name))
    except LaunchError as error:
        raise refuse(resolved, "model.chat_template", str(error)) from None


def for_model(
    resolved: ResolvedSettings, model_spec: ModelSpec
) -> tuple[ResolvedSettings, list[str]]:
    """Put generation_config.json beneath the user's [defaults]. Return the settings and warnings.

    An invalid value is left out with a warning. Otherwise it would fail every request.
    """
    config = model_spec.generation_config
    layer: Layer = {}
    warnings = []

    def ignore(name: str, fix: str) -> None:
        warnings.append(f"{name} = {config[name]!r} in {GENERATION_CONFIG} is ignored. Use {fix}.")

    for name in _SAMPLING_KEYS:
        if config.get(name) is None:
            continue
        declaration = DECLARATIONS[f"defaults.{name}"]
        try:
            value = declaration.parse(config[name], GENERATION_CONFIG)
        except SettingsError:
            ignore(name, declaration.expects.fix)
        else:
            layer[declaration.key] = Origin(value, "model", GENERATION_CONFIG, shipped=True)

    # As in transformers, a model that does not ask for sampling is greedy.
    do_sample = config.get("do_sample")
    if do_sample not in (True, False, None):
        ignore("do_sample", "true or false, without quotes")
    elif do_sample is not None and not (do_sample and "defaults.temperature" in layer):
        where = f"do_sample in {GENERATION_CONFIG}"
        layer["defaults.temperature"] = Origin(float(do_sample), "model", where, shipped=True)
    return resolved.with_fallbacks(layer), warnings
