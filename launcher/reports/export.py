"""`launch export`: translate a Plan into another engine's command line.

Sizes are written as plain numbers, since each engine reads a suffix such as `8G` differently.
"""

import json
import math
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from launcher.checkpoint import converted
from launcher.errors import Problem, SettingsError
from launcher.planning.plan import Plan
from launcher.reports.export_defaults import default_flags
from launcher.settings.declarations import DECLARATIONS
from launcher.settings.schema import is_loopback
from launcher.settings.sizes import MIB, format_size

# The settings that affect memory or batching. The export lists each that its target cannot express.
_TRACKED = (
    "memory.",
    "allocator.",
    "batch.",
    "kv.",
    "prompt_cache.",
    "model.adapter",
    "model.draft",
    "model.trust",
)
_TRACKED_IF_SET = ("model.dtype", "model.lookup_tokens", "model.revision")
_KEY_VARIABLE = DECLARATIONS["server.api_key"].variable
_NO_KEY_SUPPORT = (
    "it has no API key, so it listens only on loopback, where any local user can call it"
)


@dataclass
class _Command:
    """Another engine's command line, as it is being built."""

    plan: Plan
    words: list[str]
    variables: dict[str, object] = field(default_factory=dict)  # set in the command's environment
    notes: list[str] = field(default_factory=list)  # what the target cannot enforce
    takes_key: bool = False
    # The keys of the settings that need no note.
    handled: set[str] = field(default_factory=lambda: {"batch.enabled", "model.draft_tokens"})

    def flag(self, key: str, flag: str, convert: Callable[[int], object] = str) -> None:
        """Add the flag for a setting that has a value. A true switch adds the flag alone."""
        self.handled.add(key)
        value = self.plan.merged[key].value
        if value is not None and value is not False:
            self.words.append(
                flag if value is True else f"{flag} {shlex.quote(str(convert(value)))}"
            )

    def variable(self, key: str, name: str) -> None:
        """Pass a setting as an environment variable, if it has a value."""
        self.handled.add(key)
        if (value := self.plan.merged[key].value) is not None:
            self.variables[name] = value

    def key_variable(self, name: str) -> None:
        """Pass the API key by reference. If no variable holds it, the shell runs nothing."""
        self.takes_key = True
        if self.plan.settings.server.api_key:
            reference = f"${{{_KEY_VARIABLE}:-${{{name}:?set it to the API key}}}}"
            self.words.insert(0, f'{name}="{reference}"')

    def llama_key_variable(self) -> None:
        """Pass the API key to a server that reads it as a row of CSV, each field being a key."""
        origin = self.plan.merged["server.api_key"]
        if origin.value and ("," in origin.value or origin.value.startswith('"')):
            message = (
                "this engine reads a comma or an opening quote as a list of keys. Use another key."
            )
            raise SettingsError(Problem(origin.where, "server.api_key", message))
        self.key_variable("LLAMA_API_KEY")

    def cache_limit(self, name: str) -> None:
        """Pass allocator.cache_limit as a variable, or note that a limit of 0 cannot be passed."""
        if self.plan.settings.allocator.cache_limit:
            self.variable("allocator.cache_limit", name)
        else:
            self.notes.append("allocator.cache_limit (0): it reads 0 as unset")

    def when_off(self, key: str, words: str) -> None:
        """Add `words` to the command if the setting is off."""
        self.handled.add(key)
        if not self.plan.merged[key].value:
            self.words.append(words)

    def budget(self, note: str, base_bytes: int | None = None) -> None:
        """Note how far the target enforces the budget.

        With `base_bytes`, also pass the budget as a fraction of that size.
        """
        self.handled |= {"memory.utilization", "memory.budget_gib"}
        self.notes.append(f"the budget, {format_size(self.plan.budget.bytes)}: {note}")
        if base_bytes:
            utilization = self.plan.settings.memory.utilization
            is_same_base = utilization and base_bytes == self.plan.hardware.pool_bytes
            rounded_down = math.floor(self.plan.budget.bytes / base_bytes * 1e4) / 1e4
            fraction = utilization if is_same_base else rounded_down
            self.words.append(f"--gpu-memory-utilization {fraction:g}")


def export(plan: Plan, target: str) -> str:
    """Return the shell command for `target`, after comments on what it cannot enforce."""
    if target == "env":
        return _environment(plan)
    plan.check_generates("An export to another engine")
    name = str(plan.settings.model.name)
    model = converted.folder_of(name) or name  # only `launch` knows a converted model's name
    command = _TARGETS[target](plan, shlex.quote(str(model)))
    if model != name:
        command.handled.add("model.revision")
    flags, lacking = default_flags(plan, target)
    command.words += flags
    command.notes += lacking
    server = plan.settings.server
    host = server.host
    if server.api_key and not command.takes_key:
        host = host if is_loopback(host) else "127.0.0.1"
        command.notes.append(f"server.api_key: {_NO_KEY_SUPPORT}")
    command.words.append(f"--host {shlex.quote(host)}")
    command.flag("server.port", "--port")
    if target not in ("vllm", "llama.cpp"):
        command.variables |= _mlx_variables(plan)
    for key, declaration in DECLARATIONS.items():
        value = plan.merged[key].value
        if key.startswith(_TRACKED) and key not in command.handled and value not in (None, False):
            command.notes.append(f"{key} ({declaration.show(value)})")
    for key in _TRACKED_IF_SET:
        if key not in command.handled and plan.merged.set_by_user(key) and plan.merged[key].value:
            command.notes.append(f"{key} ({plan.merged[key].value})")
    comments = [f"{target} cannot enforce:", *(f"- {note}" for note in command.notes)]
    if target == "llama.cpp" and plan.hardware.family == "strix-halo":
        comments.insert(0, "For this GPU, use llama.cpp's Vulkan build (cmake -DGGML_VULKAN=ON).")
    assignments = [f"{name}={shlex.quote(str(value))}" for name, value in command.variables.items()]
    lines = [f"# {' '.join(comment.split())}" for comment in comments]
    return "\n".join([*lines, " \\\n  ".join([*assignments, *command.words])])


def export_warnings(plan: Plan, target: str) -> list[str]:
    """Return warnings about a model format or an API key that the target cannot handle."""
    name = str(plan.settings.model.name)
    if target == "llama.cpp":
        return [f"llama.cpp reads only GGUF files. Set the variable GGUF to one of {name}."]
    if target == "mlx-lm" and plan.settings.server.api_key:
        return [f"mlx-lm cannot enforce server.api_key: {_NO_KEY_SUPPORT}."]
    mlx_only = plan.fit.model_spec.mlx_only if plan.model else name.startswith("mlx-community/")
    if target != "vllm" or not mlx_only:
        return []
    return [
        f"{name} is in MLX's own format, which vLLM cannot read. Give --model the original "
        "release, or one quantized for vLLM (AWQ, GPTQ or FP8)."
    ]


def _mlx_variables(plan: Plan) -> dict[str, str]:
    """Return MLX's variables, less the kernels' folder, which suits only our MLX and this GPU."""
    return {
        name: origin.value
        for name, origin in plan.environment.items()
        if name.isidentifier() and name != "MLX_PTX_CACHE_DIR"
    }


def _environment(plan: Plan) -> str:
    """Return `export` lines with which `launch` makes this same plan again on this machine."""
    variables = _mlx_variables(plan)
    for key, declaration in DECLARATIONS.items():
        value = plan.merged[key].value
        if key == "prompt_cache.limit" and plan.merged[key].layer == "derived":
            continue  # if the user set this limit, all of it would have to fit beside a request
        if value not in (None, ()) and not declaration.option.secret:
            variables[declaration.variable] = _as_variable(value)
    if plan.settings.server.api_key:
        # Without the key, which is left out, these variables must not start an open server.
        variables[DECLARATIONS["server.allow_unauthenticated"].variable] = "false"
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    secret = (
        [f"# The API key is left out. Set {_KEY_VARIABLE}."] if plan.settings.server.api_key else []
    )
    return "\n".join(
        [*secret, "# Programs other than launch read only the MLX_ variables.", *lines]
    )


def _as_variable(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def _vllm(plan: Plan, model: str) -> _Command:
    command = _Command(plan, [f"vllm serve {model}"])
    hardware = plan.hardware
    total = hardware.total_bytes or hardware.device_bytes
    if plan.settings.kv.budget:
        command.budget("--kv-cache-memory-bytes replaces the fraction", total)
    else:
        command.budget(
            "it sizes its KV cache to this share of total memory, once at start-up", total
        )
    command.flag("batch.parallel", "--max-num-seqs")
    # vLLM's own default suits the model. With a small value, a vision model does not start.
    if plan.merged.set_by_user("batch.prefill_step"):
        command.flag(
            "batch.prefill_step",
            "--max-num-batched-tokens",
            lambda step: max(step, plan.settings.batch.parallel),
        )
    command.handled.add("batch.prefill_step")
    command.key_variable("VLLM_API_KEY")
    if plan.settings.server.api_key:
        command.notes.append("server.api_key on routes such as /invocations: it guards /v1")
    command.flag("model.revision", "--revision")
    command.flag("kv.max_context", "--max-model-len")
    if plan.merged.set_by_user("model.dtype"):
        command.flag("model.dtype", "--dtype")
    command.flag("kv.budget", "--kv-cache-memory-bytes")
    command.when_off("prompt_cache.enabled", "--no-enable-prefix-caching")
    command.flag("model.trust_remote_code", "--trust-remote-code")
    return command


def _prompt_cache_bytes(plan: Plan) -> int:
    """Return a prompt cache size for another engine.

    Its cache does not shrink when requests need memory, as ours does, so it gets only part of our
    derived limit.
    """
    limit = plan.settings.prompt_cache.limit or 0
    if plan.merged.set_by_user("prompt_cache.limit"):
        return limit
    return min(plan.budget.bytes // 5, limit // 2)


def _vllm_mlx(plan: Plan, model: str) -> _Command:
    command = _Command(plan, [f"vllm-mlx serve {model}", "--continuous-batching"])
    command.budget("its fraction of the working set is MLX's soft limit", plan.hardware.pool_bytes)
    command.takes_key = True
    if plan.settings.server.api_key:
        command.words.append(f'--api-key "${{{_KEY_VARIABLE}:?set it to the API key}}"')
        command.notes.append("the API key's secrecy: it takes only a flag, which `ps` shows")
    command.cache_limit("MLX_BUFFER_CACHE_LIMIT")
    command.flag("batch.parallel", "--max-num-seqs")
    command.flag("batch.parallel", "--completion-batch-size")
    command.flag("batch.max_prefill", "--prefill-batch-size")
    command.flag("batch.prefill_step", "--prefill-step-size")
    command.flag("kv.max_size", "--max-kv-size")
    command.when_off("prompt_cache.enabled", "--disable-prefix-cache")
    if plan.settings.prompt_cache.enabled:
        command.flag(
            "prompt_cache.limit",
            "--cache-memory-mb",
            lambda _: max(_prompt_cache_bytes(plan) // MIB, 1),
        )
    command.flag("model.trust_remote_code", "--trust-remote-code")
    return command


def _mlxcel(plan: Plan, model: str) -> _Command:
    command = _Command(
        plan, [f"mlxcel-server --model {model}"], {"MLXCEL_MEMORY_LIMIT": plan.budget.bytes}
    )
    command.budget("MLXCEL_MEMORY_LIMIT is a soft limit")
    command.llama_key_variable()
    command.variable("memory.wired_limit", "MLXCEL_WIRED_LIMIT")
    command.cache_limit("MLXCEL_CACHE_LIMIT")
    command.variable("allocator.clear_interval", "MLXCEL_CACHE_CLEAR_INTERVAL")
    command.flag("batch.parallel", "--parallel")
    command.flag("batch.max_prefill", "--max-batch-prefill")
    command.flag("kv.budget", "--kv-cache-budget")
    command.when_off("prompt_cache.enabled", "--no-prompt-cache")
    return command


def _mlx_lm(plan: Plan, model: str) -> _Command:
    command = _Command(plan, [f"mlx_lm.server --model {model}"])
    command.budget("it has no limit of any kind")
    command.flag("batch.parallel", "--decode-concurrency")
    command.flag("batch.max_prefill", "--prompt-concurrency")
    command.flag("batch.prefill_step", "--prefill-step-size")
    command.flag("kv.bits", "--kv-bits")
    # mlx-lm cannot load a draft head, which is then listed among what it cannot enforce.
    has_draft_model = plan.settings.model.draft and not (
        plan.model and plan.fit.model_spec.draft_head
    )
    unbatched = plan.settings.kv.bits or has_draft_model
    if plan.settings.batch.parallel > 1 and unbatched:
        command.notes.append("batch.parallel: with --kv-bits or --draft-model it does not batch")
    if plan.settings.prompt_cache.enabled and unbatched:
        command.notes.append(
            "prompt_cache.limit: with --kv-bits or --draft-model it ignores --prompt-cache-bytes"
        )
    elif plan.settings.prompt_cache.enabled and plan.model and not plan.fit.model_spec.batches:
        command.notes.append("prompt_cache.limit: for this model it ignores --prompt-cache-bytes")
    command.when_off("prompt_cache.enabled", "--prompt-cache-size 0")
    command.flag("prompt_cache.limit", "--prompt-cache-bytes", lambda _: _prompt_cache_bytes(plan))
    command.flag("model.adapter", "--adapter-path")
    if has_draft_model:
        command.flag("model.draft", "--draft-model")
        command.flag("model.draft_tokens", "--num-draft-tokens")
    command.flag("model.trust_remote_code", "--trust-remote-code")
    return command


def _llama_cpp(plan: Plan, model: str) -> _Command:
    """Build llama-server's command. Its slots share one KV cache, all allocated at start-up."""
    command = _Command(plan, ['llama-server --model "${GGUF:?set it to a GGUF file}"'])
    settings = plan.settings
    margin_bytes = plan.hardware.pool_bytes - plan.budget.bytes
    sized = "; the context suits the model as sized here, not the GGUF file" if plan.model else ""
    command.budget(f"--fit-target is a margin of free device memory, kept only at start-up{sized}")
    command.words += [f"--fit-target {margin_bytes // MIB}", "--kv-unified"]
    command.llama_key_variable()
    command.flag("batch.parallel", "--parallel")
    for flag in ("--batch-size", "--ubatch-size"):
        command.flag("batch.prefill_step", flag, lambda step: max(step, settings.batch.parallel))
    command.flag("kv.max_context", "--ctx-size")
    if settings.kv.bits in (4, 8):
        for flag in ("--cache-type-k", "--cache-type-v"):
            command.flag("kv.bits", flag, lambda bits: f"q{bits}_0")
    command.when_off("prompt_cache.enabled", "--no-cache-prompt")
    cache_bytes = _prompt_cache_bytes(plan)
    if plan.model and not plan.merged.set_by_user("prompt_cache.limit"):
        spare_bytes = plan.fit.spare_bytes(plan.fit.context_limit, settings.batch.prefill_step)
        cache_bytes = min(cache_bytes, max(spare_bytes, 0))
    command.flag("prompt_cache.limit", "--cache-ram", lambda _: cache_bytes // MIB)
    return command


_TARGETS = {
    "vllm": _vllm,
    "vllm-mlx": _vllm_mlx,
    "mlxcel": _mlxcel,
    "mlx-lm": _mlx_lm,
    "llama.cpp": _llama_cpp,
}
