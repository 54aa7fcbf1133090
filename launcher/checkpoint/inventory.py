"""List and remove the models on this machine: those in the hub's cache, and converted ones."""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.checkpoint import converted, files, hub, local
from launcher.errors import LaunchError, did_you_mean

if TYPE_CHECKING:
    from huggingface_hub import CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo

_MIN_COMMIT_PREFIX = 7  # as git abbreviates

log = logging.getLogger("launcher")


@dataclass(frozen=True)
class StoredModel:
    """One revision of a model on this machine's disk."""

    name: str
    folder: Path
    size_bytes: int
    commit: str | None
    refs: tuple[str, ...]  # the branches and tags that name the commit
    is_complete: bool


@dataclass(frozen=True)
class Removal:
    """What removing a model would delete. Nothing happens until `execute` is called."""

    folders: tuple[Path, ...]
    size_bytes: int
    delete: Callable[[], None]

    def execute(self) -> None:
        """Delete the files, and raise if any folder remains."""
        for folder in self.folders:
            if not (os.access(folder, os.W_OK) and os.access(folder.parent, os.W_OK)):
                raise LaunchError(f"Cannot remove {folder}: it is read-only. Make it writable.")
        try:
            self.delete()
        except OSError as error:
            raise LaunchError(f"Cannot remove {error.filename}: {error.strerror}.") from None
        for folder in filter(Path.exists, self.folders):  # the hub's client only logs a failure
            raise LaunchError(f"Part of {folder} could not be removed. Check its permissions.")


def stored_models() -> list[StoredModel]:
    """Return every model that has weights here, by name. No request is sent."""
    cache = _scan_cache()
    for warning in cache.warnings:
        log.warning("Warning: part of the cache is not listed. %s", warning)
    models = [*_downloaded_models(cache), *_converted_models()]
    return sorted(models, key=lambda model: (model.name.lower(), not model.refs, model.commit))


def plan_removal(name: str, revision: str | None = None) -> Removal:
    """Find what to delete for a model: all of it, or one revision of it."""
    folder = converted.folder_of(name)
    if folder and folder.is_dir():
        if revision:
            converted.checked_folder(name, revision)
        return Removal((folder,), _folder_bytes(folder), partial(converted.remove, folder))
    cache = _scan_cache()
    repo = next((repo for repo in _model_repos(cache) if repo.repo_id == name), None)
    repo_folder = repo.repo_path if repo else _damaged_repo_folder(name)
    if not repo_folder:
        names = [model.name for model in stored_models()]
        hint = did_you_mean(name, names) or " `launch list` shows those that are."
        raise LaunchError(f"{name} is not among the models that were downloaded here.{hint}")
    strategy = _deletion(cache, repo, repo_folder, revision)
    folders = (*strategy.repos, *strategy.snapshots)

    def delete() -> None:
        snapshots = [
            *strategy.snapshots,
            *(snapshot for folder in strategy.repos for snapshot in folder.glob("snapshots/*")),
        ]
        strategy.execute()
        for snapshot in snapshots:
            hub.saved_headers_path(snapshot).unlink(missing_ok=True)

    return Removal(folders, strategy.expected_freed_size, delete)


def _damaged_repo_folder(name: str) -> Path | None:
    """Return the folder of a repository that the hub's client could not scan, if there is one."""
    try:
        folder = hub.repository_folder(name)
    except LaunchError:  # it is no hub id
        return None
    return folder if folder.is_dir() else None


def _deletion(
    cache: "HFCacheInfo", repo: "CachedRepoInfo | None", repo_folder: Path, revision: str | None
) -> "DeleteCacheStrategy":
    """Return the hub's plan for deleting a repository, or one revision of it.

    `repo` is None if the repository is too damaged for the hub's client to scan.
    """
    revisions = [
        cached
        for cached in (repo.revisions if repo else ())
        if revision is None
        or revision in cached.refs
        or (len(revision) >= _MIN_COMMIT_PREFIX and cached.commit_hash.startswith(revision))
    ]
    if revision and not revisions:
        raise LaunchError(f"The cache has no revision {revision} of it. `launch list` shows each.")
    # A fork shares its commits with the original, and the client would delete either.
    only_this_repo = replace(cache, repos=frozenset([repo] if repo else []))
    strategy = only_this_repo.delete_revisions(*(cached.commit_hash for cached in revisions))
    if revision:
        return strategy
    size_bytes = strategy.expected_freed_size + _incomplete_bytes(cache, repo_folder)
    return replace(
        strategy,
        repos=frozenset([repo_folder]),
        expected_freed_size=size_bytes if repo else _folder_bytes(repo_folder),
    )


def _scan_cache() -> "HFCacheInfo":
    from huggingface_hub import HFCacheInfo, constants, scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        return scan_cache_dir(constants.HF_HUB_CACHE)
    except CacheNotFound:
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    except (OSError, ValueError) as error:
        raise LaunchError(f"Cannot read the models' cache: {error}. Check HF_HOME.") from None


def _model_repos(cache: "HFCacheInfo") -> list["CachedRepoInfo"]:
    return [repo for repo in cache.repos if repo.repo_type == "model"]


def _downloaded_models(cache: "HFCacheInfo") -> Iterator[StoredModel]:
    """Yield the snapshots that hold or await weights, not those that were only sized."""
    for repo in _model_repos(cache):
        incomplete_bytes = _incomplete_bytes(cache, repo.repo_path)
        for cached in repo.revisions:
            folder = cached.snapshot_path
            names = [file.file_name for file in cached.files]
            has_weights = files.unreadable_weights(names) or any(
                name.endswith((".safetensors", ".gguf")) for name in names
            )
            if not (has_weights or incomplete_bytes):
                continue
            is_complete = bool(has_weights) and not local.missing_shards(folder)
            size_bytes = cached.size_on_disk + (0 if is_complete else incomplete_bytes)
            refs = tuple(sorted(cached.refs))
            yield StoredModel(repo.repo_id, folder, size_bytes, folder.name, refs, is_complete)


def _converted_models() -> Iterator[StoredModel]:
    for folder in converted.all_folders():
        try:
            made_from = converted.read_provenance(folder)
        except LaunchError as error:
            log.warning("Warning: %s", error)
            continue
        yield StoredModel(made_from.name, folder, _folder_bytes(folder), made_from.commit, (), True)


def _incomplete_bytes(cache: "HFCacheInfo", repo_folder: Path) -> int:
    """Return the size of the files that a killed download left in a repository."""
    return sum(
        file.size_on_disk
        for file in cache.incomplete_files
        if file.file_path.is_relative_to(repo_folder)
    )


def _folder_bytes(folder: Path) -> int:
    return sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
