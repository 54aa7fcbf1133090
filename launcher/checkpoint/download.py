"""Download a model for `launch pull`, which asks the hub even if the cache has an older commit."""

import glob
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from launcher.checkpoint.files import WEIGHTS
from launcher.checkpoint.hub import SMALL_FILES
from launcher.checkpoint.hub_errors import hub_errors
from launcher.errors import LaunchError
from launcher.settings.sizes import MIB, format_size

_PROGRESS_FROM_BYTES = 16 * MIB  # smaller files are fetched together, without a bar each

log = logging.getLogger("launcher")


def latest_commit(name: str, revision: str | None) -> str:
    """Return the commit that a branch or tag has on the hub now. The cache is not changed."""
    from huggingface_hub import model_info

    with hub_errors(name):
        return str(model_info(name, revision=revision).sha)


def download(name: str, commit: str, revision: str | None, shards: Collection[str] = ()) -> None:
    """Download a commit's files, and only then let `revision` name it in the cache.

    Until then an older commit stays in use. If `shards` is given, other weights are left out.
    Large files are fetched one by one: the hub's thread pool would finish them before it let
    Ctrl-C through.
    """
    import huggingface_hub as hub
    from huggingface_hub.utils import disable_progress_bars

    patterns = [*SMALL_FILES, *(map(glob.escape, shards) if shards else [WEIGHTS])]
    with hub_errors(name):
        with disable_progress_bars():
            files = hub.snapshot_download(
                name, revision=commit, allow_patterns=patterns, dry_run=True
            )
        sizes = {file.filename: file.file_size or 0 for file in files if file.will_download}
        check_disk_space(Path(hub.constants.HF_HUB_CACHE), sum(sizes.values()))
        large_files = sorted(file for file, size in sizes.items() if size >= _PROGRESS_FROM_BYTES)
        for number, file in enumerate(large_files, 1):
            size = format_size(sizes[file])
            log.info("Downloading %s (%s), %d of %d", file, size, number, len(large_files))
            hub.hf_hub_download(name, file, revision=commit)
        with disable_progress_bars():
            hub.snapshot_download(name, revision=commit, allow_patterns=patterns)
            hub.snapshot_download(name, revision=revision, allow_patterns=patterns)


def check_disk_space(folder: Path, size_bytes: int) -> None:
    """Raise if the disk of `folder`, which need not exist yet, has no room for `size_bytes`."""
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing).free
    if size_bytes > free_bytes:
        raise LaunchError(
            f"This needs {format_size(size_bytes)} in {existing}, where {format_size(free_bytes)} "
            "is free. Remove a model with `launch rm`, or set HF_HOME to a folder on another disk."
        )
