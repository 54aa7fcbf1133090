"""Find the compiler that builds the CPU kernels, or say what is missing."""

import os
import shutil
from typing import NamedTuple

from launcher.hardware.machine import Host

MIN_GCC = 11  # for the C++20 in MLX's headers

_INSTALL = "Install it (Debian and Ubuntu: apt install g++; Fedora: dnf install gcc-c++)."


class Compiler(NamedTuple):
    """The result of the search. Both fields are None if the user has set CXX to nothing."""

    path: str | None = None
    problem: str | None = None


def compiler_name() -> str:
    return os.environ.get("CXX", "g++")


def find_compiler(host: Host) -> Compiler:
    """Return the compiler if it can build the kernels for this CPU."""
    name = compiler_name()
    if not name:
        return Compiler()
    if not (path := shutil.which(name)):
        return Compiler(problem=f"The CPU kernels need {name}, which is missing. {_INSTALL}")
    flag = native_flag()
    lines = host.run(path, flag, "-dM", "-E", "-x", "c++", "/dev/null").splitlines()
    macros = {name: value for _, name, value, *_ in (f"{line} .".split() for line in lines)}
    if "__clang__" in macros or int(macros.get("__GNUC__", 0)) < MIN_GCC:
        fix = "Install it, and name it in CXX."
        return Compiler(problem=f"The CPU kernels need g++ {MIN_GCC} or later. {fix}")
    if not macros.keys() & {"__AVX2__", "__aarch64__"}:
        return Compiler(problem="The CPU kernels need AVX2 or NEON, and this CPU has neither.")
    return Compiler(path)


def native_flag() -> str:
    """Return the flag with which GCC uses every instruction that this CPU has."""
    return "-mcpu=native" if os.uname().machine == "aarch64" else "-march=native"
