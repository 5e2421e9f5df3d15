"""Retention: which checkpoints a tier keeps, and how the others are removed so that no reader sees half of one.

A tier keeps its newest ``checkpoint.keep`` checkpoints, and also: the *milestones*, one for each ``keep_every_steps``;
those that a person has *pinned*; the rollback targets of each open *anomaly* (a loss spike, divergence or corruption);
those that another run *holds* because it reads them; and any that is being uploaded.
"""

from __future__ import annotations

import errno
import os
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from types import TracebackType

from k3train.checkpoint.store.tiers import HOLDS, MANIFEST, MILESTONE, PIN, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config.resilience import CheckpointConfig
from k3train.rundir.anomalies import Anomaly, held_steps
from k3train.rundir.group import advice_for_refusal
from k3train.storage import LocalPath

_TRASH = ".trash-"


@dataclass
class Pruned:
    """The checkpoints whose space a pruning has freed, and a message for each thing that it could not delete."""

    removed: list[Checkpoint] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    was_denied: bool = False  # Whether this user lacked the permission for a checkpoint.


def milestones(steps: Sequence[int], every: int | None) -> set[int]:
    """Returns the first of `steps` at or after each multiple of `every`, so that a save that came late still counts."""
    if not every:
        return set()
    first_in_interval: dict[int, int] = {}
    for step in sorted(steps):
        if step >= every:
            first_in_interval.setdefault(step // every, step)
    return set(first_in_interval.values())


def milestone_steps(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig) -> set[int]:
    """Returns the steps that are milestones under these settings, or were under earlier ones."""
    steps = [checkpoint.step for checkpoint in checkpoints]
    found = milestones(steps, settings.keep_every_steps)
    for checkpoint in checkpoints:
        if checkpoint.step in found:
            continue
        if checkpoint.is_milestone() or checkpoint.step in milestones(steps, _interval_when_saved(checkpoint)):
            found.add(checkpoint.step)
    return found


def _interval_when_saved(checkpoint: Checkpoint) -> int | None:
    """Returns the ``keep_every_steps`` in the config that a checkpoint was saved with.

    It identifies a milestone of earlier settings that no pruning has yet given its marker file.
    """
    try:
        return checkpoint.state()["config"]["checkpoint"]["keep_every_steps"]
    except (DamagedCheckpoint, FileNotFoundError, KeyError):
        return None


def permanent_steps(
    checkpoints: Sequence[Checkpoint], settings: CheckpointConfig, anomalies: Sequence[Anomaly]
) -> set[int]:
    """Returns the steps that no newer checkpoint displaces: milestones, pins, and each anomaly's rollback targets."""
    pinned = {checkpoint.step for checkpoint in checkpoints if checkpoint.is_pinned()}
    return milestone_steps(checkpoints, settings) | pinned | _rollback_targets(checkpoints, anomalies)


def _rollback_targets(checkpoints: Sequence[Checkpoint], anomalies: Sequence[Anomaly]) -> set[int]:
    """Returns the anomalies' rollback targets. One that lacks a file is useless, so the next best takes its place."""
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    while damaged := [step for step in held_steps(anomalies, by_step) if not by_step[step].has_all_files()]:
        for step in damaged:
            del by_step[step]
    return held_steps(anomalies, by_step)


def prunable(
    tier: Tier, settings: CheckpointConfig, anomalies: Sequence[Anomaly], spared: Collection[int] = ()
) -> list[Checkpoint]:
    """Returns the checkpoints that `prune` would remove. The steps in `spared` are kept as well as the usual ones.

    A checkpoint stays until `keep` newer ones have all their files. That holds even for one that seems to lack some,
    since a listing can be stale. A folder after the newest complete one stays too: it may be a save in progress.
    """
    everything = tier.folders()
    committed = [checkpoint for checkpoint in everything if checkpoint.is_committed()]
    newest_first = (checkpoint.step for checkpoint in reversed(committed) if checkpoint.has_all_files())
    complete = list(islice(newest_first, settings.keep))
    if not complete:
        return []
    # `complete` is newest first: [0] is the newest complete step, and [-1] the oldest of the `keep` newest.
    recent = [
        checkpoint.step for checkpoint in committed if len(complete) < settings.keep or checkpoint.step >= complete[-1]
    ]
    kept = {*recent, *spared, *permanent_steps(committed, settings, anomalies)}
    if settings.remote and tier.name == SHARED:
        kept |= {checkpoint.step for checkpoint in committed if checkpoint.is_uploading()}
    displaced = [
        checkpoint for checkpoint in everything if checkpoint.step < complete[0] and checkpoint.step not in kept
    ]
    return [checkpoint for checkpoint in displaced if not (checkpoint.is_held() and checkpoint.is_committed())]


def prune(tier: Tier, settings: CheckpointConfig, anomalies: Sequence[Anomaly], spared: Collection[int] = ()) -> Pruned:
    """Removes the checkpoints that retention does not keep."""
    if tier.name == SHARED:  # Uploads come out of order, so the remote tier copies its markers from this one.
        _mark_milestones(tier.committed(), settings)
    return delete(tier, prunable(tier, settings, anomalies, spared))


def delete(tier: Tier, checkpoints: Sequence[Checkpoint]) -> Pruned:
    """Deletes these checkpoints of a tier, and whatever earlier deletions have left. One failure stops no other."""
    discarded = []
    failures = []
    was_denied = False
    for checkpoint in checkpoints:
        try:
            if isinstance(checkpoint.folder, LocalPath):  # One that cannot be emptied stays a checkpoint.
                checkpoint.folder.check_writable()
            if discard(checkpoint):
                discarded.append(checkpoint)
        except OSError as error:
            failures.append(describe_failure(checkpoint.folder, error))
            was_denied |= isinstance(error, PermissionError)
    left = empty_trash(tier)
    removed = [each for each in discarded if not any(name.startswith(_trash_prefix(each)) for name in left)]
    return Pruned(removed, [*failures, *left.values()], was_denied)


def describe_failure(folder: object, error: OSError) -> str:
    """Returns the message for a folder that could not be deleted."""
    advice = advice_for_refusal(str(folder)) if error.errno in (errno.EACCES, errno.EPERM) else ""
    return f"{folder} could not be deleted, and still takes its space: {error.strerror or error}.{advice}"


def _mark_milestones(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig) -> None:
    """Puts a marker in each milestone's folder, so that a later change of the settings does not unmake it."""
    steps = milestone_steps(checkpoints, settings)
    for checkpoint in checkpoints:
        if checkpoint.step in steps and not checkpoint.is_milestone():
            with suppress(OSError):  # On a full disk, pruning is what makes room.
                Path(checkpoint.folder.path, MILESTONE).touch()


def discard(checkpoint: Checkpoint) -> bool:
    """Removes a checkpoint, and returns whether it did.

    On a file system this is a rename, and `empty_trash` does the slow part. It is undone if a pin or a hold has
    appeared meanwhile. In S3 the manifest is deleted first.
    """
    folder = checkpoint.folder
    if not isinstance(folder, LocalPath):
        (folder / MANIFEST).remove()
        folder.remove_tree()
        return True
    trash = Path(folder).with_name(_trash_prefix(checkpoint) + uuid.uuid4().hex)
    with suppress(FileNotFoundError):
        os.rename(folder, trash)
    is_wanted = (trash / PIN).exists() or any(trash.glob(f"{HOLDS}/*"))
    if is_wanted and (trash / MANIFEST).exists():
        os.rename(trash, folder)
        return False
    return True


def _trash_prefix(checkpoint: Checkpoint) -> str:
    return f"{_TRASH}{checkpoint.folder.name}-"


def empty_trash(tier: Tier) -> dict[str, str]:
    """Deletes the folders that `discard` has renamed. Returns a message for each that is left, by its name."""
    left = {}
    if isinstance(tier.root, LocalPath):
        for folder in Path(tier.root).glob(f"{_TRASH}*"):
            if error := remove_folder(folder):
                left[folder.name] = describe_failure(folder, error)
    return left


def remove_folder(folder: Path) -> OSError | None:
    """Deletes as much of a folder as it can, and returns the first error. Another process may be deleting it too."""
    errors: list[OSError] = []

    def note(function: object, path: str, raised: tuple[type[BaseException], BaseException, TracebackType]) -> None:
        error = raised[1]
        if isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
            errors.append(error)

    shutil.rmtree(folder, onerror=note)
    return errors[0] if errors and os.path.lexists(folder) else None


def set_aside(checkpoint: Checkpoint, attempt: int) -> None:
    """Keeps a damaged checkpoint for inspection, renamed or without its manifest so that it cannot pass for good."""
    folder = checkpoint.folder
    if isinstance(folder, LocalPath):
        os.rename(folder, Path(folder).with_name(f"damaged-{checkpoint.step:08d}-attempt-{attempt}"))
    else:
        (folder / MANIFEST).remove()
