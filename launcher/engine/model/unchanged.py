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


def check_unchanged(folder: Path, shape: ModelSpec) -> None:
    """Raise FolderChanged if the model's or its adapter's files changed after it was sized.

    The memory plan and the server's tokenizer would no longer suit the weights.
    """
    if shape.revision and shape.revision != folder.name:
        raise FolderChanged(
            f"{shape.name} has changed on the hub since the plan was made, from revision "
            f"{shape.revision[:12]} to {folder.name[:12]}. {_FIX}"
        )
    current = stamp_files(folder, MODEL_FILES)
    if shape.revision:  # a hub model's files may be downloaded after the plan is made
        current = {name: stamp for name, stamp in current.items() if name in shape.file_stamps}
    _compare(folder, shape.file_stamps, current)
    if shape.adapter:
        adapter = Path(shape.adapter)
        _compare(adapter, shape.adapter_stamps, stamp_files(adapter, ADAPTER_FILES))


@contextmanager
def reading_unchanged(folder: Path, shape: ModelSpec) -> Iterator[None]:
    """Check the files before they are read, and that none is written meanwhile.

    Such a write could mix two models' weights, and it explains any error in between.
    """
    adapter = [Path(shape.adapter)] if shape.adapter else []
    times = {path: _write_times(path) for path in (folder, *adapter)}

    def check_unwritten() -> None:
        for path, before in times.items():
            _compare(path, before, _write_times(path))

    check_unchanged(folder, shape)
    try:
        yield
    except Exception:
        check_unwritten()
        raise
    check_unwritten()


def _write_times(folder: Path) -> dict[str, str]:
    times = {}
    for path in matching_files(folder, (*MODEL_FILES, *ADAPTER_FILES)):
        with suppress(FileNotFoundError):
            status = path.stat()
            times[path.name] = f"{status.st_size} {status.st_mtime_ns}"
    return times


def _compare(folder: Path, planned: Mapping[str, str], current: Mapping[str, str]) -> None:
    changed = sorted(
        name for name in {*planned, *current} if planned.get(name) != current.get(name)
    )
    if not changed:
        return
    name = changed[0]
    change = "is new" if name not in planned else "differs" if name in current else "is gone"
    others = f", and {len(changed) - 1} more changed" if changed[1:] else ""
    raise FolderChanged(
        f"The folder {folder} has changed since the plan was made: {name} {change}{others}. {_FIX}"
    )
