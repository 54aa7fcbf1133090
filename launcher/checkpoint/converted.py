"""Name and store the models that `launch pull --bits` quantized on this machine.

Such a model is called SOURCE:4bit, which no id on the hub can be. It is kept in the part of Hugging
Face's cache that is meant for other libraries' files, so it moves with HF_HOME.
"""

import fcntl
import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from launcher.checkpoint.text_files import read_json
from launcher.errors import LaunchError

FORMAT = 1

_NAME = re.compile(r"([^/].*):(\d)bit")
_RECORD = "launch-source.json"
_UNFINISHED = ".unfinished"

log = logging.getLogger("launcher")


@dataclass(frozen=True)
class Provenance:
    """What a converted model was made from."""

    name: str  # the converted model's own
    source: str  # a hub id or a folder
    revision: str | None  # as the user gave it
    commit: str | None  # None for a folder
    checksum: str | None  # None for a hub model


def make_name(source: str, bits: int) -> str:
    """Return the name of `source` in `bits` bits. A folder is known by its last part."""
    stem = Path(source).name.lstrip(".~") if Path(source).is_absolute() else source
    return f"{stem}:{bits}bit"


def split_name(name: str) -> tuple[str, int | None]:
    """Split SOURCE:4bit into SOURCE and 4. Any other name is returned whole, with None."""
    match = _NAME.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


def folder_of(name: str) -> Path | None:
    """Return where a converted model is or would be kept, or None for any other kind of name."""
    source, bits = split_name(name)
    return _root() / f"{source.replace('/', '--')}--{bits}bit" if bits else None


def checked_folder(name: str, revision: str | None = None) -> Path:
    """Return a converted model's folder. Raise if there is none, or none of this revision."""
    folder = folder_of(name)
    assert folder
    source, bits = split_name(name)
    if not folder.is_dir():
        # The name keeps only the last part of a folder, which has no slash as a hub id has.
        how = f"`launch pull {source} --bits {bits}`"
        if "/" not in source:
            how = f"`launch pull PATH/{source} --bits {bits}`, giving the original folder's path"
        raise LaunchError(f"{name} is not on this machine. Make it with {how}.")
    made_from = read_provenance(folder)
    if revision not in (None, made_from.revision, made_from.commit):
        actual = f"revision {made_from.commit}" if made_from.commit else "a folder"
        raise LaunchError(
            f"{name} was made from {actual}, not from revision {revision}. Remove it with "
            f"`launch rm {name}`, and pull it again."
        )
    return folder


def read_provenance(folder: Path) -> Provenance:
    record = read_json(folder / _RECORD)
    with suppress(TypeError):
        if record.pop("format", None) == FORMAT:
            return Provenance(**record)
    raise LaunchError(f"{folder} was written by another version. Upgrade, or remove the folder.")


def all_folders() -> list[Path]:
    return sorted(_root().glob("*--?bit"))


@contextmanager
def creating(provenance: Provenance) -> Iterator[Path]:
    """Yield an empty folder, which becomes the model only if the context ends without an error.

    Conversions take turns, so each can clear what a killed one left behind.
    """
    destination = folder_of(provenance.name)
    assert destination
    unfinished = _root() / _UNFINISHED
    try:
        _root().mkdir(parents=True, exist_ok=True)
        with _lock_file() as lock:
            if not _try_lock(lock):
                log.info("Waiting for another `launch pull --bits` to finish.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            shutil.rmtree(unfinished, ignore_errors=True)
            try:
                unfinished.mkdir()
                yield unfinished
                record = {"format": FORMAT, **asdict(provenance)}
                (unfinished / _RECORD).write_text(json.dumps(record, indent=2))
                _flush_to_disk(unfinished)
                unfinished.rename(destination)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    except OSError as error:
        raise LaunchError(
            f"Cannot write {destination}: {error.strerror}. Check that folder and its disk, or set "
            "HF_HOME to another."
        ) from None


def remove(folder: Path) -> None:
    """Delete a converted model. It loses its name first, so that half of it is never served."""
    shutil.rmtree(folder.rename(folder.with_name(f"{_UNFINISHED}-{os.getpid()}")))


def clear_unfinished() -> None:
    """Delete what a killed conversion or removal left, unless a conversion is running."""
    with suppress(OSError), _lock_file() as lock:
        for folder in _root().glob(f"{_UNFINISHED}*") if _try_lock(lock) else ():
            shutil.rmtree(folder)


def _root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE).absolute() / "mlx-launcher" / "converted"


def _lock_file() -> IO[str]:
    return (_root() / ".lock").open("a")


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _flush_to_disk(folder: Path) -> None:
    """Write the files out before the rename, which a power cut could otherwise overtake."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
