"""Finding partial matches for a page in a subfolder that is too large to list.

A hint is a small file, named by a hash of the first 16, 32, ... tokens of a page. It holds the name
of one stored page that begins with those tokens. A new page takes the hint of its shortest prefix
that has none yet. So a lookup that reads the hints of all its own prefixes finds a page with the
longest match, counted in steps of 16 tokens.

Hints are evicted by age like any other file. A lost hint costs at most one page of reuse.
"""

import hashlib
from array import array
from collections.abc import Collection, Iterator

from launcher.engine.scheduling.kv_offload.folder import HINT_SUFFIX, CacheFolder
from launcher.engine.scheduling.prompt_cache import REUSE_STEP_TOKENS

_MAX_NAME_BYTES = 255


def add_hint(
    folder: CacheFolder,
    subfolder: str,
    tokens: "array[int]",
    page_name: str,
    spared: Collection[str],
) -> None:
    """Make the page file `page_name`, which holds `tokens`, known to `hinted_pages`."""
    for hint_name in _hint_names(subfolder, tokens):
        if _read_hint(folder, subfolder, hint_name) in (None, page_name):
            file_name = page_name.removeprefix(f"{subfolder}/")
            folder.write(hint_name, [file_name.encode()], spared)
            return


def hinted_pages(folder: CacheFolder, subfolder: str, tokens: "array[int]") -> list[str]:
    """Return the names of stored pages that share at least their first 16 tokens with `tokens`."""
    names = (_read_hint(folder, subfolder, hint) for hint in _hint_names(subfolder, tokens))
    return [name for name in names if name]


def _hint_names(subfolder: str, tokens: "array[int]") -> Iterator[str]:
    """Yield the hint's name for each prefix of a page, shortest first."""
    for length in range(REUSE_STEP_TOKENS, len(tokens) + 1, REUSE_STEP_TOKENS):
        prefix = subfolder.encode() + tokens[:length].tobytes()
        yield hashlib.blake2b(prefix, digest_size=16).hexdigest() + HINT_SUFFIX


def _read_hint(folder: CacheFolder, subfolder: str, hint_name: str) -> str | None:
    """Return the name of the hint's page, or None if either of them is missing or damaged."""
    try:
        with open(folder.root / hint_name, encoding="ascii") as file:
            file_name = file.read(_MAX_NAME_BYTES)
    except (OSError, ValueError):
        return None
    page_name = f"{subfolder}/{file_name}"
    return page_name if "/" not in file_name and folder.has(page_name) else None
