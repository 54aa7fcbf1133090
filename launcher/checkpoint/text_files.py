"""Read a model's configs, tokenizer files and templates, with or without a byte order mark."""

import codecs
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from launcher.errors import LaunchError

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_FIX = "Correct it, or fetch the model again."


def read_text(path: Path) -> str:
    """Return a file's text, without its byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise cannot_read(path, error) from None
    except UnicodeDecodeError as error:
        raise LaunchError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"Cannot read {path} as JSON: {error}. {_FIX}") from None
    if not isinstance(document, dict):
        raise LaunchError(f"{path} holds no JSON object. {_FIX}")
    return document


def optional_json(path: Path) -> dict[str, Any]:
    """Return a file's JSON object, or an empty one if the file does not exist."""
    return read_json(path) if path.exists() else {}


def cannot_read(path: Path, error: OSError) -> LaunchError:
    """Return the error for a file system failure, as opposed to a file with bad content."""
    fix = "Fetch it again." if isinstance(error, FileNotFoundError) else ""
    return LaunchError(f"Cannot read {path}: {error.strerror}. {fix}".rstrip())


def matching_files(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def check_text_files(folder: Path, patterns: Iterable[str]) -> None:
    """Raise for the first damaged file. mlx-lm's and transformers' errors name no file."""
    for path in matching_files(folder, patterns):
        if path.suffix == ".json":
            read_json(path)
        else:
            read_text(path)


@contextmanager
def plain_utf8_folder(
    folder: Path, patterns: Iterable[str], overrides: Mapping[str, str] | None = None
) -> Iterator[Path]:
    """Yield a folder in which the matching files have no byte order mark.

    mlx-lm and transformers open these files themselves, as plain UTF-8. The user's folder is never
    modified: if any file must differ, a temporary folder of symlinks and rewritten copies is
    yielded. `overrides` replaces the text of some files, by name.
    """
    replacements = {folder / name: text for name, text in (overrides or {}).items()}
    for path in matching_files(folder, patterns):
        if path not in replacements and _has_byte_order_mark(path):
            replacements[path] = read_text(path)
    if not replacements:
        yield folder
        return
    with TemporaryDirectory(prefix="mlx-launcher-") as scratch:
        mirror = Path(scratch) / folder.name
        _mirror(folder, mirror, replacements)
        yield mirror


def _has_byte_order_mark(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(3).startswith(_BYTE_ORDER_MARKS)
    except OSError as error:
        raise cannot_read(path, error) from None


def _mirror(source: Path, target: Path, replacements: Mapping[Path, str]) -> None:
    """Fill `target` with symlinks to the entries of `source`, and write `replacements` as files."""
    target.mkdir()
    for path in source.iterdir():
        if path in replacements:
            (target / path.name).write_bytes(replacements[path].encode())
        elif any(path in replaced.parents for replaced in replacements):
            _mirror(path, target / path.name, replacements)
        else:
            (target / path.name).symlink_to(path.absolute())
