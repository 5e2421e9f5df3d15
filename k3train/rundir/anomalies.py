"""Anomalies: events that make a run's later checkpoints suspect. They are loss spikes, divergence and corruption.

While an anomaly is open, a checkpoint from before it is kept as a rollback target. A checkpoint is *sound* if the
anomaly cannot have affected it. An anomaly is closed by a rollback to before it, by ``k3 checkpoint release``, or, for
a spike, by the loss recovering.

The trainer writes ``anomalies.json`` and a person's command writes ``released.json``, so each file has one writer. A
remote folder has a copy of both.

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
from k3train.rundir.rollbacks import RollbackHistory, current_metrics_record
from k3train.rundir.run_dir import RunDir
from k3train.rundir.salvage import last_known_config
from k3train.storage import StoragePath, locate
from k3train.storage.records import Count, Moment, RecordFormat, as_record

_FORMAT = RecordFormat(version=1, name="k3train-anomalies")
_ANOMALIES_FILE = "anomalies.json"
_RELEASED_FILE = "released.json"
FILES = (_ANOMALIES_FILE, _RELEASED_FILE)
Cause = Literal["spike", "divergence", "corruption", "unknown"]
_LOSS_ID = re.compile(r"(?P<cause>spike|divergence)-\d+-(?P<step>\d+)")
_ALL_BRANCHES = 2**31  # A number of rollbacks beyond any real one, so that no rollback undoes the anomaly.


@dataclass(frozen=True)
class Anomaly:
    """One finding that the run's weights may have gone wrong."""

    id: str
    cause: Cause
    step: Count  # The step at which it was found.
    sound_step: int  # The last step whose checkpoint cannot be affected.
    branch: Count  # How many rollbacks the run had made by then.
    time: Moment
    reason: str

    def rollback_targets(self, steps: Collection[int]) -> set[int]:
        """Returns the rollback targets among the checkpoints of `steps`, which retention must keep.

        They are the newest from before the anomaly and the newest that is surely sound. If none is surely sound, the
        oldest has the best chance. An anomaly of unknown cause keeps all from before it.
        """
        before = [step for step in steps if step < self.step]
        if self.cause == "unknown":
            return set(before)
        sound = [step for step in before if step <= self.sound_step]
        return {max(before), max(sound, default=min(before))} if before else set()


def loss_anomaly(cause: Cause, step: int, course: int, reason: str) -> Anomaly:
    """Makes the anomaly for a spike or divergence in the loss of `step`.

    That loss comes from the weights that were saved after `step` - 1, so the last sound step is `step` - 2.
    """
    return Anomaly(f"{cause}-{course}-{step}", cause, step, step - 2, course, time.time(), reason)


def last_sound_step(finding: Divergence, compare_every_steps: int) -> int:
    """Returns the last step whose checkpoint cannot contain the corruption in `finding`.

    Corruption that is found in a step may already be in the checkpoint of the step before, so the answer is two steps
    back. But ranks' copies of the same weights ("replicas") are compared only every `compare_every_steps`, and may
    have differed since the last comparison.
    """
    return finding.step - (compare_every_steps if finding.check == "replicas" else 2)


def corruption_anomaly(finding: Divergence, course: int, compare_every_steps: int) -> Anomaly:
    """Makes the anomaly for corrupted weights or a miscomputed step."""
    sound_step = last_sound_step(finding, compare_every_steps)
    name = f"corruption-{finding.attempt}-{finding.step}-{finding.check}"
    reason = f"step {finding.step} may have been miscomputed: {finding.reason}"
    return Anomaly(name, "corruption", finding.step, sound_step, course, finding.time, reason)


def held_steps(anomalies: Iterable[Anomaly], steps: Collection[int]) -> set[int]:
    """Returns those of `steps` that are a rollback target of any of the anomalies."""
    return {step for anomaly in anomalies for step in anomaly.rollback_targets(steps)}


def open_anomalies(run: RunDir) -> list[Anomaly]:
    """Returns the run's open anomalies, earliest step first."""
    folder = locate(run.path)
    # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
    if _ANOMALIES_FILE not in folder.names():
        found = _corruption_in_event_log(run)
    else:
        try:
            found = _read_anomalies(folder)
        except InputError as error:
            found = [
                *_corruption_in_event_log(run),
                _anomaly_for_damaged_file(folder, error, current_metrics_record(run).get("step", 0)),
            ]
    return _still_open(found, folder, RollbackHistory.of(run)) if found else []


def published_anomalies(remote: StoragePath) -> list[Anomaly]:
    """Returns the open anomalies that are recorded in a remote folder."""
    try:
        found = _read_anomalies(remote)
    except InputError as error:
        found = [_anomaly_for_damaged_file(remote, error, 0)]
    return _still_open(found, remote, RollbackHistory.read(remote))


def release(folder: StoragePath, anomalies: Iterable[Anomaly]) -> None:
    """Closes anomalies that a person has accepted. `folder` is a run directory or a remote folder."""
    released = {*_released_ids(folder), *(anomaly.id for anomaly in anomalies)}
    _FORMAT.write(folder / _RELEASED_FILE, {"released": sorted(released)})


def inherit(parent: StoragePath, still_open: Iterable[Anomaly], folder: StoragePath, step: int) -> None:
    """Gives the branch in `folder` those of its `parent`'s anomalies that are in the checkpoint of `step`.

    They are open or accepted as they were there. The branch has made no rollback yet, and the id of a spike or a
    divergence has the number of rollbacks.
    """

    def own_id(name: str) -> str:
        return _LOSS_ID.sub(r"\g<cause>-0-\g<step>", name)

    found = [replace(each, id=own_id(each.id), branch=0) for each in still_open if each.step <= step]
    if found:
        _FORMAT.write(folder / _ANOMALIES_FILE, {"anomalies": [asdict(anomaly) for anomaly in found]})
    # The checkpoint's record of recent losses would open these again.
    accepted = filter(None, map(_LOSS_ID.fullmatch, _released_ids(parent)))
    if released := {own_id(name[0]) for name in accepted if int(name["step"]) <= step} - {each.id for each in found}:
        _FORMAT.write(folder / _RELEASED_FILE, {"released": sorted(released)})


class AnomalyLog:
    """Rank 0's writer of ``anomalies.json``. Any thread may call it."""

    def __init__(self, run: RunDir) -> None:
        self._file = locate(run.path / _ANOMALIES_FILE)
        self._lock = threading.RLock()
        self._damage: Anomaly | None = None
        try:
            stored = _read_anomalies(self._file.parent)
        except InputError as error:
            stored = []
            self._damage = _anomaly_for_damaged_file(
                self._file.parent, error, current_metrics_record(run).get("step", 0)
            )
        # The event log also has what another rank found just before a crash.
        self._found = {anomaly.id: anomaly for anomaly in (*stored, *_corruption_in_event_log(run))}

    def begin(self, step: int) -> None:
        """Writes the file, once the run has resumed at `step`. A damaged file is first kept under another name.

        `step` may be that of a checkpoint that only the remote tier has, so the anomaly for the damage is moved past
        it.
        """
        with self._lock:
            if damage := self._damage:
                self._found[damage.id] = replace(damage, step=max(damage.step, step + 1))
                with suppress(OSError):
                    (self._file.parent / f"{_ANOMALIES_FILE}.damaged").write_bytes(self._file.read_bytes())
            self._replace(self._found)

    def found(self) -> list[Anomaly]:
        """Returns every anomaly that the run has found, open or closed."""
        with self._lock:
            return list(self._found.values())

    def add(self, anomaly: Anomaly) -> bool:
        """Records an anomaly, and returns whether it is new. A step that is re-run finds the same one again."""
        with self._lock:
            is_new = anomaly.id not in self._found
            if is_new:
                self._replace(self._found | {anomaly.id: anomaly})
            return is_new

    def end_spikes(self, course: int, step: int) -> None:
        """Forgets the spikes that began by `step`, at which the loss is back to normal."""
        with self._lock:
            spikes = [anomaly for anomaly in self._found.values() if anomaly.cause == "spike"]
            over = {spike.id for spike in spikes if spike.branch <= course and spike.step <= step}
            if over:
                self._replace({name: anomaly for name, anomaly in self._found.items() if name not in over})

    def _replace(self, found: dict[str, Anomaly]) -> None:
        self._found = found
        with suppress(OSError):  # A full disk must not stop a step. Each checkpoint's commit syncs again first.
            self.sync()

    def sync(self) -> None:
        """Rewrites the file if it is out of date or damaged. Raises `OSError` if it cannot."""
        with self._lock:
            with suppress(InputError):
                if self._file.is_file() and _read_anomalies(self._file.parent) == self.found():
                    return
            _FORMAT.write(self._file, {"anomalies": [asdict(anomaly) for anomaly in self.found()]})


def _anomaly_for_damaged_file(folder: StoragePath, error: InputError, last_step: int) -> Anomaly:
    """Makes the anomaly that stands for whatever a damaged ``anomalies.json`` listed.

    No rollback closes it, since none is known to go back far enough.
    """
    tiers = [folder / name for name in folder.names() if name.startswith("checkpoints")]
    names = [name for tier in tiers for name in tier.names()]
    saved = [int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d+", name)]
    step = max([last_step, *saved]) + 1
    name = f"unknown-{step}-{xxhash.xxh3_64_hexdigest((folder / _ANOMALIES_FILE).read_bytes())}"
    reason = f"the list of its anomalies could not be read, so one may be open ({str(error).rstrip('.')})"
    return Anomaly(name, "unknown", step, 0, _ALL_BRANCHES, time.time(), reason)


def _still_open(found: Sequence[Anomaly], folder: StoragePath, history: RollbackHistory) -> list[Anomaly]:
    """Returns those of `found` that are neither undone by a rollback nor released, earliest step first."""
    released = _released_ids(folder) if found else []
    not_undone = (anomaly for anomaly in found if history.contains({"step": anomaly.step, "branch": anomaly.branch}))
    return sorted((anomaly for anomaly in not_undone if anomaly.id not in released), key=lambda anomaly: anomaly.step)


def _corruption_in_event_log(run: RunDir) -> list[Anomaly]:
    """Returns an anomaly for each finding of corruption in the event log."""
    findings = [finding for finding in run.events_of(Divergence) if finding.check != "loss"]
    if not findings:
        return []
    rollbacks = list(run.events_of(RolledBack))
    newest = RollbackHistory.of(run).course
    every = last_known_config(run).resilience.compare_every_steps

    # The run was on the course before the one that the first later rollback began.
    def course_at(moment: float) -> int:
        return min((later.branch - 1 for later in rollbacks if later.time > moment), default=newest)

    return [corruption_anomaly(finding, course_at(finding.time), every) for finding in reversed(findings)]


def _read_anomalies(folder: StoragePath) -> list[Anomaly]:
    file = folder / _ANOMALIES_FILE
    if not file.is_file():
        return []
    return as_record(_FORMAT.read(file).get("anomalies"), list[Anomaly], file)


def read_released(folder: StoragePath) -> list[str]:
    """Returns the ids of the anomalies that a person has released. Raises `InputError` if the file is damaged."""
    file = folder / _RELEASED_FILE
    if _RELEASED_FILE not in folder.names():
        return []
    return as_record(_FORMAT.read(file).get("released"), list[str], file)


def _released_ids(folder: StoragePath) -> list[str]:
    """Like `read_released`, but a damaged file releases nothing."""
    with suppress(InputError):
        return read_released(folder)
    return []
