#!/usr/bin/env python3
"""Set up .venv with the right MLX backend for this machine, then run `launch` or the tests.

python3 bootstrap.py [ARGUMENTS OF launch]
python3 bootstrap.py test [ARGUMENTS OF pytest]
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
CUDA_13_DRIVER = 580


def backend_extra() -> str:
    """Return the pip extra for this machine's MLX backend, by the NVIDIA driver's version.

    A Mac gets "cpu". The extras add nothing there, and MLX includes Metal.
    """
    if not shutil.which("nvidia-smi"):
        return "cpu"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = re.match(r"\d+(?=\.)", subprocess.run(query, capture_output=True, text=True).stdout)
    if not driver:
        return "cpu"
    return "cuda13" if int(driver[0]) >= CUDA_13_DRIVER else "cuda12"


def install(testing: bool) -> None:
    """Create .venv and install the project, unless a stamp file shows that it is up to date."""
    backend = backend_extra()
    project_hash = hashlib.sha256(
        (ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)
    ).hexdigest()
    suffix = "-test" if testing else ""
    stamp = VENV / f"installed-{backend}-{project_hash[:12]}{suffix}"
    if stamp.exists():
        return
    if not any(VENV.glob(f"installed-{backend}-*")):  # two backends cannot share an environment
        print(f"Creating {VENV}.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", VENV], check=True)
    extras = f"{backend},report,vision" + (",test" if testing else "")
    print(f"Installing .[{extras}]. This happens once, and may take minutes.", file=sys.stderr)
    pip = [str(PYTHON), "-m", "pip", "install", "--editable", f".[{extras}]"]
    subprocess.run(pip, check=True, cwd=ROOT, stdout=sys.stderr)
    stamp.touch()
    activate = shlex.quote(str(VENV / "bin" / "activate"))
    print(f"Done. To have `launch` in a terminal, run: source {activate}\n", file=sys.stderr)


def main() -> None:
    """Install if needed, then replace this process with `launch` or pytest."""
    if sys.hexversion < 0x030B0000:
        sys.exit("This needs Python 3.11 or later. Run it with a newer python3.")
    testing = sys.argv[1:2] == ["test"]
    try:
        install(testing)
    except subprocess.CalledProcessError:
        sys.exit("The set-up failed; the cause is above. On Debian it needs python3-venv.")
    if testing:
        os.chdir(ROOT)
    arguments = ["pytest", "-n", "2", *sys.argv[2:]] if testing else ["launcher", *sys.argv[1:]]
    os.execv(PYTHON, [str(PYTHON), "-m", *arguments])


if __name__ == "__main__":
    main()
