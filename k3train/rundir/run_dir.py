"""`RunDir`: the paths, logs, config and requests of a run directory."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from k3train.config import Config
from k3train.config.loader import load_saved
from k3train.config.private_file import write_private
from k3train.config.serialize import as_public_yaml, markers_of
from k3train.errors import InputError
from k3train.rundir import identity
from k3train.rundir.events import Event, as_entry, from_entry
from k3train.rundir.group import advice_for_refusal
from k3train.rundir.identity import Identity, establish_identity, read_identity
from k3train.rundir.journal import Entry, Journal
from k3train.rundir.metrics_records import sanitize_metrics
from k3train.storage import StoragePath, locate
from k3train.storage.sharing import allow_group

Kind = TypeVar("Kind", bound=Event)


class RunDir:
    """A run directory. Constructing one touches no file: use `open` for an existing run, or `create` for a new one.

    `metrics` is the metrics log and `events` the event log. A *request* is a file in ``requests/`` by which a command
    asks something of the live run or of its next start.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.config_file = self.path / "config.yaml"
        # A `Journal` takes its path, a function that encodes a record, and one that decodes and validates it.
        self.metrics = Journal[Entry](self.path / "metrics.jsonl", dict, sanitize_metrics)
        self.events = Journal(self.path / "events.jsonl", as_entry, from_entry)
        self.checkpoints = self.path / "checkpoints"
        self.model_files = self.path / "model-files"
        self.logs = self.path / "logs"
        self._first_id: str | None = None  # The run's id at the first call of `is_replaced`.

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> RunDir:
        """Returns the run at `path`. Raises `InputError` if there is none, or if its ``run.json`` cannot be read."""
        run = cls(path)
        if not run.exists() or not run.config_file.is_file():
            inside = sorted(file.parent.name for file in run.path.glob("*/run.json"))
            found = "is not a run directory" if run.path.exists() else "does not exist"
            hint = f" It holds the runs {', '.join(inside[:8])}." if inside else ""
            raise InputError(f"{run} {found}.{hint}")
        run.identity()
        return run

    def exists(self) -> bool:
        return locate(self.path / identity.FILE).is_file()

    def is_mounted(self) -> bool:
        """Returns whether this machine sees the run. Two paths are tried, so that one deleted file does not count."""
        return any(os.path.exists(self.path / name) for name in (identity.FILE, "attempts"))

    def check_mounted(self) -> None:
        """Raises if the mount is lost. Call it before a write, which would otherwise go to this machine's own disk."""
        if not self.is_mounted():
            raise FileNotFoundError(errno.ENOENT, "this node does not see the run directory", str(self.path))

    def is_replaced(self) -> bool:
        """Returns whether the folder holds another run than it did at the first call."""
        with suppress(OSError, InputError):
            found = self.identity().id
            self._first_id = self._first_id or found
            return found != self._first_id
        return False

    def check_usable(self) -> None:
        """Raises `InputError` unless the folder is writable, and is a run or may become one.

        A run must have the folder to itself: retention deletes inside it, and ``config.yaml`` is rewritten.
        """
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            problem = f"run.dir={self} cannot be written: {nearest} is not a folder that you can write in."
            raise InputError(problem + advice_for_refusal(nearest))
        if self.exists():
            self.identity()
        elif (self.path / "owner.json").exists():
            raise InputError(
                f"run.dir={self} is the checkpoint.remote of a run. To go on from it: k3 resume {self} run.dir=NEW"
            )
        elif self.config_file.exists() and not (self.checkpoints.exists() or self.metrics.path.exists()):
            raise InputError(f"run.dir={self} is not a run, and has a config.yaml that a run would overwrite")

    def create(self) -> None:
        """Makes the folder a run directory, or brings the identity of a moved or copied one up to date."""
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            allow_group(self.path)
            establish_identity(self.path)
            # NFS would remember for up to a minute that it was missing, and so delay the first request.
            (self.path / "requests").mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(f"run.dir={self} cannot be written: {error.strerror}") from None

    def identity(self) -> Identity:
        return read_identity(self.path)

    def config(self) -> Config:
        """Loads the run's saved config."""
        self.check_config_file()
        return load_saved(self.config_file)

    def check_config_file(self) -> None:
        """Refuses an empty config file."""
        if not self.config_file.stat().st_size:  # It would read as the defaults.
            raise InputError(f"{self.config_file} is empty. Restore it: attempts/N/config.json has the settings.")

    def saved_config(self) -> Config | None:
        """Like `config`, but returns None if the config is missing or invalid."""
        with suppress(InputError, FileNotFoundError):
            return self.config()
        return None

    def save_config(self, config: Config) -> None:
        """Writes ``config.yaml``. Private values, such as secrets, go to a file that only this user can read."""
        write_private(self.path, markers_of(config))
        locate(self.config_file).write_bytes(as_public_yaml(config).encode())

    def attempt_logs(self, attempt: int) -> Path:
        return self.logs / f"attempt-{attempt:04d}"

    def record(self, attempt: int, event: Event) -> None:
        """Appends an event to the event log, under `attempt`."""
        self.events.append(replace(event, attempt=attempt))

    def events_of(self, kind: type[Kind]) -> Iterator[Kind]:
        """Yields the events of one kind, newest first."""
        return (event for event in self.events.backward(f'"{kind.kind}"'.encode()) if isinstance(event, kind))

    def request_file(self, name: str) -> StoragePath:
        return locate(self.path / "requests" / name)

    def request(self, name: str, **details: Any) -> None:
        """Writes a request. Rank 0 checks for requests after each step."""
        self.request_file(name).write_json({"time": time.time(), **details})

    def requests(self) -> list[str]:
        """Returns the names of the pending requests, or [] while the folder cannot be listed."""
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        with suppress(OSError):
            return locate(self.path / "requests").names()
        return []

    def requested(self, name: str) -> bool:
        return name in self.requests()

    def clear_request(self, name: str) -> None:
        """Removes a request, if it is pending."""
        self.request_file(name).remove()
