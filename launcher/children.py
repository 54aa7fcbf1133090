"""Starting our own modules as child processes."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.errors import LaunchError

INSTALL_ROOT = Path(__file__).resolve().parent.parent

# -P keeps the working directory, and any server.py in it, off the child's import path.
_BOOT = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1));"
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-P", "-c", _BOOT, str(INSTALL_ROOT), module, *arguments]


def ask(module: str, question: object, environ: Mapping[str, str]) -> Any:
    """Give a short-lived child a JSON question, and return the JSON on its last line of output."""
    child = subprocess.run(
        command(module), input=json.dumps(question), env=environ, capture_output=True, text=True
    )
    if child.returncode != 0:
        cause = child.stderr.strip().rpartition("\n")[2] or f"exit status {child.returncode}"
        raise LaunchError(cause)
    return json.loads(child.stdout.splitlines()[-1])
