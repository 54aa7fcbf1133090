"""Compile the CPU backend's C++ for the machine, once, into the user's cache folder.

It needs no MLX, so a plan can ask whether a build is due, and a server can run it first.
"""

import hashlib
import logging
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from launcher import atomic
from launcher.errors import LaunchError
from launcher.hardware.compiler import compiler_name, native_flag
from launcher.settings.sizes import MIB

SOURCES = Path(__file__).parents[1] / "engine" / "backends" / "cpu"
BUILD_BYTES = 240 * MIB  # g++ peaks at 203 MiB on x86-64, with `_MEMORY_FLAGS`

_FLAGS = ("-std=gnu++20", "-shared", "-fPIC", "-pthread", "-DNDEBUG", "-w")
_KERNEL_FLAGS = ("-O2", "-fno-math-errno", "-fno-strict-aliasing", "-fno-semantic-interposition")
# GCC collects its garbage late on a machine with much RAM. These do not change its output.
_MEMORY_FLAGS = ("--param=ggc-min-expand=10", "--param=ggc-min-heapsize=32768")

log = logging.getLogger("launcher")


class _Recipe(NamedTuple):
    """How to compile one library, and where the cache keeps it."""

    command: tuple[str, ...]
    library: Path


def build_kernels(target: Sequence[str] = (), compiler: str = "") -> Path:
    """Return the library of kernels for this CPU, or for the one that the `target` flags name."""
    return _build(_kernels_recipe(target, compiler))


def build_primitive() -> Path:
    """Return the library that adds kernels to the graph of the installed MLX."""
    return _build(_primitive_recipe())


def is_built() -> bool:
    """Return whether the cache has both libraries, so that loading them compiles nothing."""
    try:
        return _primitive_recipe().library.exists() and _kernels_recipe().library.exists()
    except (OSError, RuntimeError, metadata.PackageNotFoundError):  # a build reports the cause
        return False


def _kernels_recipe(target: Sequence[str] = (), compiler: str = "") -> _Recipe:
    target = target or [native_flag()]
    compiler = compiler or compiler_name()
    # The predefined macros name the compiler's version, and each instruction set that it may use.
    macros = _run(compiler, *target, "-dM", "-E", "-x", "c++", "/dev/null")
    return _recipe(compiler, "kernels", [*_KERNEL_FLAGS, *target], sorted(macros.splitlines()))


def _primitive_recipe() -> _Recipe:
    mlx = Path(str(metadata.distribution("mlx").locate_file("mlx")))
    flags = ["-O1", f"-I{mlx / 'include'}", f"-L{mlx / 'lib'}", "-lmlx"]
    identity = [metadata.version("mlx"), str((mlx / "lib/libmlx.so").stat().st_size)]
    return _recipe(compiler_name(), "primitive", flags, [*identity, platform.machine()])


def _recipe(compiler: str, name: str, flags: Sequence[str], identity: Sequence[str]) -> _Recipe:
    """Return the recipe for `name`.cpp, whose library is named by source, flags and `identity`."""
    source = SOURCES / f"{name}.cpp"
    parts = [*_texts(source), *_FLAGS, *flags, *identity, *platform.libc_ver()]
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]
    library = user_cache_path("mlx-launcher") / "kernels" / "cpu" / f"{name}-{digest}.so"
    return _Recipe((compiler, *_FLAGS, *_MEMORY_FLAGS, str(source), *flags), library)


def _build(recipe: _Recipe) -> Path:
    """Return the library, which is compiled unless the cache has it."""
    library = recipe.library
    if not library.exists():
        log.info("Compiling %s for this CPU, once.", library.name)
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, library.name)
            _run(*recipe.command, "-o", str(output))
            try:
                atomic.write_bytes(library, output.read_bytes())
            except LaunchError:
                raise RuntimeError(f"cannot write to {library.parent}") from None
    return library


def _texts(source: Path) -> Iterator[str]:
    """Yield the text of a file, and of each of our headers that it includes."""
    text = source.read_text("utf-8")
    yield text
    for name in re.findall(r'^#include "(\w+\.h)"', text, re.M):
        yield from _texts(SOURCES / name)


def _run(*command: str) -> str:
    """Return the compiler's output. Raise RuntimeError with its first error if it fails."""
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0].partition("error")[2].lstrip(": ") if errors else result.returncode
        raise RuntimeError(f"{command[0]}: {cause}")
    return result.stdout
