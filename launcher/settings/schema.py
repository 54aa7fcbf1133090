"""Every setting, declared once. Flags, variables, help, JSON Schema and docs come from here."""

import ipaddress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from launcher.settings import value_types
from launcher.settings.node_list import Nodes


@dataclass(frozen=True)
class Option:
    """A setting's metadata: its flags, its help text, and where it applies."""

    flags: str
    help: str
    unset: str = ""  # shown as the default when the value is None
    mlx_variable: str = ""  # the environment variable that passes the value to MLX
    backends: tuple[str, ...] = ()  # the backends that the setting affects; empty means all
    per_machine: bool = False  # never taken from a shipped profile for other hardware
    is_path: bool = False  # may be a path, relative to the file that holds it
    secret: bool = False
    unset_words: tuple[str, ...] = ("none", "auto")  # what clears a lower layer's value


class Section(BaseModel):
    """One [table] of a settings file. Each field is a setting, annotated with its `Option`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


UNGUARDED = (
    "is open to other machines, so it needs an API key. "
    "Set LAUNCH_SERVER__API_KEY or --api-key, or add --allow-unauthenticated."
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


_CUDA = ("cuda",)
_GPUS = ("metal", "cuda", "rocm")


# fmt: off
class MemorySettings(Section):
    utilization: Annotated[value_types.Fraction | None, Option(
        "--gpu-memory-utilization", "The budget, as a fraction of the pool.",
    )] = 0.90
    budget_gib: Annotated[value_types.Gibibytes | None, Option(
        "--gpu-memory-utilization-gb", "The budget in GiB, in place of a fraction.",
    )] = None
    host_reserve: Annotated[value_types.Size, Option(
        "--host-reserve", "Memory of the pool that stays available to everything else.",
        per_machine=True,
    )] = 2**30
    wired_limit: Annotated[value_types.Size | None, Option(
        "--wired-limit", "Memory that macOS may not page out; 0 wires nothing.",
        unset="the budget", backends=("metal",), per_machine=True,
    )] = None
    max_wait: Annotated[value_types.Seconds, Option(
        "--max-memory-wait", "How long a request waits for memory that other programs took.",
    )] = 30.0


class AllocatorSettings(Section):
    cache_limit: Annotated[value_types.Size | None, Option(
        "--cache-limit", "Freed buffers that MLX may keep for reuse; 0 keeps none.",
        unset="a share of the budget", per_machine=True,
    )] = None
    clear_interval: Annotated[value_types.CountOrZero, Option(
        "--cache-clear-interval", "Steps between clears of the buffer cache; 0 is never.",
        per_machine=True,
    )] = 0


class MlxSettings(Section):
    max_ops_per_buffer: Annotated[value_types.Count | None, Option(
        "--max-ops-per-buffer", "Operations that MLX submits to the GPU at once.",
        unset="MLX's own", mlx_variable="MLX_MAX_OPS_PER_BUFFER", backends=_GPUS, per_machine=True,
    )] = None
    max_mb_per_buffer: Annotated[value_types.Count | None, Option(
        "--max-mb-per-buffer", "Array elements (in units of 2^20) that MLX submits at once.",
        unset="MLX's own", mlx_variable="MLX_MAX_MB_PER_BUFFER", backends=_GPUS, per_machine=True,
    )] = None


class CudaSettings(Section):
    graphs: Annotated[value_types.Switch | None, Option(
        "--cuda-graphs/--no-cuda-graphs",
        "Let MLX submit work as CUDA graphs. Their cache takes gigabytes, and on GB10 they are "
        "reported to give wrong results.",
        mlx_variable="MLX_USE_CUDA_GRAPHS", backends=_CUDA, per_machine=True,
    )] = False
    graph_cache_size: Annotated[value_types.Count | None, Option(
        "--cuda-graph-cache-size", "CUDA graphs that MLX keeps, while they are on.",
        mlx_variable="MLX_CUDA_GRAPH_CACHE_SIZE", backends=_CUDA, per_machine=True,
    )] = 2000
    attention_cache_size: Annotated[value_types.Count | None, Option(
        "--cuda-attention-cache-size", "cuDNN attention plans that MLX keeps.",
        mlx_variable="MLX_CUDA_SDPA_CACHE_SIZE", backends=_CUDA, per_machine=True,
    )] = 2000


class BatchSettings(Section):
    enabled: Annotated[value_types.Switch, Option(
        "--batch/--no-batch", "Run requests together; off means one at a time.",
    )] = True
    parallel: Annotated[value_types.Count, Option(
        "--parallel --max-batch-size", "Requests that run at once; to embed or rerank, texts.",
    )] = 4
    max_prefill: Annotated[value_types.Count, Option(
        "--max-batch-prefill",
        "Prompts that are prefilled in one step. With 1, a short one waits behind a long one.",
    )] = 4
    prefill_step: Annotated[value_types.Count, Option(
        "--prefill-step-size", "Prompt tokens that are prefilled in one step.", per_machine=True,
    )] = 2048
    mixed_prefill_step: Annotated[value_types.Count, Option(
        "--mixed-prefill-step-size",
        "Prompt tokens in one step while other requests decode. It bounds their token latency.",
        per_machine=True,
    )] = 512
    max_queue: Annotated[value_types.CountOrZero, Option(
        "--max-queue", "Requests that may wait; one more gets 429.",
    )] = 256


class KvSettings(Section):
    max_context: Annotated[value_types.Window | None, Option(
        "--max-context", "The most tokens in a prompt and its completion together.",
        unset="the longest that fits",
    )] = None
    budget: Annotated[value_types.Size | None, Option(
        "--kv-cache-budget", "A cap on the caches of all running requests, inside the budget.",
    )] = None
    max_size: Annotated[value_types.Window | None, Option(
        "--max-kv-size", "Tokens that full attention remembers: the first 4 and the latest.",
    )] = None
    bits: Annotated[value_types.Bits | None, Option(
        "--kv-bits", "Quantize the KV cache of the layers that support it.",
    )] = None


class PromptCacheSettings(Section):
    enabled: Annotated[value_types.Switch, Option(
        "--prompt-cache/--no-prompt-cache", "Reuse the KV cache of shared prompt prefixes.",
    )] = True
    limit: Annotated[value_types.Size | None, Option(
        "--prompt-cache-bytes", "The most that the prompt cache holds.",
        unset="all that requests leave idle", per_machine=True,
    )] = None
    disk: Annotated[value_types.Size, Option(
        "--prompt-cache-disk",
        "The most that the prompt cache keeps on disk, users' text included; 0 writes nothing.",
    )] = 0
    dir: Annotated[value_types.Folder | None, Option(
        "--prompt-cache-dir", "Where the prompt cache keeps its files.",
        unset="in the user's cache folder", is_path=True,
    )] = None


class ModelSettings(Section):
    name: Annotated[value_types.ModelName | None, Option(
        "--model", "A Hugging Face id or a folder.",
        unset="a small chat model", is_path=True,
    )] = None
    revision: Annotated[value_types.Revision | None, Option(
        "--revision", "The model's branch, tag or commit on the hub.", unset="main",
    )] = None
    task: Annotated[value_types.Task, Option(
        "--task", "What the model does: generate, embed or rerank. auto reads it from its files.",
    )] = "auto"
    adapter: Annotated[value_types.Folder | None, Option(
        "--adapter-path", "The folder of an adapter that mlx_lm.lora trained.", is_path=True,
    )] = None
    draft: Annotated[value_types.ModelName | None, Option(
        "--draft-model", "A draft head or a small model that drafts tokens, to decode faster.",
        is_path=True,
    )] = None
    mtp: Annotated[value_types.Switch, Option(
        "--mtp/--no-mtp", "Draft with a multi-token-prediction head that lies inside the model.",
    )] = True
    draft_tokens: Annotated[value_types.Count, Option(
        "--num-draft-tokens",
        "The most draft tokens in one step. A draft head raises the default, to suit itself.",
    )] = 3
    lookup_tokens: Annotated[value_types.CountOrZero, Option(
        "--lookup-tokens",
        "Draft tokens to copy from earlier text that the output repeats (n-gram); 0 is off.",
    )] = 7
    dtype: Annotated[value_types.DType, Option(
        "--dtype", "The type of the weights that are not quantized.",
    )] = "auto"
    trust_remote_code: Annotated[value_types.Switch, Option(
        "--trust-remote-code/--no-trust-remote-code", "Run Python code that comes with the model.",
    )] = False
    chat_template: Annotated[value_types.File | None, Option(
        "--chat-template", "A file with a Jinja chat template, in place of the model's own.",
        is_path=True,
    )] = None
    idle_timeout: Annotated[value_types.Seconds | None, Option(
        "--idle-timeout", "Unload the model after so long without a request. The next loads it.",
        unset="never",
    )] = None

    @property
    def stated_task(self) -> Literal["generate", "embed", "rerank"] | None:
        return None if self.task == "auto" else self.task


class MediaSettings(Section):
    vision: Annotated[value_types.Switch, Option(
        "--vision/--no-vision", "Load the model's vision tower, if it has one and that fits.",
    )] = True
    max_pixels: Annotated[value_types.Count | None, Option(
        "--max-pixels", "A larger image is scaled down to this many pixels.",
        unset="2,097,152, or less if the model or the budget needs it",
    )] = None
    max_images: Annotated[value_types.Count, Option(
        "--max-images",
        "The most images in a request. Older ones are left out; more in one message get 400.",
    )] = 256
    decode_memory: Annotated[value_types.Size | None, Option(
        "--image-decode-memory", "What decoding one image may take; beyond it the image gets 400.",
        unset="1/24 of what the model leaves, from 96 to 384 MiB",
    )] = None
    allowed_hosts: Annotated[value_types.Hosts, Option(
        "--allowed-media-hosts", "Hosts from which image URLs may be fetched. * is a wildcard.",
    )] = ()


class DefaultsSettings(Section):
    temperature: Annotated[value_types.Temperature | None, Option(
        "--temp", "The temperature of a request that gives none; 0 is greedy.",
        unset="the model's, or 0",
    )] = None
    top_p: Annotated[value_types.Probability | None, Option(
        "--top-p", "Sample from the likeliest tokens that add up to this probability.",
        unset="the model's, or 1",
    )] = None
    top_k: Annotated[value_types.TopK | None, Option(
        "--top-k", "Sample from this many of the likeliest tokens; 0 is all.",
        unset="the model's, or 0",
    )] = None
    min_p: Annotated[value_types.Probability | None, Option(
        "--min-p", "Leave out tokens below this fraction of the likeliest one's probability.",
        unset="the model's, or 0",
    )] = None
    presence_penalty: Annotated[value_types.Penalty | None, Option(
        "--presence-penalty", "Lower the logit of each token that the answer has already.",
        unset="0",
    )] = None
    frequency_penalty: Annotated[value_types.Penalty | None, Option(
        "--frequency-penalty", "Lower a token's logit for each time that the answer has it.",
        unset="0",
    )] = None
    repetition_penalty: Annotated[value_types.PenaltyFactor | None, Option(
        "--repetition-penalty", "Scale down the logits of earlier tokens; 1 is off.",
        unset="the model's, or 1",
    )] = None
    max_tokens: Annotated[value_types.Count | None, Option(
        "--max-tokens", "The longest answer, for a request that gives no limit.",
        unset="until the context is full",
    )] = None
    reasoning_effort: Annotated[value_types.Effort | None, Option(
        "--reasoning-effort", "How hard the model thinks, from minimal to max; none turns it off.",
        unset="the chat template's", unset_words=("auto",),
    )] = None
    thinking_budget: Annotated[value_types.CountOrZero | None, Option(
        "--thinking-budget", "Close a chat's reasoning after this many tokens, so that it answers.",
        unset="no limit",
    )] = None
    chat_template_kwargs: Annotated[value_types.JsonObject | None, Option(
        "--chat-template-args", "Variables for the chat template. A request's own override them.",
    )] = None


class FastPathSettings(Section):
    overlap: Annotated[value_types.Switch | None, Option(
        "--overlap/--no-overlap", "Submit the next step while the GPU runs this one.",
        backends=_GPUS, per_machine=True,
    )] = True
    linear_kernels: Annotated[value_types.Switch | None, Option(
        "--linear-kernels/--no-linear-kernels", "Matmuls that read weights once for a whole batch.",
        backends=_CUDA, per_machine=True,
    )] = True
    fused_projections: Annotated[value_types.Switch | None, Option(
        "--fused-projections/--no-fused-projections", "Merge linear layers that share an input.",
        per_machine=True,
    )] = True
    paged_attention: Annotated[value_types.Switch | None, Option(
        "--paged-attention/--no-paged-attention", "Kernels that update KV and state in place.",
        backends=_CUDA, per_machine=True,
    )] = True
    fused_blocks: Annotated[value_types.Switch | None, Option(
        "--fused-blocks/--no-fused-blocks", "Fuse the small operations of a replayed step.",
        backends=_CUDA, per_machine=True,
    )] = True
    compiled_decode: Annotated[value_types.Switch | None, Option(
        "--compiled-decode/--no-compiled-decode", "Replay a decode step as one CUDA graph.",
        backends=_CUDA, per_machine=True,
    )] = True
    fused_sampling: Annotated[value_types.Switch | None, Option(
        "--fused-sampling/--no-fused-sampling", "Sample a batch with two kernels.",
        backends=_CUDA, per_machine=True,
    )] = True
    cpu_kernels: Annotated[value_types.Switch | None, Option(
        "--cpu-kernels/--no-cpu-kernels",
        "Threaded vector kernels for matmuls, attention and recurrence, which g++ compiles once.",
        unset="on, if g++ is installed", backends=("cpu",), per_machine=True,
    )] = None
    cpu_threads: Annotated[value_types.Threads | None, Option(
        "--threads", "Threads of the CPU kernels.",
        unset="one for each physical core, within the affinity mask and the cgroup's quota",
        backends=("cpu",), per_machine=True,
    )] = None
    openblas: Annotated[value_types.Switch | None, Option(
        "--openblas/--no-openblas", "Multiply float32 matrices with the system's OpenBLAS.",
        backends=("cpu",), per_machine=True,
    )] = True


class ServerSettings(Section):
    host: Annotated[value_types.Host, Option("--host", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[value_types.Port, Option("--port", "The port; 0 takes a free one.")] = 8080
    api_key: Annotated[value_types.Secret | None, Option(
        "--api-key", "Require this key on every route but /health.", secret=True,
    )] = Field(default=None, repr=False)
    allow_unauthenticated: Annotated[value_types.Switch, Option(
        "--allow-unauthenticated/--no-allow-unauthenticated",
        "Permit an address beyond loopback with no API key.",
    )] = False
    cors_origins: Annotated[value_types.Texts, Option(
        "--cors-origins",
        "Origins of web pages and apps that may call the server; others get 403. * is a wildcard.",
    )] = ()
    allowed_hosts: Annotated[value_types.Texts, Option(
        "--allowed-hosts",
        "Names that the Host header may have, beyond localhost and IP addresses. * is a wildcard.",
    )] = ()
    max_body: Annotated[value_types.Size | None, Option(
        "--max-body-size", "The largest request body; a larger one gets 413.",
        unset="64 bytes a token of context, at least 4 MiB",
    )] = None
    queue_memory: Annotated[value_types.Size | None, Option(
        "--queue-memory",
        "What connections and waiting requests may hold; beyond it they wait or get 429.",
        unset="1/32 of what the model leaves, from 8 to 256 MiB",
    )] = None
    grammar_memory: Annotated[value_types.Size | None, Option(
        "--grammar-memory",
        "What compiling one request's schemas may take; beyond it they get 400.",
        unset="1/16 of what the model leaves, from 16 to 128 MiB",
    )] = None
    upload_timeout: Annotated[value_types.Seconds, Option(
        "--upload-timeout",
        "How long a body may take to arrive (then 408), or a response may go unread.",
    )] = 120.0
    stall_timeout: Annotated[value_types.Seconds, Option(
        "--stall-timeout", "How long the engine may be silent and idle before it is restarted.",
    )] = 15.0
    drain_timeout: Annotated[value_types.Seconds, Option(
        "--drain-timeout", "How long accepted requests may run on after SIGTERM.",
    )] = 60.0

    @property
    def is_unguarded(self) -> bool:
        """Whether other machines could connect without a key, and the user has not allowed that."""
        return not (is_loopback(self.host) or self.api_key or self.allow_unauthenticated)


class ClusterSettings(Section):
    nodes: Annotated[Nodes, Option(
        "--nodes", "The machines that share the model, each a [[cluster.nodes]]. Rank 0 is first.",
    )] = ()
    rank: Annotated[value_types.CountOrZero | None, Option(
        "--rank", "Which of the nodes this machine is. Rank 0 serves.",
    )] = None
    key: Annotated[value_types.Secret | None, Option(
        "--cluster-key", "The shared secret that authenticates the nodes.", secret=True,
    )] = Field(default=None, repr=False)
    split: Annotated[value_types.Split, Option(
        "--split", "pipeline gives each node some layers, and tensor a slice of every layer.",
    )] = "pipeline"
    transport: Annotated[value_types.Transport, Option(
        "--transport", "MLX's backend for tensors: ring, or nccl or jaccl, which were never run.",
    )] = "ring"
    batches: Annotated[value_types.Count | None, Option(
        "--batches-in-flight", "Batches that are in a pipeline at once.", unset="one for each node",
    )] = None
    link_port: Annotated[value_types.Port, Option(
        "--link-port", "Rank 0's second port, for tensors; 0 takes a free one.",
    )] = 0
    timeout: Annotated[value_types.Seconds, Option(
        "--cluster-timeout", "How long a rank may be silent before it counts as lost.",
    )] = 15.0

    def name(self, rank: int) -> str:
        return f"rank {rank} ({self.nodes[rank]['address']})"
# fmt: on


class Settings(BaseSettings):
    """The merged values. layers.py reads the sources, and those of pydantic-settings are off.

    pydantic-settings merges its sources before it validates them. That loses overridden values, any
    error in them, and the file or variable that each value came from.
    """

    model_config = SettingsConfigDict(frozen=True, extra="forbid", defer_build=True)

    memory: MemorySettings
    allocator: AllocatorSettings
    mlx: MlxSettings
    cuda: CudaSettings
    batch: BatchSettings
    kv: KvSettings
    prompt_cache: PromptCacheSettings
    model: ModelSettings
    media: MediaSettings
    defaults: DefaultsSettings
    fast: FastPathSettings
    server: ServerSettings
    cluster: ClusterSettings

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        *_: Any,
        **__: Any,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)
