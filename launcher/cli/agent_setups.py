"""The variables and arguments that point each coding agent at a server, with no file written."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from launcher.errors import LaunchError

_PROVIDER = "mlx-launcher"
_KEY_VARIABLE = "LOCAL_MODEL_API_KEY"  # `launch` itself would take LAUNCH_* or MLX_* for a setting
_MAX_OUTPUT_TOKENS = 32_000  # what Claude Code and opencode ask for by default
_TIMEOUT_MS = 3_600_000  # an agent's first prompt can take many minutes to prefill


@dataclass(frozen=True)
class Endpoint:
    """The model that an agent is to use. The key is kept apart, so that it is never printed."""

    url: str
    model: str
    context: int

    @property
    def max_output_tokens(self) -> int:
        """Agents set this much of the context aside, so it must leave most for the history."""
        return min(_MAX_OUTPUT_TOKENS, self.context // 4)


@dataclass(frozen=True)
class Setup:
    """How to start an agent."""

    arguments: list[str]
    variables: dict[str, str]
    key_variable: str = _KEY_VARIABLE
    encode_key: Callable[[str], str] = str
    unset: tuple[str, ...] = ()  # inherited variables that would send requests elsewhere


@dataclass(frozen=True)
class Agent:
    """A coding agent: the npm package that installs it, and its set-up in an environment."""

    package: str
    setup: Callable[[Endpoint, Mapping[str, str]], Setup]


def _claude(endpoint: Endpoint, environ: Mapping[str, str]) -> Setup:
    tiers = ("FABLE", "OPUS", "SONNET", "HAIKU")
    model_variables = [
        "ANTHROPIC_MODEL",
        *(f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in tiers),
        "CLAUDE_CODE_SUBAGENT_MODEL",
    ]
    limits = {
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output_tokens),
    }
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        # Without this, `env` in a settings.json would override the address, the key and the model.
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",
        **dict.fromkeys(model_variables, endpoint.model),
        **limits,
        # Without this, it rewrites "opus" as "opus[1m]" in the user's settings.json.
        "CLAUDE_CODE_DISABLE_1M_CONTEXT": "1",
        # That line opens the system prompt and varies, so the prompt cache would miss.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_TIMEOUT_MS),
    }
    providers = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY")
    unset = (
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_CUSTOM_HEADERS",
        "ANTHROPIC_SMALL_FAST_MODEL",
        "ANTHROPIC_UNIX_SOCKET",
        *(f"CLAUDE_CODE_USE_{provider}" for provider in providers),
    )
    # A settings.json can still override the limits, but not those that this flag gives.
    arguments = ["--settings", json.dumps({"env": limits})]
    return Setup(arguments, variables, "ANTHROPIC_AUTH_TOKEN", unset=unset)


def _codex(endpoint: Endpoint, environ: Mapping[str, str]) -> Setup:
    provider = {
        "name": _PROVIDER,
        "base_url": f"{endpoint.url}/v1",
        "wire_api": "responses",
        "env_key": _KEY_VARIABLE,
        "stream_idle_timeout_ms": _TIMEOUT_MS,
    }
    config = {
        "model": endpoint.model,
        "model_provider": _PROVIDER,
        "model_context_window": endpoint.context,
        "model_auto_compact_token_limit": endpoint.context - endpoint.max_output_tokens,
        **{f"model_providers.{_PROVIDER}.{key}": value for key, value in provider.items()},
    }
    # Codex reads each value as TOML, in which these strings and numbers are written as in JSON.
    overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items()]
    return Setup([word for override in overrides for word in ("-c", override)], {})


def _opencode(endpoint: Endpoint, environ: Mapping[str, str]) -> Setup:
    variable = "OPENCODE_CONFIG_CONTENT"  # it is merged over the user's and the project's files
    try:
        inherited = dict(json.loads(environ.get(variable) or "{}"))
    except (ValueError, TypeError):
        raise LaunchError(f"{variable} is not a JSON object. Correct it, or unset it.") from None
    limit = {"context": endpoint.context, "output": endpoint.max_output_tokens}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {
            "baseURL": f"{endpoint.url}/v1",
            "apiKey": f"{{env:{_KEY_VARIABLE}}}",
            "timeout": _TIMEOUT_MS,
        },
        "models": {endpoint.model: {"limit": limit}},
    }
    config = {
        **dict.fromkeys(("model", "small_model"), f"{_PROVIDER}/{endpoint.model}"),
        "enabled_providers": [_PROVIDER],
        "provider": {_PROVIDER: provider},
    }
    # opencode pastes the variable into the JSON text as it is.
    return Setup(
        [], {variable: json.dumps(inherited | config)}, encode_key=lambda key: json.dumps(key)[1:-1]
    )


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", _claude),
    "codex": Agent("@openai/codex", _codex),
    "opencode": Agent("opencode-ai", _opencode),
}
