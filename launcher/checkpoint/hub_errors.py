"""Turn a failure of the hub's client into a message that names its cause and the fix."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from launcher.errors import LaunchError

_FULL = (errno.ENOSPC, errno.EDQUOT)
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


class HubUnreachable(LaunchError):
    """The hub gave no answer, or was not asked because HF_HUB_OFFLINE is set."""


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:  # the hub client raises its own errors, its transport's and OSError
        causes = list(_causes(error))
        raise _disk_error(name, causes) or _hub_error(name, causes) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and those behind it. The client reports most as a miss in its cache."""
    while error:
        yield error
        error = error.__cause__


def _disk_error(name: str, causes: list[BaseException]) -> LaunchError | None:
    from huggingface_hub.constants import HF_HUB_CACHE

    for cause in causes:
        if type(cause).__module__.startswith("http"):  # an errno below this is a socket's
            return None
        for number in (*_FULL, *_UNWRITABLE):
            # Xet's downloader is written in Rust, and gives the number only in its message.
            if getattr(cause, "errno", None) == number or f"(os error {number})" in str(cause):
                fix = "Free some space there" if number in _FULL else "Make it writable"
                return LaunchError(
                    f"Cannot download {name} into {HF_HUB_CACHE}: {os.strerror(number)}. {fix}, "
                    "or set HF_HOME to another folder."
                )
    return None


def _hub_error(name: str, causes: list[BaseException]) -> LaunchError:
    from huggingface_hub import constants, errors

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    start = f"{name} is not a folder here, and the hub did not give it"
    answers = (cause for cause in causes if isinstance(cause, errors.HfHubHTTPError))
    if caused_by(errors.HFValidationError):
        return LaunchError(f"{start}: a model's id there has the form owner/name. Check the name.")
    if answer := next(answers, None):
        status = answer.response.status_code
        reason = " ".join((answer.server_message or "").split())[:200].rstrip(".")
        if isinstance(answer, errors.GatedRepoError):
            return LaunchError(
                f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}."
            )
        if isinstance(answer, errors.RepositoryNotFoundError) and not _blames_token(reason):
            return LaunchError(
                f"{start}: it has no such repository, or a private one. Check the name; for a "
                f"private one, {_LOG_IN}."
            )
        if status in (401, 403):
            return LaunchError(
                f"The hub refused the access token for {name} ({reason or status}). With a token "
                f"that may read it, {_LOG_IN}."
            )
        fix = " Try again later." if status == 429 or status >= 500 else ""
        return LaunchError(f"{start}: it answered {f'{status} {reason}'.rstrip()}.{fix}")
    if caused_by(errors.OfflineModeIsEnabled):
        return HubUnreachable(
            f"{start}: HF_HUB_OFFLINE is set, and the cache does not hold the whole model. "
            "Check the name, or unset that variable."
        )
    transport = (cause for cause in causes if type(cause).__module__.startswith("http"))
    if failure := next(transport, None):
        return HubUnreachable(
            f"{start}: the connection to {constants.ENDPOINT} failed ({_summary(failure)}). "
            "Check the network, and any proxy."
        )
    return LaunchError(f"{start} ({_summary(causes[-1])}).")


def _blames_token(reason: str) -> bool:
    """Tell a bad or expired token from a missing repository: both get status 401."""
    return any(word in reason.lower() for word in ("invalid credentials", "token"))


def _summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(".: ")
