"""The facts about a machine that planning needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher.settings.sizes import GIB, KIB, MIB


@dataclass(frozen=True)
class Platform:
    """Facts about one MLX backend, which generic code reads so that it need not test the name."""

    name: str
    default_model: str
    overhead_bytes: int  # an estimate of the runtime's own memory in the pool, with `slack_bytes`
    cache_cap_bytes: int  # the buffer cache gains nothing from more than this
    pooling_overhead_bytes: int | None = None  # if it is less for a model that embeds or reranks
    fused_head_sizes: tuple[int, ...] = ()  # other sizes build the whole score matrix in prefill
    fused_decode_head_sizes: tuple[int, ...] = ()  # further sizes that are fused only in decoding
    slack_bytes: int = 0  # what the driver's pool may add to MLX's buffers between two readings
    graph_ops: int = 0  # the operations in a CUDA graph, unless mlx.max_ops_per_buffer is set
    graph_op_bytes: int = 0  # for each operation of each cached graph
    compiles_kernels: bool = False  # it compiles on first use, so shapes need a warm-up
    has_slow_gauge: bool = False  # a reading of its memory can outlast a decode step
    splits_stock_matmuls: bool = False  # for a few rows, which makes their products larger
    expands_masks: bool = False  # fused attention converts a mask array for every head
    needs_float32_experts: bool = False  # unquantized experts run in no other dtype
    mallocs_buffers: bool = False  # MLX's buffers come from the C heap
    # The default value of each MLX variable, and the reason for it.
    environment: Mapping[str, tuple[str, str]] = field(default_factory=dict)


_GPU_MODEL = "mlx-community/Qwen3-4B-Instruct-2507-4bit"

METAL = Platform(
    "metal",
    _GPU_MODEL,
    256 * MIB,
    4 * GIB,
    fused_head_sizes=(64, 72, 80, 96, 128),
    fused_decode_head_sizes=(256,),
)
ROCM = Platform("rocm", _GPU_MODEL, GIB, 2 * GIB)
CUDA = Platform(
    "cuda",
    _GPU_MODEL,
    overhead_bytes=1024 * MIB,  # docs/budget.md derives these, and GB10's, from measurements
    pooling_overhead_bytes=896 * MIB,
    cache_cap_bytes=4 * GIB,
    fused_head_sizes=tuple(range(8, 129, 8)),
    slack_bytes=256 * MIB,
    graph_ops=100,
    graph_op_bytes=48 * KIB,
    compiles_kernels=True,
    has_slow_gauge=True,
    splits_stock_matmuls=True,
    expands_masks=True,
    environment={
        "MLX_ENABLE_CACHE_THRASHING_CHECK": ("0", "a full graph cache should evict, not abort")
    },
)
# The host's memory counts too: the driver's copy of the kernels, its libraries, and each graph.
GB10 = replace(
    CUDA,
    overhead_bytes=2176 * MIB,
    pooling_overhead_bytes=1856 * MIB,
    graph_ops=20,
    graph_op_bytes=60 * KIB,
)
CPU = Platform(
    "cpu",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    overhead_bytes=16 * MIB,
    cache_cap_bytes=256 * MIB,
    needs_float32_experts=True,
    mallocs_buffers=True,
    environment={"MLX_DISABLE_COMPILE": ("1", "mx.compile would run a C++ compiler in the budget")},
)
BACKENDS = {"m-series": METAL, "gb10": GB10, "cuda": CUDA, "strix-halo": ROCM, "cpu": CPU}


@dataclass(frozen=True)
class Hardware:
    """The device that the engine runs on, and its memory pool."""

    family: str
    name: str
    device_bytes: int
    pool_bytes: int  # the part of `device_bytes` that MLX can use
    pool_basis: str  # where `pool_bytes` comes from, for display
    shared: bool  # the pool is host memory too, so our processes count against it
    available_bytes: int | None = None  # at the time of the probe
    compressible_bytes: int = 0  # as in HostMemory
    pressure: str | None = None  # as in HostMemory
    installed_bytes: int | None = None  # if set, it selects the profile in place of `device_bytes`
    total_bytes: int | None = None  # the driver's total, where it is more than the pool can hold
    device_id: str = ""  # how the driver names the GPU
    architecture: str = ""  # what CUDA kernels are compiled for, such as sm_121
    bandwidth: float | str | None = None  # if declared: GB/s, or the name of a chip
    simulated: bool = False  # declared by a profile, and not detected
    runs_kernels: bool = True  # our CUDA kernels need the tensor cores of Ampere or later
    openblas: str | None = None  # the library's name, if the system has it
    cpu_cores: int | None = None  # the physical cores that we may keep busy, if the CPU is in use
    compiler: str | None = None  # the path of a compiler that can build the CPU kernels
    compiler_problem: str | None = None  # what the CPU kernels lack, and how to get it
    needs_kernel_build: bool = False  # that compiler has yet to run
    mlx_problem: str | None = None  # why MLX cannot run at all
    idle_gpu: "Hardware | None" = None  # a GPU that the installed MLX cannot use
    warnings: tuple[str, ...] = ()

    @property
    def backend(self) -> Platform:
        return CPU if self.idle_gpu else BACKENDS[self.family]


@dataclass(frozen=True)
class HostMemory:
    """The host's RAM, as the operating system reports it."""

    total_bytes: int
    available_bytes: int  # includes the page cache, which the kernel gives up on demand
    cgroup_limit_bytes: int | None = None
    compressible_bytes: int = 0  # the part of `available_bytes` that macOS must first compress
    pressure: str | None = None  # the level that macOS reports, unless it is normal

    @property
    def usable_bytes(self) -> int:
        return self.cgroup_limit_bytes or self.total_bytes


@dataclass(frozen=True)
class Host:
    """Everything that a probe may look at, so that tests can substitute another machine."""

    root: Path
    device: Mapping[str, Any]  # `mx.device_info()`, or {"error": why MLX did not start}
    run: Callable[..., str]  # a command's output; empty if it failed
    # These two return 0, except on macOS.
    sysctl: Callable[[str], int] = lambda name: 0
    footprint: Callable[[int], int] = lambda pid: 0

    def read(self, path: str | Path) -> str:
        """Return the text of a file under `root`, or an empty string if it cannot be read."""
        try:
            return (self.root / path).read_text(errors="replace").strip()
        except OSError:
            return ""
