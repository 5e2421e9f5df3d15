"""The checkpoint folders of a run, and their manifests. A folder is a checkpoint once it has its manifest."""

from __future__ import annotations

import json
import re
import time
from dataclasses import dataclass
from typing import Any

import xxhash

from k3train.errors import InputError, K3Error
from k3train.rundir.layout import RunDir
from k3train.storage import Location, locate

FORMAT = "k3train-checkpoint"
VERSION = 1
MANIFEST, INDEX, STATE = "manifest.json", "index.json", "state.json"
_NAME = re.compile(r"step-(\d{8,})")


class DamagedCheckpoint(K3Error):
    """Bytes that are missing, or are not the ones that were committed."""


def file_entry(size: int, checked: bytes) -> dict[str, Any]:
    """`checked` is a small file whole, or a shard's header, which holds the checksums of all its data."""
    return {"size": size, "checksum": xxhash.xxh3_64_hexdigest(checked)}


@dataclass(frozen=True)
class Checkpoint:
    folder: Location
    step: int

    @classmethod
    def of(cls, run: RunDir, step: int) -> Checkpoint:
        return cls(locate(run.checkpoints) / f"step-{step:08d}", step)

    def is_committed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def commit(self, files: dict[str, dict[str, Any]], attempt: int) -> None:
        header = {"format": FORMAT, "version": VERSION, "step": self.step, "attempt": attempt, "time": time.time()}
        (self.folder / MANIFEST).write_json(header | {"algorithm": "xxh3-64", "files": files})

    def manifest(self) -> dict[str, Any]:
        file = self.folder / MANIFEST
        try:
            value = file.read_json()
            ours = value["format"] == FORMAT and isinstance(value["version"], int)
            if not (ours and value["version"] > VERSION):
                files = value["files"]
                plain = all("/" not in name and {"size", "checksum"} <= entry.keys() for name, entry in files.items())
                if not (ours and plain and value["step"] == self.step and {INDEX, STATE} <= files.keys()):
                    raise DamagedCheckpoint(f"{file} is not the manifest of step {self.step}")
                return value
        except (FileNotFoundError, InputError, KeyError, AttributeError, TypeError) as error:
            raise DamagedCheckpoint(f"{file} cannot be read: {error!s:.200}") from None
        raise InputError(f"{file} has format version {value['version']}, and this k3train reads {VERSION}. Upgrade it.")

    def read(self, name: str, manifest: dict[str, Any]) -> dict[str, Any]:
        """One of the small JSON files, checked against the manifest."""
        file = self.folder / name
        data = file.read_bytes() if file.is_file() else None
        if data is None or file_entry(len(data), data) != manifest["files"][name]:
            raise DamagedCheckpoint(f"{file} {'is missing' if data is None else 'does not match its checksum'}")
        return json.loads(data)

    def state(self) -> dict[str, Any]:
        return self.read(STATE, self.manifest())

    def summary(self) -> dict[str, Any]:
        """From the manifest alone."""
        row: dict[str, Any] = {"step": self.step, "path": str(self.folder), "bytes": None, "time": None, "damage": None}
        try:
            manifest = self.manifest()
        except DamagedCheckpoint as error:
            return row | {"damage": str(error)}
        return row | {"bytes": sum(entry["size"] for entry in manifest["files"].values()), "time": manifest.get("time")}


def folders(run: RunDir) -> list[Checkpoint]:
    """Committed or not, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, locate(run.checkpoints).names()))
    return [Checkpoint.of(run, step) for step in sorted(int(match[1]) for match in matches)]


def committed(run: RunDir) -> list[Checkpoint]:
    return [checkpoint for checkpoint in folders(run) if checkpoint.is_committed()]


def newest_state(run: RunDir) -> dict[str, Any] | None:
    for checkpoint in reversed(committed(run)):
        try:
            return checkpoint.state()
        except DamagedCheckpoint:
            continue
    return None


def choose(path: str, step: int | None) -> tuple[RunDir, Checkpoint]:
    """From a run directory, its newest checkpoint or that of `step`; or the checkpoint whose folder `path` is.

    A folder that was copied out of its run comes with a run directory that does not exist.
    """
    place = locate(path)
    if (place / MANIFEST).is_file() and (manifest := (place / MANIFEST).read_json()).get("format") == FORMAT:
        return RunDir(place.parent.parent.path), Checkpoint(place, manifest.get("step", 0))
    run = RunDir.open(path)
    available = committed(run)
    if not (wanted := [checkpoint for checkpoint in available if step in (None, checkpoint.step)]):
        steps = ", ".join(str(checkpoint.step) for checkpoint in available)
        raise InputError(f"{run} has no checkpoint" + (f" of step {step}, only of {steps}" if available else " yet"))
    return run, wanted[-1]
