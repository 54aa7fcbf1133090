"""Translate [defaults], the chat template and the idle timeout into another engine's flags."""

import json
import math
import shlex
from typing import Any

from launcher.planning.plan import Plan
from launcher.settings.declarations import DECLARATIONS

_KEYS = [
    *(key for key in DECLARATIONS if key.startswith("defaults.")),
    "model.chat_template",
    "model.idle_timeout",
]
# By target, the flag for the last part of each key. vLLM's and llama.cpp's limits on an answer's
# length also cut a request that asks for more, so they are not defaults.
_FLAGS = {
    "mlx-lm": {
        "temperature": "--temp",
        "top_p": "--top-p",
        "top_k": "--top-k",
        "min_p": "--min-p",
        "max_tokens": "--max-tokens",
        "chat_template_kwargs": "--chat-template-args",
        "chat_template": "--chat-template",
    },
    "llama.cpp": {
        "temperature": "--temp",
        "top_p": "--top-p",
        "top_k": "--top-k",
        "min_p": "--min-p",
        "presence_penalty": "--presence-penalty",
        "frequency_penalty": "--frequency-penalty",
        "repetition_penalty": "--repeat-penalty",
        "thinking_budget": "--reasoning-budget",
        "chat_template_kwargs": "--chat-template-kwargs",
        "chat_template": "--chat-template-file",
        "idle_timeout": "--sleep-idle-seconds",
    },
    "vllm-mlx": {
        "temperature": "--default-temperature",
        "top_p": "--default-top-p",
        "top_k": "--default-top-k",
        "min_p": "--default-min-p",
        "presence_penalty": "--default-presence-penalty",
        "repetition_penalty": "--default-repetition-penalty",
        "max_tokens": "--max-tokens",
        "thinking_budget": "--default-thinking-token-budget",
        "chat_template_kwargs": "--default-chat-template-kwargs",
        "idle_timeout": "--auto-unload-idle-seconds",
    },
    "vllm": {
        "generation_config": "--override-generation-config",
        "chat_template_kwargs": "--default-chat-template-kwargs",
        "chat_template": "--chat-template",
    },
}
_VLLM_GENERATION_CONFIG = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def default_flags(plan: Plan, target: str) -> tuple[list[str], list[str]]:
    """Return the target's flags with their values, and the user's settings that it has none for."""
    flags = _FLAGS.get(target, {})
    values = {
        key.partition(".")[2]: plan.merged[key].value
        for key in _KEYS
        if plan.merged[key].value is not None
    }
    if "chat_template_kwargs" in flags and (effort := values.pop("reasoning_effort", None)):
        switch = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        values["chat_template_kwargs"] = switch | values.get("chat_template_kwargs", {})
    if "generation_config" in flags and values.keys() & _VLLM_GENERATION_CONFIG:
        values["generation_config"] = {
            name: values.pop(name) for name in _VLLM_GENERATION_CONFIG if name in values
        }
    words = [
        f"{flag} {_argument(target, name, values.pop(name))}"
        for name, flag in flags.items()
        if name in values
    ]
    notes = [
        f"{key} ({DECLARATIONS[key].show(plan.merged[key].value)})"
        for key in _KEYS
        if key.partition(".")[2] in values and plan.merged.set_by_user(key)
    ]
    return words, notes


def _argument(target: str, name: str, value: Any) -> str:
    """Return a flag's value, quoted for the shell."""
    if name == "chat_template" and target == "mlx-lm":  # it takes the template's text
        return f'"$(cat {shlex.quote(value)})"'
    if name == "idle_timeout":
        return str(math.ceil(value))
    if name == "top_k":
        return str(max(value, 0))
    return shlex.quote(json.dumps(value) if isinstance(value, dict) else str(value))
