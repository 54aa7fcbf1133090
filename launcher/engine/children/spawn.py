"""Starting our own modules as child processes."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from launcher.errors import LaunchError
from launcher.installation import INSTALL_ROOT

# -P keeps the working directory, and any server.py in it, off the child's import path.
_BOOT = (
    "import runpy, sys; sys.path.append(sys.argv.pop(1));"
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


def shun_pytorch() -> None:
    """transformers imports PyTorch wherever it is installed: seconds, and hundreds of MiB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"


def end_with_stdin() -> None:
    """End this process when its parent closes the pipe, as it does by dying."""

    def wait() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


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
