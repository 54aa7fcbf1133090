"""Tying the prompt cache's files to all that shaped their contents."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import launcher
from launcher.checkpoint.locate import fingerprint
from launcher.engine.execution.saved_state import SavedState
from launcher.engine.model.runner import ModelRunner
from launcher.engine.scheduling.kv_offload.block_index import BlockIndex
from launcher.engine.scheduling.kv_offload.folder import CacheFolder
from launcher.engine.scheduling.kv_offload.storage import Storage
from launcher.planning.disk_cache import block_bytes
from launcher.planning.plan import Plan

_MODEL_FILES = ("*.safetensors", "config.json", "adapter_config.json", "*.py")


class Persistence:
    """Made before the weights are read, so that a file which changes meanwhile is noticed."""

    def __init__(self, plan: Plan, model_folder: Path) -> None:
        settings, adapter = plan.settings.prompt_cache, plan.fit.model_spec.adapter
        assert settings.dir
        self._folder = CacheFolder(Path(settings.dir), settings.disk)
        self._sources = [model_folder, *([Path(adapter)] if adapter else [])]
        self._before = self._stamps()

    def storage(self, plan: Plan, runner: ModelRunner) -> Storage:
        sizes = block_bytes(plan.fit.model_spec)
        catalog = BlockIndex(self._folder, self._identity(plan, runner), sizes)
        return Storage(catalog, SavedState(runner), sizes)

    def _identity(self, plan: Plan, runner: ModelRunner) -> str:
        parts = {
            "code": [launcher.__version__, version("mlx"), version("mlx-lm")],
            "files": [self._before, self._stamps()],
            "contents": [fingerprint(str(folder), folder) for folder in self._sources],
            "dtype": plan.fit.model_spec.dtype,
            "backend": [plan.hardware.backend.name, plan.settings.fast.linear_kernels],
            "layers": [repr(replace(layer, blank=None)) for layer in runner.cache_layout.layers],
            "stores": [type(store).__qualname__ for store in runner.stores],
        }
        return json.dumps(parts)

    def _stamps(self) -> list[tuple[int | str, ...]]:
        """No program can set a file's time of change, though an image may give all the same one."""
        return [
            (number, path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            for number, folder in enumerate(self._sources)
            for pattern in _MODEL_FILES
            for path in sorted(filter(Path.exists, folder.glob(pattern)))
            for status in [path.stat()]
        ]
