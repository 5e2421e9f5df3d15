"""The errors that reach a user as one message instead of a traceback."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75


class K3Error(Exception):
    """A failure whose message says what was found, where, and what to do."""

    exit_code = EXIT_FAILED


class InputError(K3Error, ValueError):
    """A config, file or argument that the user has to correct.

    `missing` is the path of a file that was not found. If other nodes see it, the fault is this node's instead.
    """

    exit_code = EXIT_BAD_INPUT

    def __init__(self, message: str, *, missing: object = None) -> None:
        super().__init__(message)
        self.missing = None if missing is None else str(missing)


class NotFinite(K3Error):
    """Training has diverged."""


class RollingBack(K3Error):
    """The ranks end, so that their next start can carry out a rollback."""


class StorageOutage(K3Error):
    """Checkpoints have failed for longer than the run may go without one."""


class RequeueRefused(K3Error):
    """Slurm has answered that it will not put the job back into the queue."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the nearest choice, with a leading space, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """The first few names and the count of the rest."""
    listed = list(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
