"""Which checkpoints a tier keeps, and taking the others away so that no one sees half of one."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from k3train.checkpoint.store.tiers import HOLDS, MANIFEST, MILESTONE, PIN, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config.resilience import CheckpointConfig
from k3train.rundir.anomalies import Anomaly, held_steps
from k3train.storage import LocalPath

_TRASH = ".trash-"


def milestones(steps: Sequence[int], every: int | None) -> set[int]:
    """The first step at or after each multiple of `every`, so that a save that came late still counts."""
    return (
        set({step // every: step for step in sorted(steps, reverse=True) if step >= every}.values()) if every else set()
    )


def milestone_steps(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig) -> set[int]:
    """The milestones by these settings, and those that were milestones by earlier ones."""
    steps = [checkpoint.step for checkpoint in checkpoints]
    found = milestones(steps, settings.keep_every_steps)
    for checkpoint in checkpoints:
        if checkpoint.step not in found and (
            checkpoint.is_milestone() or checkpoint.step in milestones(steps, _interval_when_saved(checkpoint))
        ):
            found.add(checkpoint.step)
    return found


def _interval_when_saved(checkpoint: Checkpoint) -> int | None:
    """Its own ``keep_every_steps``, for a checkpoint that no pruning has marked yet."""
    try:
        return checkpoint.state()["config"]["checkpoint"]["keep_every_steps"]
    except (DamagedCheckpoint, FileNotFoundError, KeyError):
        return None


def lasting(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig, anomalies: Sequence[Anomaly]) -> set[int]:
    """The steps that no newer checkpoint displaces: milestones, pins, and the way back to before each anomaly."""
    pinned = {checkpoint.step for checkpoint in checkpoints if checkpoint.is_pinned()}
    return milestone_steps(checkpoints, settings) | pinned | _way_back(checkpoints, anomalies)


def _way_back(checkpoints: Sequence[Checkpoint], anomalies: Sequence[Anomaly]) -> set[int]:
    """A checkpoint that lacks a file is no way back, so the one before it is held."""
    by_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
    while damaged := [step for step in held_steps(anomalies, by_step) if not by_step[step].has_all_files()]:
        for step in damaged:
            del by_step[step]
    return held_steps(anomalies, by_step)


def surplus(
    tier: Tier, settings: CheckpointConfig, anomalies: Sequence[Anomaly], spared: Collection[int] = ()
) -> list[Checkpoint]:
    """What pruning would remove.

    A checkpoint stays until `keep` newer ones have all their files. That holds too for one that seems to lack some,
    since a listing can be stale. A later folder may be a save under way.
    """
    everything = tier.folders()
    committed = [checkpoint for checkpoint in everything if checkpoint.is_committed()]
    whole = list(islice((c.step for c in reversed(committed) if c.has_all_files()), settings.keep))
    if not whole:
        return []
    recent = [c.step for c in committed if len(whole) < settings.keep or c.step >= whole[-1]]
    kept = {*recent, *spared, *lasting(committed, settings, anomalies)}
    if settings.remote and tier.name == SHARED:
        kept |= {checkpoint.step for checkpoint in committed if checkpoint.is_uploading()}
    displaced = [c for c in everything if c.step < whole[0] and c.step not in kept]
    return [checkpoint for checkpoint in displaced if not (checkpoint.is_held() and checkpoint.is_committed())]


def prune(
    tier: Tier, settings: CheckpointConfig, anomalies: Sequence[Anomaly], spared: Collection[int] = ()
) -> list[Checkpoint]:
    """Removes the surplus, and gives what it removed."""
    if tier.name == SHARED:  # Uploads come out of order, so the remote tier gets its marks from this one.
        _mark_milestones(tier.committed(), settings)
    removed = [checkpoint for checkpoint in surplus(tier, settings, anomalies, spared) if discard(checkpoint)]
    empty_trash(tier)
    return removed


def _mark_milestones(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig) -> None:
    steps = milestone_steps(checkpoints, settings)
    for checkpoint in checkpoints:
        if checkpoint.step in steps and not checkpoint.is_milestone():
            with suppress(OSError):  # On a full disk, pruning is what makes room.
                Path(checkpoint.folder.path, MILESTONE).touch()


def discard(checkpoint: Checkpoint) -> bool:
    """Takes a checkpoint away, and gives whether it did.

    On a file system this is a rename, and `empty_trash` does the slow part. A pin or a hold that came meanwhile
    undoes it.
    """
    folder = checkpoint.folder
    if not isinstance(folder, LocalPath):
        (folder / MANIFEST).remove()
        folder.remove_tree()
        return True
    trash = Path(folder).with_name(f"{_TRASH}{uuid.uuid4().hex}")
    with suppress(FileNotFoundError):
        os.rename(folder, trash)
    is_wanted = (trash / PIN).exists() or any(trash.glob(f"{HOLDS}/*"))
    if is_wanted and (trash / MANIFEST).exists():
        os.rename(trash, folder)
        return False
    return True


def empty_trash(tier: Tier) -> None:
    if isinstance(tier.root, LocalPath):
        for folder in Path(tier.root).glob(f"{_TRASH}*"):
            shutil.rmtree(folder, ignore_errors=True)


def set_aside(checkpoint: Checkpoint, attempt: int) -> None:
    """A damaged checkpoint is kept for whoever wants to look, where it cannot pass for a good one."""
    folder = checkpoint.folder
    if isinstance(folder, LocalPath):
        os.rename(folder, Path(folder).with_name(f"damaged-{checkpoint.step:08d}-attempt-{attempt}"))
    else:
        (folder / MANIFEST).remove()
