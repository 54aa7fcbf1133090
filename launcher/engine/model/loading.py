"""Reading weights one tensor at a time, while the host keeps its reserve."""

import copy
import glob
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from launcher.checkpoint.files import WEIGHTS, weight_files
from launcher.checkpoint.locate import all_shards
from launcher.engine.model.adapter import adapt
from launcher.engine.model.examine import examine
from launcher.engine.model.hooks import intercepted
from launcher.engine.model.layers import Structure
from launcher.engine.model.lineage import sources
from launcher.engine.model.shards import shard
from launcher.engine.model.stage import cut
from launcher.engine.model.stand_ins import lazy_tensors, never_evaluating
from launcher.engine.model.weights import cast, dtype_of
from launcher.engine.scheduling.guard import POLL_SECONDS
from launcher.errors import DoesNotFit, LaunchError
from launcher.hardware.gauge import Reading
from launcher.planning.shape import ModelShape
from launcher.progress import progress
from launcher.settings.schema import Memory, Settings
from launcher.settings.sizes import MIB, format_size

_CHECK_EVERY_BYTES = 64 * MIB


def lazy_model(folder: Path, files: Iterable[str], trust_remote_code: bool) -> nn.Module:
    """mlx-lm's loader, on these files. Left alone, it takes the folder's name as a pattern."""

    def find(search: Callable[..., list[str]], pattern: str, **options: Any) -> list[str]:
        is_ours = pattern == str(folder / WEIGHTS)
        return [str(folder / name) for name in files] if is_ours else search(pattern, **options)

    with intercepted([glob], find, "glob"):
        return load_model(folder, lazy=True, trust_remote_code=trust_remote_code)[0]


def load_weights(
    folder: Path, shape: ModelShape, settings: Settings, read: Callable[[], Reading]
) -> nn.Module:
    with _load_errors(shape):
        model = lazy_model(folder, weight_files(folder), settings.model.trust_remote_code)
        _finish(model, shape)
        _read_weights(model, settings.memory, read)
    return model


def load_part(
    folder: Path, shape: ModelShape, settings: Settings, read: Callable[[], Reading]
) -> tuple[nn.Module, Structure]:
    """This node's part of a split model. `shape` is the part's."""
    shards, cluster, unread = all_shards(folder), settings.cluster, dict[str, mx.array]()
    own = shape.files if shape.segments else shards.keys()

    def load(call: Callable[[str], dict[str, mx.array]], path: str) -> dict[str, mx.array]:
        if Path(path).name in own:
            return call(path)
        unread.update(tensors := lazy_tensors(shards[Path(path).name]))
        return {key: copy.copy(array) for key, array in tensors.items()}

    with _load_errors(shape):
        with intercepted([mx], load, "load"), never_evaluating():
            model = lazy_model(folder, shards, settings.model.trust_remote_code)
        _finish(model, shape)
        if not shape.segments:
            shard(model, cluster.rank or 0, len(cluster.nodes))
        structure = examine(model, settings.kv.bits, settings.kv.max_size)
        if shape.segments:
            model, structure = cut(model, structure, shape.layers)
        if absent := sources([_weights_of(model)], unread)[0]:
            raise ValueError(f"{min(absent)} has moved to another file since the plan was made.")
        _read_weights(model, settings.memory, read)
    return model, structure


@contextmanager
def _load_errors(shape: ModelShape) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise LaunchError(f"Cannot load {shape.name}: {cause} Fetch the model again.") from None


def _finish(model: nn.Module, shape: ModelShape) -> None:
    if shape.adapter:
        adapt(model, Path(shape.adapter))
    if dtype_of(model) != shape.dtype:
        cast(model, shape.dtype)


def _weights_of(model: nn.Module) -> list[mx.array]:
    return [array for _, array in tree_flatten(model.parameters())]


def _read_weights(model: nn.Module, memory: Memory, read: Callable[[], Reading]) -> None:
    arrays, unchecked = _weights_of(model), _CHECK_EVERY_BYTES
    total = sum(array.nbytes for array in arrays)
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


def _wait_for_memory(size_bytes: int, memory: Memory, read: Callable[[], Reading]) -> None:
    deadline = time.monotonic() + memory.max_wait
    while (available := read().available_bytes) is not None:
        if available - size_bytes >= memory.host_reserve:
            return
        if time.monotonic() > deadline:
            raise DoesNotFit(
                f"Loading stopped: for {memory.max_wait:g} s only {format_size(available)} was "
                f"available, and memory.host_reserve keeps {format_size(memory.host_reserve)}. "
                "Close other programs, and start again."
            )
        time.sleep(POLL_SECONDS)
