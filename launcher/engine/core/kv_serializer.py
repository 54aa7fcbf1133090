"""Convert KV blocks to and from bytes for the disk cache, and identify what produced them."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol, cast, runtime_checkable

import mlx.core as mx

import launcher
from launcher.checkpoint import fingerprint
from launcher.engine.model.backend import PaddedKVCachePool
from launcher.engine.model.mlx_lm_compat import ArraysCache
from launcher.engine.model.runner import ModelRunner
from launcher.engine.model.weights import dtype_name
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.scheduling.kv_offload.block_file import SPARE_BYTES, SavedBlock
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.memory.model_spec import KVCacheGroup
from launcher.planning.disk_cache import block_bytes


@runtime_checkable
class LoadableKVCachePool(Protocol):
    """A store that saves a block as one array, and can take that array's bytes from the host."""

    def make_buffer(self, num_bytes: int) -> memoryview:
        """Return the host memory from which `load` is fastest."""

    def load(self, block: int, data: memoryview) -> None:
        """Overwrite an allocated block. No step may be in flight."""


@dataclass(frozen=True)
class KVSerializer:
    """Copies blocks between a runner's KV stores and host memory."""

    runner: ModelRunner

    def save(self, pool: KVCacheGroup, block: int) -> SavedBlock:
        """Return one block of every layer in `pool`, as a layout and one buffer of bytes."""
        arrays: list[mx.array] = []
        layout = [_pack(list(store.save(block)), arrays) for store in self.runner.stores_of(pool)]
        byte_views = [array.reshape(-1).view(mx.uint8) for array in arrays]
        staged = mx.concatenate([*byte_views, mx.zeros(SPARE_BYTES, mx.uint8)])
        mx.eval(staged)
        return SavedBlock(layout, memoryview(staged)[:-SPARE_BYTES])

    def make_buffer(self, num_bytes: int) -> memoryview:
        """Return host memory if the stores can load from it, and else the memory of an array."""
        if self._loads_from_host:
            return cast(LoadableKVCachePool, self.runner.stores[0]).make_buffer(num_bytes)
        return memoryview(mx.zeros(num_bytes, mx.uint8))

    def restore(self, pool: KVCacheGroup, block: int, saved: SavedBlock) -> None:
        """Write a block, read into a buffer of `make_buffer`, into `block` of each layer."""
        data = memoryview(saved.data)
        for store, layout in zip(self.runner.stores_of(pool), saved.layout, strict=True):
            if self._loads_from_host:
                (array_layout,) = layout
                cast(LoadableKVCachePool, store).load(block, data[_byte_range(array_layout)])
                continue
            # A store keeps the arrays that it gets, unless it copies them into its slabs.
            keeps_arrays = not (pool.paged and isinstance(store, PaddedKVCachePool))
            arrays: list[mx.array] = []
            pieces = _unpack(layout, cast(mx.array, data.obj), arrays, keeps_arrays)
            mx.eval(arrays)
            store.restore(block, pieces)

    @cached_property
    def _loads_from_host(self) -> bool:
        return all(isinstance(store, LoadableKVCachePool) for store in self.runner.stores)


def _pack(piece: Any, arrays: list[mx.array]) -> Any:
    """Append the arrays of a nested `piece` to `arrays`, and return its layout as JSON data."""
    if isinstance(piece, mx.array):
        start = sum(array.nbytes for array in arrays)
        arrays.append(piece)
        return {"dtype": dtype_name(piece.dtype), "shape": piece.shape, "start": start}
    if isinstance(piece, ArraysCache):
        return {"cache": _pack(piece.cache, arrays)}
    return None if piece is None else [_pack(part, arrays) for part in piece]


def _unpack(layout: Any, staged: mx.array, arrays: list[mx.array], copies: bool) -> Any:
    """Undo `_pack`, with views of `staged` or `copies` of them. Append each array to `arrays`."""
    match layout:
        case {"dtype": name, "shape": shape}:
            data = staged[_byte_range(layout)]
            if copies:  # `staged` is larger by SPARE_BYTES at least, so MLX does not share it
                data = mx.contiguous(data)
            arrays.append(data.view(getattr(mx, name)).reshape(shape))
            return arrays[-1]
        case {"cache": parts}:
            cache = ArraysCache(len(parts))
            cache.cache = _unpack(parts, staged, arrays, copies)
            return cache
    return None if layout is None else [_unpack(part, staged, arrays, copies) for part in layout]


def _byte_range(array_layout: dict[str, Any]) -> slice:
    """Return where one array of `_pack` lies in its block's bytes."""
    num_bytes = math.prod(array_layout["shape"]) * getattr(mx, array_layout["dtype"]).size
    return slice(array_layout["start"], array_layout["start"] + num_bytes)


_MODEL_FILES = ("*.safetensors", "config.json", "adapter_config.json", "*.py")


class CacheIdentity:
    """Identifies the code, files and cache layout that saved blocks are valid for.

    Create it before the weights are loaded, so that a file which changes meanwhile is noticed.
    """

    def __init__(self, config: EngineConfig, model_folder: Path) -> None:
        settings = config.settings.prompt_cache
        adapter = config.estimate.model_spec.adapter
        assert settings.dir
        self._folder = CacheFolder(Path(settings.dir), settings.disk)
        self._sources = [model_folder, *([Path(adapter)] if adapter else [])]
        self._stamps_before_load = self._stamps()

    def storage(self, config: EngineConfig, runner: ModelRunner) -> Storage:
        """Open the disk cache for the loaded model."""
        sizes = block_bytes(config.estimate.model_spec)
        block_index = BlockIndex(self._folder, self._identity(config, runner), sizes)
        return Storage(block_index, KVSerializer(runner), sizes)

    def _identity(self, config: EngineConfig, runner: ModelRunner) -> str:
        parts: dict[str, Any] = {
            "code": [launcher.__version__, version("mlx"), version("mlx-lm")],
            "files": [self._stamps_before_load, self._stamps()],
            "contents": [fingerprint(str(folder), folder) for folder in self._sources],
            "revision": config.estimate.model_spec.revision,
            "dtype": config.estimate.model_spec.dtype,
            "backend": [config.hardware.backend.name, config.settings.fast.linear_kernels],
            **({"cpu kernels": True} if config.settings.fast.cpu_kernels else {}),
            "layers": [repr(replace(layer, blank=None)) for layer in runner.cache_layout.layers],
            "stores": [type(store).__qualname__ for store in runner.stores],
        }
        if head := config.estimate.model_spec.draft_head:  # its KV is saved with the model's
            parts["head"] = [head.name, head.revision, None if head.revision else head.file_stamps]
        if runner.encoder:  # a picture's hash says nothing of how its pixels were normalised
            traits = runner.encoder.tower.traits
            parts["vision"] = [version("mlx-vlm"), traits.mean, traits.std]
        return json.dumps(parts)

    def _stamps(self) -> list[tuple[int | str, ...]]:
        """Return the name, size and times of each model file.

        No program can set a file's ctime, so it reveals any edit. A container image may give all
        files the same ctime, though, so the identity also includes their checksums.
        """
        return [
            (folder_index, path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for folder_index, folder in enumerate(self._sources)
            for pattern in _MODEL_FILES
            for path in sorted(filter(Path.exists, folder.glob(pattern)))
            for status in [path.stat()]
        ]
