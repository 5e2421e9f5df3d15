"""What casts doubt on a run's later checkpoints: a spike that has not ended, a divergence, or corruption.

While an anomaly is open, retention keeps the way back to before it. It is closed by a rollback to before it, by
``k3 checkpoint release``, or, for a spike, by the loss coming back. The trainer writes ``anomalies.json`` and a person
writes ``released.json``, so each file has one writer. A remote folder has a copy of both.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, Literal

from k3train.errors import InputError
from k3train.rundir.branches import Lineage
from k3train.rundir.events import Divergence, RolledBack
from k3train.rundir.layout import RunDir
from k3train.storage import Location, locate

FORMAT = "k3train-anomalies"
VERSION = 1
FILES = _FOUND, _RELEASED = "anomalies.json", "released.json"
Cause = Literal["spike", "divergence", "corruption"]


@dataclass(frozen=True)
class Anomaly:
    id: str
    cause: Cause
    step: int  # Where it was found.
    sound_step: int  # The last step whose checkpoint it cannot have reached.
    branch: int
    time: float
    reason: str

    def way_back(self, steps: Collection[int]) -> set[int]:
        """Which of these checkpoints it holds: the newest that is surely sound, and the newest from before it.

        If none is surely sound, the oldest has the best chance.
        """
        before = [step for step in steps if step < self.step]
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
    found = _found_in(folder) if _FOUND in folder.names() else _in_journal(run)
    return _still_open(found, folder, Lineage.of(run))


def published_anomalies(remote: Location) -> list[Anomaly]:
    """The open anomalies that a remote folder knows of."""
    return _still_open(_found_in(remote), remote, Lineage.read(remote))


def release(folder: Location, anomalies: Iterable[Anomaly]) -> None:
    """Closes anomalies on a person's word. `folder` is a run directory or a remote folder."""
    _write(folder / _RELEASED, released=sorted({*_released_in(folder), *(anomaly.id for anomaly in anomalies)}))


class AnomalyLog:
    """Rank 0's writer of ``anomalies.json``. Any thread may call it."""

    def __init__(self, run: RunDir) -> None:
        self._file = locate(run.path / _FOUND)
        self._lock = threading.RLock()
        # The journal has what another rank found just before a crash.
        self._found = {anomaly.id: anomaly for anomaly in (*_found_in(self._file.parent), *_in_journal(run))}
        self._is_written = False
        with suppress(OSError):
            self.sync()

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
        self._is_written = False
        with suppress(OSError):  # A full disk stops no step, and no checkpoint is committed before a `sync`.
            self.sync()

    def sync(self) -> None:
        """Raises `OSError` unless the file has all that was found."""
        with self._lock:
            if not self._is_written:
                _write(self._file, anomalies=[asdict(anomaly) for anomaly in self._found.values()])
                self._is_written = True


def _still_open(found: Sequence[Anomaly], folder: Location, lineage: Lineage) -> list[Anomaly]:
    released = _released_in(folder) if found else []
    standing = (anomaly for anomaly in found if lineage.has({"step": anomaly.step, "branch": anomaly.branch}))
    return sorted((anomaly for anomaly in standing if anomaly.id not in released), key=lambda anomaly: anomaly.step)


def _in_journal(run: RunDir) -> list[Anomaly]:
    """The corruption that the run's events tell of."""
    findings = [finding for finding in run.events_of(Divergence) if finding.check != "loss"]
    if not findings:
        return []
    rollbacks = list(run.events_of(RolledBack))
    newest = Lineage.of(run).branch
    every = run.config().resilience.compare_every_steps

    def branch_at(moment: float) -> int:
        return min((later.branch - 1 for later in rollbacks if later.time > moment), default=newest)

    return [of_corruption(finding, branch_at(finding.time), every) for finding in reversed(findings)]


def _found_in(folder: Location) -> list[Anomaly]:
    file = folder / _FOUND
    try:
        return [Anomaly(**entry) for entry in _read(file).get("anomalies", [])]
    except TypeError as error:
        raise InputError(f"{file} does not describe anomalies: {error}") from None


def _released_in(folder: Location) -> list[str]:
    return _read(folder / _RELEASED).get("released", []) if _RELEASED in folder.names() else []


def _read(file: Location) -> dict[str, Any]:
    if not file.is_file():
        return {}
    value = file.read_json()
    if (value.get("format"), value.get("version")) != (FORMAT, VERSION):
        raise InputError(f"{file} is not of {FORMAT} version {VERSION}. Upgrade k3train.")
    return value


def _write(file: Location, **content: Any) -> None:
    file.write_json({"format": FORMAT, "version": VERSION, **content})
