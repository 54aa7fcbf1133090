"""Track this user's other `launch` processes on this machine: budgets, addresses and models.

Each process keeps a file locked, so its claim ends when the process does, even if it is killed.
"""

import fcntl
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from platformdirs import user_state_path

from launcher.checkpoint import location
from launcher.hardware.machine import Hardware
from launcher.planning.plan import Plan
from launcher.settings.sizes import format_size


@dataclass(frozen=True)
class Instance:
    """A running `launch` process, and the budget that it claims from a memory pool."""

    pid: int
    port: int | None
    pool: str
    budget_bytes: int
    host: str = "127.0.0.1"
    folders: Sequence[str] = ()  # of its models and their drafts, loaded or not

    @property
    def label(self) -> str:
        return f"pid {self.pid}, port {self.port}" if self.port else f"pid {self.pid}"

    def __str__(self) -> str:
        return f"{format_size(self.budget_bytes)} ({self.label})"


@contextmanager
def hold_budget(plan: Plan, port: int | None = None) -> Iterator[None]:
    """Publish this process's budget for as long as the context lasts.

    The claim only informs other processes, so a folder that cannot be written is not an error.
    """
    claim = Instance(
        pid=os.getpid(),
        port=port,
        pool=_pool(plan.hardware),
        budget_bytes=plan.budget.bytes,
        host=plan.settings.server.host,
        folders=list(_model_folders(plan)),
    )
    with ExitStack() as stack:
        with suppress(OSError):
            folder = _folder(plan.inherited)
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(NamedTemporaryFile("w", dir=folder, suffix=".json"))
            fcntl.flock(file, fcntl.LOCK_EX)
            json.dump(asdict(claim), file)
            file.flush()
        yield


def find_instances(hardware: Hardware, environ: Mapping[str, str]) -> list[Instance]:
    """Return the other processes that use the same pool."""
    return [instance for instance in live_instances(environ) if instance.pool == _pool(hardware)]


def users_of(folders: Iterable[Path], environ: Mapping[str, str]) -> list[Instance]:
    """Return the other processes that have a model in or below one of these folders."""
    prefixes = tuple(f"{folder.resolve()}/".casefold() for folder in folders)  # a Mac ignores case
    return [
        instance
        for instance in live_instances(environ)
        if any(f"{used}/".casefold().startswith(prefixes) for used in instance.folders)
    ]


def live_instances(environ: Mapping[str, str]) -> list[Instance]:
    """Return all the other processes, and remove the files of dead ones."""
    live_claims = []
    for path in _folder(environ).glob("*.json"):
        with suppress(OSError, ValueError, TypeError), path.open() as file:
            claim = Instance(**json.load(file))  # a file is locked before it is written
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                live_claims.append(claim)
            else:
                path.unlink()
    neighbours = [claim for claim in live_claims if claim.pid != os.getpid()]
    return sorted(neighbours, key=lambda claim: claim.pid)


def overcommitment(neighbours: Sequence[Instance], budget_bytes: int, pool_bytes: int) -> list[str]:
    """Warn if the other processes' budgets and this one add up to more than the pool."""
    claimed_bytes = sum(instance.budget_bytes for instance in neighbours)
    if not neighbours or claimed_bytes + budget_bytes <= pool_bytes:
        return []
    total = format_size(claimed_bytes + budget_bytes)
    return [
        f"Another launch holds a budget of {', and one of '.join(map(str, neighbours))}. With the "
        f"{format_size(budget_bytes)} of these settings that is {total}, more than "
        f"the pool of {format_size(pool_bytes)}. Lower a budget, or serve the models from one "
        "launch with [models]."
    ]


def _model_folders(plan: Plan) -> Iterator[str]:
    for engine_plan in plan.engine_plans:
        estimate = engine_plan.fit
        draft_spec = estimate.draft and estimate.draft.model_spec
        for spec in (estimate.model_spec, draft_spec, estimate.model_spec.available_head):
            if spec and spec.name:  # a head inside the checkpoint has none
                yield str(location(spec.name, spec.revision).resolve())


def _pool(hardware: Hardware) -> str:
    return "host" if hardware.shared else hardware.device_id


def _folder(environ: Mapping[str, str]) -> Path:
    home = environ.get("XDG_STATE_HOME")
    state = Path(home, "mlx-launcher") if home else user_state_path("mlx-launcher")
    return state / "running" / socket.gethostname()  # machines may share a home folder
