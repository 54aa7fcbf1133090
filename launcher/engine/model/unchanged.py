"""Refuse a model whose files are no longer those that its plan was made from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from launcher.checkpoint.files import ADAPTER_FILES, MODEL_FILES
from launcher.checkpoint.stamps import stamp_files
from launcher.checkpoint.text_files import matching_files
from launcher.errors import FolderChanged
from launcher.memory.model_spec import ModelSpec

_FIX = "Start launch again, to plan for the new files."


def check_unchanged(folder: Path, model_spec: ModelSpec) -> None:
    """Raise FolderChanged if the model's or its adapter's files changed after it was sized.

    The memory plan and the server's tokenizer would no longer suit the weights.
    """
    if model_spec.revision and model_spec.revision != folder.name:
        raise FolderChanged(
            f"{model_spec.name} has changed on the hub since the plan was made, from revision "
            f"{model_spec.revision[:12]} to {folder.name[:12]}. {_FIX}"
        )
    current = stamp_files(folder, MODEL_FILES)
    if model_spec.revision:  # a hub model's files may be downloaded after the plan is made
        current = {name: stamp for name, stamp in current.items() if name in model_spec.file_stamps}
    _compare(folder, model_spec.file_stamps, current)
    if model_spec.adapter:
        adapter = Path(model_spec.adapter)
        _compare(adapter, model_spec.adapter_stamps, stamp_files(adapter, ADAPTER_FILES))


@contextmanager
def reading_unchanged(folder: Path, model_spec: ModelSpec) -> Iterator[None]:
    """Check the files before the context reads them, and raise if any is written meanwhile.

    Such a write could mix two models' weights. It also explains any error inside the context, and
    so is reported in that error's place.
    """
    adapter = [Path(model_spec.adapter)] if model_spec.adapter else []
    times = {path: _write_times(path) for path in (folder, *adapter)}

    def check_unwritten() -> None:
        for path, before in times.items():
            _compare(path, before, _write_times(path))

    check_unchanged(folder, model_spec)
    try:
        yield
    except Exception:
        check_unwritten()
        raise
    check_unwritten()


def _write_times(folder: Path) -> dict[str, str]:
    """Return the size and modification time of each model or adapter file, by name."""
    times = {}
    for path in matching_files(folder, (*MODEL_FILES, *ADAPTER_FILES)):
        with suppress(FileNotFoundError):
            status = path.stat()
            times[path.name] = f"{status.st_size} {status.st_mtime_ns}"
    return times


def _compare(folder: Path, planned: Mapping[str, str], current: Mapping[str, str]) -> None:
    """Raise FolderChanged, naming the first file whose two stamps differ."""
    changed = sorted(
        name for name in {*planned, *current} if planned.get(name) != current.get(name)
    )
    if not changed:
        return
    name = changed[0]
    if name not in planned:
        change = "is new"
    elif name in current:
        change = "differs"
    else:
        change = "is gone"
    more = f", and {len(changed) - 1} more changed" if changed[1:] else ""
    raise FolderChanged(
        f"The folder {folder} has changed since the plan was made: {name} {change}{more}. {_FIX}"
    )
