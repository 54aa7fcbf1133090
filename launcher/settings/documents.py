"""Read a TOML file into dotted keys, with hints for common editing mistakes."""

import os
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from launcher.errors import Problem, SettingsError
from launcher.settings.table_keys import MODELS, table_key

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 8
_MAX_KEY_CHARACTERS = 256
_TABLE_VALUED = ("defaults", "chat_template_kwargs")  # its keys are a template's, and not ours


def read_document(path: Path) -> dict[str, Any]:
    """Return the file's raw values by dotted key. Keys ignore case, and `-` is the same as `_`."""

    def refuse(message: str, key: str = "") -> SettingsError:
        return SettingsError(Problem(str(path), key, message))

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise refuse("it is too large for settings (over 256 KiB). Name a settings file.")
        text = data.decode("utf-8-sig")
        # tomllib takes quadratic time over the parts of one dotted key.
        if any(line.partition("=")[0].count(".") > 256 for line in text.splitlines()):
            raise RecursionError
        pairs = list(_flatten(tomllib.loads(text), ()))
    except OSError as error:
        raise refuse(f"cannot read it: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise refuse("it is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise refuse("it is nested too deeply. Settings are `key = value` in a [table].") from None
    except ValueError as error:
        raise refuse(f"it is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None
    document: dict[str, Any] = {}
    for key, value in pairs:
        if key in document:
            raise refuse("it is set twice, in two spellings. Keep one.", key)
        document[key] = value
    return document


def key_lines(path: Path) -> dict[str, int]:
    """Return the first line of each dotted key and each table in a file, even a broken one."""
    if not os.path.isfile(path):  # opening a pipe would wait for a writer
        return {}
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES).decode("utf-8-sig", errors="replace")
    except OSError:
        return {}
    lines: dict[str, int] = {}
    header = ""
    for number, line in enumerate(text.split("\n"), 1):
        # tomllib reports no positions, so each line's key is parsed alone, under its table.
        line = line.strip()[:_MAX_KEY_CHARACTERS]
        is_header = line.startswith("[")
        statement = f"{line}\n_ = 0" if is_header else f"{header}\n{line.partition('=')[0]}= 0"
        with suppress(ValueError, RecursionError):
            for key, _ in _flatten(tomllib.loads(statement), ()):
                lines.setdefault(key.removesuffix("._"), number)
                header = line if is_header else header
    return lines


def _flatten(table: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for each leaf of `table`, which is at `path` in the document."""
    if len(path) > MAX_DEPTH:
        raise RecursionError
    for name, value in table.items():
        # A model's name is what clients send, so it keeps its spelling.
        is_model = path == (MODELS,)
        child_path = (
            (table_key(name),) if is_model else (*path, name.strip().lower().replace("-", "_"))
        )
        if isinstance(value, dict) and (value or not is_model) and child_path[-2:] != _TABLE_VALUED:
            yield from _flatten(value, child_path)
        else:
            yield ".".join(child_path), value


def _syntax_hint(text: str, error: str) -> str:
    """Return a sentence on how to fix a TOML syntax error, or "" if the cause is not recognised."""
    location = re.search(r"at line (\d+)", error)
    lines = text.rstrip().split("\n")
    index = int(location[1]) - 1 if location else -1
    line = lines[index] if index < len(lines) else ""
    key, _, value = (part.strip() for part in line.partition("="))
    if re.search(r"\r(?!\n)", text):
        return " A line ends in a bare carriage return. Save the file with LF or CRLF line ends."
    if line.startswith("```"):
        return " Remove the ``` lines of the Markdown that it was copied from."
    if "overwrite" in error or "twice" in error:
        return " Keep one of the two."
    if pasted := re.search("[\u00a0\u2018\u2019\u201c\u201d]", line):
        name = unicodedata.name(pasted[0]).lower()
        return f" The line has a {name}. Retype it with plain spaces and straight quotes."
    if not re.fullmatch(r"[\w.-]{1,40}", key):
        return ""  # what stands before the `=` may be part of a secret
    if re.match(r"\d+,\d", value):
        return f" The value of `{key}` has a decimal comma. Write a point."
    if value and value[0] not in "\"'[{":
        return f' In `{key}`, put text and sizes in quotes: "4GiB". Switches are true or false.'
    return ""
