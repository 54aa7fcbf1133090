"""Load weights a few tensors at a time, pausing whenever the host's memory reserve is at risk."""

import copy
import glob
import logging
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from launcher.checkpoint import all_shards
from launcher.checkpoint.files import CONFIGS, GENERATION_CONFIG, WEIGHTS, Headers, weight_files
from launcher.checkpoint.text_files import (
    check_text_files,
    optional_json,
    plain_utf8_folder,
    read_json,
)
from launcher.engine.model.cache_specs import CacheLayout
from launcher.engine.model.introspect.cache_layout import infer_cache_layout
from launcher.engine.model.lora import adapt
from launcher.engine.model.meta_tensors import lazy_shard, never_evaluating
from launcher.engine.model.mlx_lm_compat import load_model, model_classes
from launcher.engine.model.multimodal.registry import new_tower, set_weights
from launcher.engine.model.multimodal.tower import Tower
from launcher.engine.model.page_cache import drop_pages
from launcher.engine.model.parallel.graph_deps import find_inputs
from launcher.engine.model.parallel.pipeline_parallel import cut
from launcher.engine.model.parallel.tensor_parallel import shard
from launcher.engine.model.patching import patched
from launcher.engine.model.stored_tensors import TensorReader, find_stored, is_unread, open_file
from launcher.engine.model.unchanged import reading_unchanged
from launcher.engine.model.weights import cast, dtype_of
from launcher.engine.scheduling.memory_monitor import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from launcher.memory.model_spec import ModelSpec
from launcher.progress import progress
from launcher.settings.schema import MemorySettings, Settings
from launcher.settings.sizes import MIB, format_size

_GROUP_BYTES = 256 * MIB
_DROP_PAGES_EVERY_BYTES = 512 * MIB
# The ways in which MLX's allocators and the Metal, CUDA and HIP runtimes report a lack of memory.
_OUT_OF_MEMORY = re.compile(
    r"out ?of ?memory|insufficient memory|(unable|failed|attempting) to allocate|"
    r"cannot allocate memory|resource limit|bad_alloc|ALLOC_FAILED",
    re.I,
)

log = logging.getLogger("launcher")


def lazy_model(
    folder: Path, shards: Mapping[str, Headers], trust_remote_code: bool, **load_options: Any
) -> nn.Module:
    """Build the model on the tensors that `shards` lists for each file, without reading them."""
    return model_from_tensors(
        folder, open_shards(folder, shards), trust_remote_code, **load_options
    )


def model_from_tensors(
    folder: Path, tensors: dict[str, mx.array], trust_remote_code: bool, **load_options: Any
) -> nn.Module:
    """Build the model by running mlx-lm's loader on these tensors. This empties `tensors`."""
    return model_and_config(folder, tensors, trust_remote_code, **load_options)[0]


def model_and_config(
    folder: Path, tensors: dict[str, mx.array], trust_remote_code: bool, **load_options: Any
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model, and its configuration as mlx-lm's loader completes it.

    `glob.glob` and `mx.load` are patched to hand the tensors over. Unpatched, the loader would
    merge every weight file in the folder, and the last copy of a tensor would win.
    """

    def find_files(search: Callable[..., list[str]], pattern: str, **options: Any) -> list[str]:
        return [pattern] if pattern == str(source / WEIGHTS) else search(pattern, **options)

    def load_file(call: Callable[..., Any], path: Any, *args: Any, **options: Any) -> Any:
        if path != str(source / WEIGHTS):
            return call(path, *args, **options)
        handed_over = dict(tensors)
        tensors.clear()  # so that a tensor is freed once `sanitize` has converted it
        return handed_over

    overrides = {} if _is_valid_or_absent(folder / GENERATION_CONFIG) else {GENERATION_CONFIG: "{}"}
    with (
        plain_utf8_folder(folder, (*CONFIGS, GENERATION_CONFIG), overrides) as source,
        patched([glob], find_files, "glob"),
        patched([mx], load_file, "load"),
    ):
        try:
            options = {"get_model_classes": model_classes, **load_options}
            return load_model(source, lazy=True, trust_remote_code=trust_remote_code, **options)
        except ValueError:
            check_text_files(folder, CONFIGS)
            raise


def load_weights(
    folder: Path,
    model_spec: ModelSpec,
    settings: Settings,
    read_memory: Callable[[], Reading],
    drop_page_cache: bool = False,
    read_tensors: TensorReader | None = None,
    build: Callable[..., nn.Module] = lazy_model,
    **load_options: Any,
) -> nn.Module:
    """Load a whole model. `drop_page_cache` keeps its files out of the OS's page cache.

    `build` makes the lazy model. By default, `load_options` go to mlx-lm's `load_model`.
    """
    with reading_unchanged(folder, model_spec), _load_errors(model_spec):
        shards = weight_files(folder)
        for name in sorted({path.name for path in folder.glob(WEIGHTS)} - shards.keys()):
            log.warning("Warning: %s is no part of the model, so it is ignored.", folder / name)
        model = build(folder, shards, settings.model.trust_remote_code, **load_options)
        _apply_adapter_and_dtype(model, model_spec)
        uncached_paths = _weight_paths(folder, model_spec) if drop_page_cache else []
        _read_weights(model, settings.memory, read_memory, uncached_paths, read_tensors)
    return model


def load_tower(
    folder: Path,
    model_spec: ModelSpec,
    settings: Settings,
    read_memory: Callable[[], Reading],
    drop_page_cache: bool = False,
    read_tensors: TensorReader | None = None,
) -> Tower:
    """Load a model's vision tower, in the model's dtype."""
    with reading_unchanged(folder, model_spec), _load_errors(model_spec):
        config = read_json(folder / "config.json")
        tower = new_tower(folder, config)
        set_weights(tower, tower.own_weights(open_shards(folder, weight_files(folder))), config)
        cast(tower, model_spec.dtype)
        uncached_paths = _weight_paths(folder, model_spec) if drop_page_cache else []
        _read_weights(tower, settings.memory, read_memory, uncached_paths, read_tensors)
    return tower


def load_part(
    folder: Path,
    model_spec: ModelSpec,
    settings: Settings,
    read_memory: Callable[[], Reading],
    drop_page_cache: bool = False,
    read_tensors: TensorReader | None = None,
) -> tuple[nn.Module, CacheLayout]:
    """Load this rank's pipeline stage or tensor shard, which `model_spec` describes."""
    cluster = settings.cluster
    with reading_unchanged(folder, model_spec), _load_errors(model_spec):
        shards = all_shards(folder)
        file_names = model_spec.files if model_spec.segments else shards.keys()
        # Tensors in the files of other ranks are needed to build the model, but are never read.
        other_tensors = {
            key: array
            for name in shards.keys() - file_names
            for key, array in lazy_shard(folder / name, shards[name]).items()
        }
        tensors = open_shards(folder, {name: shards[name] for name in file_names})
        tensors |= {key: copy.copy(array) for key, array in other_tensors.items()}
        with never_evaluating():
            model = model_from_tensors(folder, tensors, settings.model.trust_remote_code)
        _apply_adapter_and_dtype(model, model_spec)
        if not model_spec.segments:
            shard(model, cluster.rank or 0, len(cluster.nodes))
        cache_layout = infer_cache_layout(model, settings.kv.bits, settings.kv.max_size)
        if model_spec.segments:
            model, cache_layout = cut(model, cache_layout, model_spec.layers)
        if missing := find_inputs([_weights_of(model)], other_tensors)[0]:
            raise ValueError(f"{min(missing)} has moved to another file since the plan was made.")
        uncached_paths = _weight_paths(folder, model_spec) if drop_page_cache else []
        _read_weights(model, settings.memory, read_memory, uncached_paths, read_tensors)
    return model, cache_layout


def open_shards(folder: Path, shards: Mapping[str, Headers]) -> dict[str, mx.array]:
    """Open weight files lazily, and return the tensors that `shards` lists for each."""
    return {
        key: array
        for name, headers in shards.items()
        for key, array in open_file(folder / name).items()
        if key in headers
    }


def _is_valid_or_absent(path: Path) -> bool:
    try:
        optional_json(path)
    except LaunchError:
        return False
    return True


def _weight_paths(folder: Path, model_spec: ModelSpec) -> list[Path]:
    """Return the weight files of the model and of its adapter."""
    adapter = [Path(model_spec.adapter) / "adapters.safetensors"] if model_spec.adapter else []
    return [*folder.glob(WEIGHTS), *adapter]


@contextmanager
def _load_errors(model_spec: ModelSpec) -> Iterator[None]:
    """Turn a failed load into an error for users. Blame the download only for a failed read."""
    try:
        yield
    except (OSError, ValueError, RuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(cause):
            raise DoesNotFit(
                f"Memory ran out while loading {model_spec.name} ({cause}). Close other "
                "programs that use the memory or the GPU, or choose a smaller model."
            ) from None
        fix = " Check the disk, or fetch the model again." if cause.startswith("[read]") else ""
        raise LaunchError(f"Cannot load {model_spec.name}: {cause}.{fix}") from None


def _apply_adapter_and_dtype(model: nn.Module, model_spec: ModelSpec) -> None:
    if model_spec.adapter:
        adapt(model, Path(model_spec.adapter))
    if dtype_of(model) != model_spec.dtype:
        cast(model, model_spec.dtype)


def _weights_of(model: nn.Module) -> list[mx.array]:
    return [array for _, array in tree_flatten(model.parameters())]


def _read_weights(
    model: nn.Module,
    memory: MemorySettings,
    read_memory: Callable[[], Reading],
    uncached_paths: Sequence[Path],
    read_tensors: TensorReader | None,
) -> None:
    """Read the weights, and keep `uncached_paths` out of the page cache.

    `read_tensors` gets those that are used as they are stored, and MLX evaluates the others one by
    one. Pages are dropped at intervals and not after each file, since one file may hold the whole
    model.
    """
    stored = find_stored(_weights_of(model)) if read_tensors else {}
    # mlx-lm leaves some weights as slices or transposes, which a kernel would copy on every call.
    _map_weights(model, lambda array: array if id(array) in stored else mx.contiguous(array))
    arrays = list({id(array): array for array in _weights_of(model)}.values())
    total_bytes = sum(array.nbytes for array in arrays)
    cached_bytes = 0

    def paced(arrays: Iterable[mx.array]) -> Iterator[list[mx.array]]:
        """Yield the arrays in groups, each once there is memory for it."""
        nonlocal cached_bytes
        for group, group_bytes in _groups(arrays):
            wait_for_memory(group_bytes, memory, read_memory)
            yield group
            bar.update(group_bytes)
            cached_bytes += group_bytes
            if cached_bytes >= _DROP_PAGES_EVERY_BYTES:
                drop_pages(uncached_paths)
                cached_bytes = 0

    with progress("Loading", total_bytes, unit="B", unit_scale=True, unit_divisor=1024) as bar:
        for array in chain.from_iterable(paced(a for a in arrays if id(a) not in stored)):
            mx.eval(array)
            mx.synchronize()
            mx.clear_cache()  # a conversion's temporary buffers would never be reused
        # A weight that another was computed from has been read by now.
        unread = [array for array in arrays if id(array) in stored and is_unread(array)]
        if read_tensors and unread:
            groups = ([stored[id(array)] for array in group] for group in paced(unread))
            loaded = dict(zip(map(id, unread), read_tensors(groups), strict=True))
            _map_weights(model, lambda array: loaded.get(id(array), array))
    drop_pages(uncached_paths)


def _map_weights(model: nn.Module, convert: Callable[[mx.array], mx.array]) -> None:
    model.update(tree_map(convert, model.parameters()))


def _groups(arrays: Iterable[mx.array]) -> Iterator[tuple[list[mx.array], int]]:
    """Yield runs of arrays with their size. Only a run of one array passes _GROUP_BYTES."""
    group: list[mx.array] = []
    group_bytes = 0
    for array in arrays:
        if group and group_bytes + array.nbytes > _GROUP_BYTES:
            yield group, group_bytes
            group = []
            group_bytes = 0
        group.append(array)
        group_bytes += array.nbytes
    if group:
        yield group, group_bytes


def wait_for_memory(
    size_bytes: int, memory: MemorySettings, read_memory: Callable[[], Reading]
) -> None:
    """Wait until `size_bytes` fit beside the host's reserve. Raise after memory.max_wait."""
    deadline = time.monotonic() + memory.max_wait
    while True:
        reading = read_memory()
        available_bytes = reading.available_bytes
        if available_bytes is None:
            return
        # On a Mac, the weights that are already wired can themselves cause the "warning" level.
        if available_bytes - size_bytes >= memory.host_reserve or reading.pressure == "warning":
            return
        if time.monotonic() > deadline:
            raise DoesNotFit(
                f"Loading stopped: for {memory.max_wait:g} s only {format_size(available_bytes)} "
                "was available, and memory.host_reserve keeps "
                f"{format_size(memory.host_reserve)}. Close other programs, and start again."
            )
        time.sleep(POLL_SECONDS)
