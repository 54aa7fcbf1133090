"""Reading weights one tensor at a time, while the host keeps its reserve."""

import copy
import glob
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from launcher.checkpoint.files import CONFIGS, GENERATION_CONFIG, WEIGHTS, Headers, weight_files
from launcher.checkpoint.locate import all_shards
from launcher.checkpoint.text_files import check_text_files, optional_json, plain_utf8_folder
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.lora import adapt
from launcher.engine.model.meta_tensors import lazy_shard, never_evaluating
from launcher.engine.model.mlx_lm_compat import load_model
from launcher.engine.model.page_cache import drop_pages
from launcher.engine.model.parallel.graph_deps import find_inputs
from launcher.engine.model.parallel.pipeline_parallel import cut
from launcher.engine.model.parallel.tensor_parallel import shard
from launcher.engine.model.patching import patched
from launcher.engine.model.unchanged import reading_unchanged
from launcher.engine.model.weights import cast, dtype_of
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from launcher.memory.model_spec import ModelSpec
from launcher.progress import progress
from launcher.settings.schema import MemorySettings, Settings
from launcher.settings.sizes import MIB, format_size

_CHECK_EVERY_BYTES = 64 * MIB
_DROP_PAGES_EVERY_BYTES = 512 * MIB
# As MLX's allocators and the Metal, CUDA and HIP runtimes word it.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|insufficient memory|(unable|failed|attempting) to allocate|"
    r"cannot allocate memory|resource limit|bad_alloc|ALLOC_FAILED",
    re.I,
)

log = logging.getLogger("launcher")


def lazy_model(folder: Path, shards: Mapping[str, Headers], trust_remote_code: bool) -> nn.Module:
    """Build the model on these tensors of these files, without reading them yet."""
    return model_from_tensors(folder, _open_shards(folder, shards), trust_remote_code)


def model_from_tensors(
    folder: Path, tensors: dict[str, mx.array], trust_remote_code: bool
) -> nn.Module:
    """Run mlx-lm's loader on these tensors, and empty their dict.

    Left alone, the loader merges every file that it finds, and the last copy of a tensor wins.
    """

    def find(search: Callable[..., list[str]], pattern: str, **options: Any) -> list[str]:
        return [pattern] if pattern == str(source / WEIGHTS) else search(pattern, **options)

    def load(call: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        if path != str(source / WEIGHTS):
            return call(path, *args, **options)
        handed_over = dict(tensors)
        tensors.clear()  # so that a tensor is freed once `sanitize` has converted it
        return handed_over

    overrides = {} if _is_sound(folder / GENERATION_CONFIG) else {GENERATION_CONFIG: "{}"}
    with (
        plain_utf8_folder(folder, (*CONFIGS, GENERATION_CONFIG), overrides) as source,
        patched([glob], find, "glob"),
        patched([mx], load, "load"),
    ):
        try:
            return load_model(source, lazy=True, trust_remote_code=trust_remote_code)[0]
        except ValueError:
            check_text_files(folder, CONFIGS)
            raise


def load_weights(
    folder: Path,
    shape: ModelSpec,
    settings: Settings,
    read: Callable[[], Reading],
    drop_page_cache: bool = False,
) -> nn.Module:
    """Load a whole model. With `drop_page_cache`, its files do not stay in the kernel's cache."""
    with reading_unchanged(folder, shape), _load_errors(shape):
        shards = weight_files(folder)
        for name in sorted({path.name for path in folder.glob(WEIGHTS)} - shards.keys()):
            log.warning("Warning: %s is no part of the model, so it is ignored.", folder / name)
        model = lazy_model(folder, shards, settings.model.trust_remote_code)
        _finish(model, shape)
        uncached = _weight_paths(folder, shape) if drop_page_cache else []
        _read_weights(model, settings.memory, read, uncached)
    return model


def load_part(
    folder: Path,
    shape: ModelSpec,
    settings: Settings,
    read: Callable[[], Reading],
    drop_page_cache: bool = False,
) -> tuple[nn.Module, CacheLayout]:
    """Load this node's part of a split model. `shape` is the part's."""
    cluster = settings.cluster
    with reading_unchanged(folder, shape), _load_errors(shape):
        shards = all_shards(folder)
        own = shape.files if shape.segments else shards.keys()
        unread = {
            key: array
            for name in shards.keys() - own
            for key, array in lazy_shard(folder / name, shards[name]).items()
        }
        tensors = _open_shards(folder, {name: shards[name] for name in own})
        tensors |= {key: copy.copy(array) for key, array in unread.items()}
        with never_evaluating():
            model = model_from_tensors(folder, tensors, settings.model.trust_remote_code)
        _finish(model, shape)
        if not shape.segments:
            shard(model, cluster.rank or 0, len(cluster.nodes))
        structure = infer_cache_layout(model, settings.kv.bits, settings.kv.max_size)
        if shape.segments:
            model, structure = cut(model, structure, shape.layers)
        if absent := find_inputs([_weights_of(model)], unread)[0]:
            raise ValueError(f"{min(absent)} has moved to another file since the plan was made.")
        uncached = _weight_paths(folder, shape) if drop_page_cache else []
        _read_weights(model, settings.memory, read, uncached)
    return model, structure


def _open_shards(folder: Path, shards: Mapping[str, Headers]) -> dict[str, mx.array]:
    return {
        key: array
        for name, headers in shards.items()
        for key, array in mx.load(str(folder / name)).items()
        if key in headers
    }


def _is_sound(path: Path) -> bool:
    try:
        optional_json(path)
    except LaunchError:
        return False
    return True


def _weight_paths(folder: Path, shape: ModelSpec) -> list[Path]:
    adapter = [Path(shape.adapter) / "adapters.safetensors"] if shape.adapter else []
    return [*folder.glob(WEIGHTS), *adapter]


@contextmanager
def _load_errors(shape: ModelSpec) -> Iterator[None]:
    """Name the cause of a failed load. Only a file that cannot be read is the download's fault."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause):
            raise DoesNotFit(
                f"Memory ran out while loading {shape.name} ({cause}). Close other programs that "
                "use the memory or the GPU, or choose a smaller model."
            ) from None
        fix = " Check the disk, or fetch the model again." if cause.startswith("[read]") else ""
        raise LaunchError(f"Cannot load {shape.name}: {cause}.{fix}") from None


def _finish(model: nn.Module, shape: ModelSpec) -> None:
    if shape.adapter:
        adapt(model, Path(shape.adapter))
    if dtype_of(model) != shape.dtype:
        cast(model, shape.dtype)


def _weights_of(model: nn.Module) -> list[mx.array]:
    return [array for _, array in tree_flatten(model.parameters())]


def _read_weights(
    model: nn.Module, memory: MemorySettings, read: Callable[[], Reading], uncached: Sequence[Path]
) -> None:
    """Evaluate the weights one by one, and keep the `uncached` files out of the page cache.

    Their pages are dropped at intervals, since a model may be one file of any size.
    """
    arrays = _weights_of(model)
    total = sum(array.nbytes for array in arrays)
    unchecked = _CHECK_EVERY_BYTES
    cached_bytes = 0
    with progress("Loading", total, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        for array in arrays:
            unchecked += array.nbytes
            if unchecked >= _CHECK_EVERY_BYTES:
                _wait_for_memory(array.nbytes, memory, read)
                unchecked = 0
            mx.eval(array)
            mx.synchronize()
            mx.clear_cache()  # what a conversion leaves behind is of no use later
            bar.update(array.nbytes)
            cached_bytes += array.nbytes
            if cached_bytes >= _DROP_PAGES_EVERY_BYTES:
                drop_pages(uncached)
                cached_bytes = 0
    drop_pages(uncached)


def _wait_for_memory(size_bytes: int, memory: MemorySettings, read: Callable[[], Reading]) -> None:
    deadline = time.monotonic() + memory.max_wait
    while (available := (reading := read()).available_bytes) is not None:
        # On a Mac, the weights that are already wired can themselves cause the "warning" level.
        if available - size_bytes >= memory.host_reserve or reading.pressure == "warning":
            return
        if time.monotonic() > deadline:
            raise DoesNotFit(
                f"Loading stopped: for {memory.max_wait:g} s only {format_size(available)} was "
                f"available, and memory.host_reserve keeps {format_size(memory.host_reserve)}. "
                "Close other programs, and start again."
            )
        time.sleep(POLL_SECONDS)
