"""The errors that reach a user as one message instead of a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: the run has saved and stopped, and can be resumed.


class K3Error(Exception):
    """A failure whose message says what was found, where, and what to do."""

    exit_code = EXIT_FAILED


class InputError(K3Error, ValueError):
    """A config, file or argument that the user has to correct.

    `missing` is the path of a file that was not found. If other nodes can see that file, the supervisor blames this
    node's mount and not the user.
    """

    exit_code = EXIT_BAD_INPUT

    def __init__(self, message: str, *, missing: object = None) -> None:
        super().__init__(message)
        self.missing = None if missing is None else str(missing)


class NotFinite(K3Error):
    """Training has diverged: the loss or the gradients stay NaN or infinite."""


class RollingBack(K3Error):
    """Ends the ranks, so that their next start can carry out a rollback."""


class StorageOutage(K3Error):
    """Checkpoints have failed for longer than the run may go without one."""


class RequeueRefused(K3Error):
    """Slurm has refused to put the job back into the queue."""


@contextmanager
def errors_prefixed(prefix: str) -> Iterator[None]:
    """Puts `prefix` before the message of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}: {error}") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean X?" for the choice nearest to `word`, or "" if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """Joins the first `limit` names and counts the rest, as in "a, b and 3 more"."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
