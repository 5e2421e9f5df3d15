"""Where everything is in a run directory."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.loader import load_saved
from k3train.config.saving import as_yaml
from k3train.errors import InputError
from k3train.rundir.journal import Entry, Journal
from k3train.storage import Location, locate

FORMAT = "k3train-run"
VERSION = 1


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.config_file = self.path / "config.yaml"
        self.metrics = Journal(self.path / "metrics.jsonl")
        self.events = Journal(self.path / "events.jsonl")
        self.checkpoints = self.path / "checkpoints"
        self.model_files = self.path / "model-files"
        self.logs = self.path / "logs"
        self._identity = locate(self.path / "run.json")

    def __str__(self) -> str:
        return str(self.path)

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> RunDir:
        run = cls(path)
        if not run.exists() or not run.config_file.is_file():
            inside = sorted(file.parent.name for file in run.path.glob("*/run.json"))
            found = "is not a run directory" if run.path.exists() else "does not exist"
            raise InputError(f"{run} {found}." + (f" It holds the runs {', '.join(inside[:8])}." if inside else ""))
        run.identity()
        return run

    def exists(self) -> bool:
        return self._identity.is_file()

    def check_usable(self) -> None:
        """A run's folder is its own: retention deletes inside it, and ``config.yaml`` is rewritten."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.exists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"run.dir={self} cannot be written: {nearest} is not a folder that you can write in")
        if self.exists():
            self.identity()
        elif self.config_file.exists() and not (self.checkpoints.exists() or self.metrics.path.exists()):
            raise InputError(f"run.dir={self} is not a run, and has a config.yaml that a run would overwrite")

    def create(self) -> None:
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            identity = self.identity() if self.exists() else {"format": FORMAT, "version": VERSION, "time": time.time()}
            if identity.get("dir") != str(self):
                # A run that has moved keeps its id. A copy gets its own, and with it an MLflow run of its own.
                origin = RunDir(str(identity.get("dir", self.path)))
                copied = origin.exists() and not origin.path.samefile(self.path)
                fresh = "id" not in identity or (copied and origin.identity()["id"] == identity["id"])
                self._identity.write_json(identity | {"dir": str(self)} | ({"id": uuid.uuid4().hex} if fresh else {}))
        except OSError as error:
            raise InputError(f"run.dir={self} cannot be written: {error.strerror}") from None

    def identity(self) -> dict[str, Any]:
        value = self._identity.read_json()
        if value.get("format") != FORMAT:
            raise InputError(f"{self._identity} does not belong to a k3train run")
        if value.get("version") != VERSION:
            raise InputError(
                f"{self} has format version {value.get('version')}, and this k3train reads {VERSION}. Upgrade it."
            )
        return value

    def config(self, overrides: Iterable[str] = ()) -> Config:
        if not overrides:
            return load_saved(self.config_file)
        from k3train.rundir.pretrained import load_changed  # It opens other runs.

        return load_changed(self.config_file, overrides)

    def save_config(self, config: Config) -> None:
        locate(self.config_file).write_bytes(as_yaml(config).encode())

    def attempt_logs(self, attempt: int) -> Path:
        return self.logs / f"attempt-{attempt:04d}"

    @staticmethod
    def event(attempt: int, kind: str, **details: Any) -> Entry:
        return {"time": time.time(), "attempt": attempt, "kind": kind, **details}

    def record(self, attempt: int, kind: str, **details: Any) -> None:
        self.events.append(self.event(attempt, kind, **details))

    def request_file(self, name: str) -> Location:
        return locate(self.path / "requests" / name)

    def request(self, name: str, **details: Any) -> None:
        """Asks the trainer for something. Rank 0 looks after each step."""
        self.request_file(name).write_json({"time": time.time(), **details})

    def requests(self) -> list[str]:
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        return locate(self.path / "requests").names()

    def requested(self, name: str) -> bool:
        return name in self.requests()

    def withdraw(self, name: str) -> None:
        self.request_file(name).remove()
