"""`Checkpoint` and `Tier`: a run's checkpoint folders, and the places in which they are kept.

A checkpoint is a folder ``step-N`` with a safetensors shard file for each rank, ``index.json`` (which file has which
slice of each tensor), ``state.json`` (all that is not a tensor), and ``manifest.json`` (each file's size and checksum).
The manifest is written last, and a folder is *committed* once it has one.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from k3train.errors import InputError, K3Error
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.records import RecordFormat

MANIFEST_FORMAT = RecordFormat(version=1, name="k3train-checkpoint")
MANIFEST = "manifest.json"
INDEX = "index.json"
STATE = "state.json"
# Markers in a checkpoint's folder that keep it from being pruned: three empty files, and one folder.
PIN = "pinned"  # A person has asked to keep it.
UPLOADING = "uploading"  # Its upload to the remote tier has begun and not ended.
MILESTONE = "milestone"  # It is kept for ``checkpoint.keep_every_steps``.
HOLDS = "holds"  # Has a file for each other run that reads it.
# Marks a folder as an export that may be written again.
UNFINISHED_EXPORT = ".unfinished-export"
# The tiers: the nodes' own memory or disks, the run directory, and ``checkpoint.remote``.
LOCAL = "local"
SHARED = "shared"
REMOTE = "remote"
FOLDER_NAME = re.compile(r"step-(\d{8,})")


class DamagedCheckpoint(K3Error):
    """A checkpoint's bytes are missing, or differ from those that were committed."""


def file_entry(size: int, checked: bytes) -> dict[str, Any]:
    """Returns a file's entry in the manifest.

    `checked` is what the checksum covers: all of a JSON file, or a shard file's header, which has the checksums of its
    data.
    """
    return {"size": size, "checksum": xxhash.xxh3_64_hexdigest(checked)}


@dataclass(frozen=True)
class Checkpoint:
    """The folder of one step in one tier. It may be uncommitted, or not exist at all."""

    folder: StoragePath
    step: int
    tier: str = SHARED

    @property
    def model_files(self) -> StoragePath:
        """The folder with the tokenizer's files, in the checkpoint's run directory or remote folder."""
        return self.folder.parent.parent / "model-files"

    def is_pinned(self) -> bool:
        return (self.folder / PIN).is_file()

    def is_milestone(self) -> bool:
        return (self.folder / MILESTONE).is_file()

    def is_uploading(self) -> bool:
        """Returns whether its upload has begun and not ended."""
        return (self.folder / UPLOADING).is_file()

    def is_held(self) -> bool:
        """Returns whether another run needs it. See `holds`."""
        return bool((self.folder / HOLDS).names())

    def is_committed(self) -> bool:
        return (self.folder / MANIFEST).is_file()

    def commit(self, files: dict[str, dict[str, Any]], attempt: int) -> None:
        """Writes the manifest, which makes the folder a checkpoint. `files` has each file's `file_entry`."""
        content = {"step": self.step, "attempt": attempt, "time": time.time(), "algorithm": "xxh3-64", "files": files}
        MANIFEST_FORMAT.write(self.folder / MANIFEST, content)

    def manifest(self) -> dict[str, Any]:
        """Reads the manifest. Raises `DamagedCheckpoint` if it is missing or malformed.

        One from a later k3train raises `InputError` instead, so that a resume does not set a good checkpoint aside.
        """
        file = self.folder / MANIFEST
        try:
            manifest = file.read_json()
        except (FileNotFoundError, InputError) as error:
            raise DamagedCheckpoint(f"{file} cannot be read: {error!s:.200}") from None
        MANIFEST_FORMAT.check_not_newer(manifest, file)
        try:
            is_well_formed = self._is_well_formed(manifest)
        except (KeyError, AttributeError, TypeError) as error:
            raise DamagedCheckpoint(f"{file} cannot be read: {error!s:.200}") from None
        if not is_well_formed:
            raise DamagedCheckpoint(f"{file} is not the manifest of step {self.step}")
        return manifest

    def _is_well_formed(self, manifest: dict[str, Any]) -> bool:
        has_header = manifest["format"] == MANIFEST_FORMAT.name and isinstance(manifest["version"], int)
        files = manifest["files"]
        # A name with a slash could point outside the folder.
        has_entries = all("/" not in name and {"size", "checksum"} <= entry.keys() for name, entry in files.items())
        return has_header and has_entries and manifest["step"] == self.step and {INDEX, STATE} <= files.keys()

    def read(self, name: str, manifest: dict[str, Any]) -> dict[str, Any]:
        """Reads ``index.json`` or ``state.json``, and checks it against the manifest."""
        file = self.folder / name
        data = file.read_bytes() if file.is_file() else None
        if data is None or file_entry(len(data), data) != manifest["files"][name]:
            raise DamagedCheckpoint(f"{file} {'is missing' if data is None else 'does not match its checksum'}")
        return json.loads(data)

    def state(self) -> dict[str, Any]:
        """Reads ``state.json``: all saved state that is not a tensor, such as the config and the data position."""
        return self.read(STATE, self.manifest())

    def shard_names(self) -> list[str]:
        return sorted(self.manifest()["files"].keys() - {INDEX, STATE})

    def has_all_files(self) -> bool:
        """Returns whether the manifest can be read, and every file in it is there at its size."""
        try:
            return not self.faulty_files()
        except DamagedCheckpoint:
            return False

    def faulty_files(self) -> list[str]:
        """Returns the files that are missing or of the wrong size. No checksum is verified."""
        files = self.manifest()["files"]
        sizes = dict(self.folder.walk())
        return sorted(name for name, entry in files.items() if sizes.get(name) != entry["size"])

    def summary(self) -> dict[str, Any]:
        """Returns the step, path, size, commit time and any damage to the manifest. Only the manifest is read."""
        row: dict[str, Any] = {"step": self.step, "path": str(self.folder), "bytes": None, "time": None, "damage": None}
        try:
            manifest = self.manifest()
        except DamagedCheckpoint as error:
            return row | {"damage": str(error)}
        return row | {"bytes": sum(entry["size"] for entry in manifest["files"].values()), "time": manifest.get("time")}


@dataclass(frozen=True)
class Tier:
    """A folder of checkpoint folders. `name` is `LOCAL`, `SHARED` or `REMOTE`."""

    name: str
    root: StoragePath

    @classmethod
    def shared(cls, run: RunDir) -> Tier:
        """Returns the run's checkpoints on the shared file system."""
        return _RunTier(SHARED, locate(run.checkpoints), run)

    @classmethod
    def local(cls, run: RunDir) -> Tier:
        """Returns the tier with the JSON files of the run's node-local checkpoints, but not their shard files.

        It is in the run directory, so that such a checkpoint has a single manifest, which a login node can see.
        """
        return _RunTier(LOCAL, locate(run.path / "local-checkpoints"), run)

    @classmethod
    def on_this_node(cls, run: RunDir, local_dir: str) -> Tier:
        """Returns the tier with this node's shard files of node-local checkpoints. Runs may share a `local_dir`."""
        path = os.path.expandvars(local_dir)
        # `expandvars` leaves a $NAME or ${NAME} in place if the variable is not set.
        if unset := re.search(r"\$\{?\w+\}?", path):
            raise InputError(f"checkpoint.local_dir={local_dir} needs {unset[0]}, which is not set on this node")
        return cls(LOCAL, locate(path) / node_folder_name(run))

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.root / f"step-{step:08d}", step, self.name)

    def folders(self) -> list[Checkpoint]:
        """Returns all checkpoint folders, committed or not, oldest first."""
        matches = filter(None, map(FOLDER_NAME.fullmatch, self.root.names()))
        return [self.at(step) for step in sorted(int(match[1]) for match in matches)]

    def committed(self) -> list[Checkpoint]:
        return [checkpoint for checkpoint in self.folders() if checkpoint.is_committed()]

    def newest_step(self) -> int | None:
        """Returns the step of the newest committed checkpoint, if any."""
        return next((c.step for c in reversed(self.folders()) if c.is_committed()), None)


@dataclass(frozen=True)
class _RunTier(Tier):
    """A tier in a run directory. It hides the abandoned checkpoints that an interrupted rollback has left there."""

    run: RunDir

    def folders(self) -> list[Checkpoint]:
        history = RollbackHistory.of(self.run)
        return [checkpoint for checkpoint in super().folders() if not history.hides(checkpoint.step)]


def node_folder_name(run: RunDir) -> str:
    """Returns the name of the run's folder in ``checkpoint.local_dir``."""
    return f"run-{run.identity().id}"


def committed(run: RunDir) -> list[Checkpoint]:
    """Returns the run's committed checkpoints on the shared file system, oldest first."""
    return Tier.shared(run).committed()


def newest_step(run: RunDir) -> int | None:
    """Returns the run's newest committed step, on the nodes or on the shared file system."""
    return max(filter(None, (Tier.local(run).newest_step(), Tier.shared(run).newest_step())), default=None)


def newest_run_state(run: RunDir) -> dict[str, Any] | None:
    """Returns the state of the run's newest undamaged checkpoint, on the nodes or on the shared file system."""
    return newest_state([*Tier.local(run).committed(), *Tier.shared(run).committed()])


def newest_state(checkpoints: Sequence[Checkpoint]) -> dict[str, Any] | None:
    """Returns the state of the newest of `checkpoints` whose state is not damaged."""
    for checkpoint in sorted(checkpoints, key=lambda checkpoint: -checkpoint.step):
        try:
            return checkpoint.state()
        except DamagedCheckpoint:
            continue
    return None
