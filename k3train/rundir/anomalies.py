"""What casts doubt on a run's later checkpoints: a spike that has not ended, a divergence, or corruption.

While an anomaly is open, retention keeps the way back to before it. It is closed by a rollback to before it, by
``k3 checkpoint release``, or, for a spike, by the loss coming back. The trainer writes ``anomalies.json`` and a person
writes ``released.json``, so each file has one writer. A remote folder has a copy of both.

An ``anomalies.json`` that cannot be read is itself an anomaly, which keeps every checkpoint from before the damage.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Literal

import xxhash

from k3train.errors import InputError
from k3train.rundir.events import Divergence, RolledBack
from k3train.rundir.records import Count, Moment, RecordFormat, as_record
from k3train.rundir.rollbacks import RollbackHistory, last_line
from k3train.rundir.run_dir import RunDir
from k3train.rundir.salvage import last_known_config
from k3train.storage import StoragePath, locate

_FORMAT = RecordFormat(version=1, name="k3train-anomalies")
FILES = _FOUND, _RELEASED = "anomalies.json", "released.json"
Cause = Literal["spike", "divergence", "corruption", "unknown"]
_ALL_BRANCHES = 2**31  # No rollback is later than this branch.


@dataclass(frozen=True)
class Anomaly:
    id: str
    cause: Cause
    step: Count  # Where it was found.
    sound_step: int  # The last step whose checkpoint it cannot have reached.
    branch: Count
    time: Moment
    reason: str

    def way_back(self, steps: Collection[int]) -> set[int]:
        """Which of these checkpoints it holds: the newest that is surely sound, and the newest from before it.

        If none is surely sound, the oldest has the best chance. One of unknown cause holds all from before it.
        """
        before = [step for step in steps if step < self.step]
        if self.cause == "unknown":
            return set(before)
        sound = [step for step in before if step <= self.sound_step]
        return {max(before), max(sound, default=min(before))} if before else set()


def of_loss(cause: Cause, step: int, branch: int, reason: str) -> Anomaly:
    """A step's loss comes from the weights of the step before, so those are in doubt too."""
    return Anomaly(f"{cause}-{branch}-{step}", cause, step, step - 2, branch, time.time(), reason)


def last_sound_step(finding: Divergence, compare_every_steps: int) -> int:
    """What a step finds may be in the checkpoint of the step before. Replicas may have differed for longer."""
    return finding.step - (compare_every_steps if finding.check == "replicas" else 2)


def of_corruption(finding: Divergence, branch: int, compare_every_steps: int) -> Anomaly:
    sound_step = last_sound_step(finding, compare_every_steps)
    name = f"corruption-{finding.attempt}-{finding.step}-{finding.check}"
    reason = f"step {finding.step} may have been miscomputed: {finding.reason}"
    return Anomaly(name, "corruption", finding.step, sound_step, branch, finding.time, reason)


def held_steps(anomalies: Iterable[Anomaly], steps: Collection[int]) -> set[int]:
    return {step for anomaly in anomalies for step in anomaly.way_back(steps)}


def open_anomalies(run: RunDir) -> list[Anomaly]:
    """The run's open anomalies, earliest step first."""
    folder = locate(run.path)
    # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
    if _FOUND not in folder.names():
        found = _in_journal(run)
    else:
        try:
            found = _found_in(folder)
        except InputError as error:
            found = [*_in_journal(run), _of_damage(folder, error, last_line(run).get("step", 0))]
    return _still_open(found, folder, RollbackHistory.of(run)) if found else []


def published_anomalies(remote: StoragePath) -> list[Anomaly]:
    """The open anomalies that a remote folder knows of."""
    try:
        found = _found_in(remote)
    except InputError as error:
        found = [_of_damage(remote, error, 0)]
    return _still_open(found, remote, RollbackHistory.read(remote))


def release(folder: StoragePath, anomalies: Iterable[Anomaly]) -> None:
    """Closes anomalies on a person's word. `folder` is a run directory or a remote folder."""
    released = {*_released_in(folder), *(anomaly.id for anomaly in anomalies)}
    _FORMAT.write(folder / _RELEASED, {"released": sorted(released)})


class AnomalyLog:
    """Rank 0's writer of ``anomalies.json``. Any thread may call it."""

    def __init__(self, run: RunDir) -> None:
        self._file = locate(run.path / _FOUND)
        self._lock = threading.RLock()
        self._damage: Anomaly | None = None
        try:
            stored = _found_in(self._file.parent)
        except InputError as error:
            stored = []
            self._damage = _of_damage(self._file.parent, error, last_line(run).get("step", 0))
        # The journal has what another rank found just before a crash.
        self._found = {anomaly.id: anomaly for anomaly in (*stored, *_in_journal(run))}

    def begin(self, step: int) -> None:
        """Writes the file, once the run stands at `step`. That may be of a checkpoint that only the remote tier has."""
        with self._lock:
            if damage := self._damage:
                self._found[damage.id] = replace(damage, step=max(damage.step, step + 1))
                with suppress(OSError):
                    (self._file.parent / f"{_FOUND}.damaged").write_bytes(self._file.read_bytes())
            self._replace(self._found)

    def found(self) -> list[Anomaly]:
        """All that the run has found, open or not."""
        with self._lock:
            return list(self._found.values())

    def add(self, anomaly: Anomaly) -> bool:
        """Gives whether it is new. A replayed step finds the same one again."""
        with self._lock:
            is_new = anomaly.id not in self._found
            if is_new:
                self._replace(self._found | {anomaly.id: anomaly})
            return is_new

    def end_spikes(self, branch: int, step: int) -> None:
        """Forgets the spikes that began by `step`, at which the loss is its usual self."""
        with self._lock:
            over = {a.id for a in self._found.values() if a.cause == "spike" and a.branch <= branch and a.step <= step}
            if over:
                self._replace({name: anomaly for name, anomaly in self._found.items() if name not in over})

    def _replace(self, found: dict[str, Anomaly]) -> None:
        self._found = found
        with suppress(OSError):  # A full disk stops no step, and no checkpoint is committed before a `sync`.
            self.sync()

    def sync(self) -> None:
        """Raises `OSError` unless the file has all that was found. It mends a file that has been damaged since."""
        with self._lock:
            with suppress(InputError):
                if self._file.is_file() and _found_in(self._file.parent) == self.found():
                    return
            _FORMAT.write(self._file, {"anomalies": [asdict(anomaly) for anomaly in self.found()]})


def _of_damage(folder: StoragePath, error: InputError, last_step: int) -> Anomaly:
    """Stands for whatever a damaged file listed. No rollback closes it, since none is known to go back far enough."""
    tiers = (folder / name for name in folder.names() if name.startswith("checkpoints"))
    saved = [int(match[1]) for tier in tiers for name in tier.names() if (match := re.fullmatch(r"step-(\d+)", name))]
    step = max([last_step, *saved]) + 1
    name = f"unknown-{step}-{xxhash.xxh3_64_hexdigest((folder / _FOUND).read_bytes())}"
    reason = f"the list of its anomalies could not be read, so one may be open ({str(error).rstrip('.')})"
    return Anomaly(name, "unknown", step, 0, _ALL_BRANCHES, time.time(), reason)


def _still_open(found: Sequence[Anomaly], folder: StoragePath, lineage: RollbackHistory) -> list[Anomaly]:
    released = _released_in(folder) if found else []
    standing = (anomaly for anomaly in found if lineage.has({"step": anomaly.step, "branch": anomaly.branch}))
    return sorted((anomaly for anomaly in standing if anomaly.id not in released), key=lambda anomaly: anomaly.step)


def _in_journal(run: RunDir) -> list[Anomaly]:
    """The corruption that the run's events tell of."""
    findings = [finding for finding in run.events_of(Divergence) if finding.check != "loss"]
    if not findings:
        return []
    rollbacks = list(run.events_of(RolledBack))
    newest = RollbackHistory.of(run).branch
    every = last_known_config(run).resilience.compare_every_steps

    def branch_at(moment: float) -> int:
        return min((later.branch - 1 for later in rollbacks if later.time > moment), default=newest)

    return [of_corruption(finding, branch_at(finding.time), every) for finding in reversed(findings)]


def _found_in(folder: StoragePath) -> list[Anomaly]:
    file = folder / _FOUND
    if not file.is_file():
        return []
    return as_record(_FORMAT.read(file).get("anomalies"), list[Anomaly], file)


def read_released(folder: StoragePath) -> list[str]:
    """The ids of the anomalies that a person has released. Raises `InputError` if the file is damaged."""
    file = folder / _RELEASED
    if _RELEASED not in folder.names():
        return []
    return as_record(_FORMAT.read(file).get("released"), list[str], file)


def _released_in(folder: StoragePath) -> list[str]:
    """A damaged file releases nothing."""
    with suppress(InputError):
        return read_released(folder)
    return []
