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
    """The hub did not respond, or was not contacted because HF_HUB_OFFLINE is set."""


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Convert any exception from the hub's client into a LaunchError about the model `name`."""
    try:
        yield
    except LaunchError:
        raise
    except Exception as error:  # the hub client raises its own errors, its transport's and OSError
        causes = list(_causes(error))
        raise _disk_error(name, causes) or _hub_error(name, causes) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and its chain of causes. The client wraps most failures as a cache miss."""
    while error:
        yield error
        error = error.__cause__


def _disk_error(name: str, causes: list[BaseException]) -> LaunchError | None:
    """Return an error if a full or unwritable disk caused the failure, and otherwise None."""
    from huggingface_hub.constants import HF_HUB_CACHE

    for cause in causes:
        if type(cause).__module__.startswith("http"):  # any errno deeper in the chain is a socket's
            return None
        for code in (*_FULL, *_UNWRITABLE):
            # Xet's downloader is written in Rust, and gives the number only in its message.
            if getattr(cause, "errno", None) == code or f"(os error {code})" in str(cause):
                fix = "Free some space there" if code in _FULL else "Make it writable"
                return LaunchError(
                    f"Cannot download {name} into {HF_HUB_CACHE}: {os.strerror(code)}. {fix}, "
                    "or set HF_HOME to another folder."
                )
    return None


def _hub_error(name: str, causes: list[BaseException]) -> LaunchError:
    """Return the error for a bad name, an HTTP refusal, offline mode or a failed connection."""
    from huggingface_hub import constants, errors

    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in causes)

    prefix = f"{name} is not a folder here, and the hub did not give it"
    http_errors = (cause for cause in causes if isinstance(cause, errors.HfHubHTTPError))
    if caused_by(errors.HFValidationError):
        return LaunchError(
            f"{prefix}: a model's id there has the form owner/name, with no tag. Check the name. "
            "`launch fit` lists good ones."
        )
    if http_error := next(http_errors, None):
        status = http_error.response.status_code
        reason = " ".join((http_error.server_message or "").split())[:200].rstrip(".")
        if isinstance(http_error, errors.GatedRepoError):
            return LaunchError(
                f"{name} is gated. Ask for access at {constants.ENDPOINT}/{name}, then {_LOG_IN}."
            )
        if isinstance(http_error, errors.RevisionNotFoundError):
            return LaunchError(
                f"{name} has no such branch, tag or commit on the hub. Check model.revision."
            )
        if isinstance(http_error, errors.RepositoryNotFoundError) and not _blames_token(reason):
            return LaunchError(
                f"{prefix}: it has no such repository, or a private one. Check the name; for a "
                f"private one, {_LOG_IN}."
            )
        if status in (401, 403):
            return LaunchError(
                f"The hub refused the access token for {name} ({reason or status}). With a token "
                f"that may read it, {_LOG_IN}."
            )
        fix = " Try again later." if status == 429 or status >= 500 else ""
        return LaunchError(f"{prefix}: it answered {f'{status} {reason}'.rstrip()}.{fix}")
    if caused_by(errors.OfflineModeIsEnabled):
        return HubUnreachable(
            f"{prefix}: HF_HUB_OFFLINE is set, and the cache does not hold the whole model. "
            "Check the name, or unset that variable."
        )
    transport_errors = (cause for cause in causes if type(cause).__module__.startswith("http"))
    if failure := next(transport_errors, None):
        return HubUnreachable(
            f"{prefix}: the connection to {constants.ENDPOINT} failed ({_summary(failure)}). "
            "Check the network, and any proxy."
        )
    return LaunchError(f"{prefix} ({_summary(causes[-1])}).")


def _blames_token(reason: str) -> bool:
    """Return whether a 401 is about a bad or expired token. A missing repository gets 401 too."""
    return any(word in reason.lower() for word in ("invalid credentials", "token"))


def _summary(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200].rstrip(".: ")
