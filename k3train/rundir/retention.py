"""Which checkpoints a tier keeps, and taking the others away so that no one sees half of one."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from k3train.config.resilience import CheckpointConfig
from k3train.rundir.checkpoints import MANIFEST, PIN, Checkpoint, Tier
from k3train.storage import LocalLocation

_TRASH = ".trash-"


def milestones(steps: Sequence[int], every: int | None) -> set[int]:
    """The first step at or after each multiple of `every`, so that a save that came late still counts."""
    return (
        set({step // every: step for step in sorted(steps, reverse=True) if step >= every}.values()) if every else set()
    )


def lasting(checkpoints: Sequence[Checkpoint], settings: CheckpointConfig) -> set[int]:
    """The steps that no newer checkpoint displaces."""
    steps = [checkpoint.step for checkpoint in checkpoints]
    return milestones(steps, settings.keep_every_steps) | {c.step for c in checkpoints if c.is_pinned()}


def surplus(tier: Tier, settings: CheckpointConfig, spared: Collection[int] = ()) -> list[Checkpoint]:
    """Only a checkpoint with all of its files displaces another. A later folder may be a save under way."""
    everything = tier.folders()
    committed = [checkpoint for checkpoint in everything if checkpoint.is_committed()]
    newest: list[int] = []
    for checkpoint in reversed(committed):
        if len(newest) < settings.keep and checkpoint.has_all_files():
            newest.append(checkpoint.step)
    kept = {*newest, *spared, *lasting(committed, settings)}
    return [c for c in everything if newest and c.step < newest[0] and c.step not in kept]


def prune(tier: Tier, settings: CheckpointConfig, spared: Collection[int] = ()) -> list[Checkpoint]:
    """Gives what it removed."""
    removed = [checkpoint for checkpoint in surplus(tier, settings, spared) if discard(checkpoint)]
    empty_trash(tier)
    return removed


def discard(checkpoint: Checkpoint) -> bool:
    """On a file system this is a rename, and `empty_trash` does the slow part. A pin that came meanwhile undoes it."""
    folder = checkpoint.folder
    if not isinstance(folder, LocalLocation):
        (folder / MANIFEST).remove()
        folder.remove_tree()
        return True
    trash = Path(folder).with_name(f"{_TRASH}{uuid.uuid4().hex}")
    with suppress(FileNotFoundError):
        os.rename(folder, trash)
    if (trash / PIN).exists() and (trash / MANIFEST).exists():
        os.rename(trash, folder)
        return False
    return True


def empty_trash(tier: Tier) -> None:
    if isinstance(tier.root, LocalLocation):
        for folder in Path(tier.root).glob(f"{_TRASH}*"):
            shutil.rmtree(folder, ignore_errors=True)


def set_aside(checkpoint: Checkpoint, attempt: int) -> None:
    """A damaged checkpoint is kept for whoever wants to look, where it cannot pass for a good one."""
    folder = checkpoint.folder
    if isinstance(folder, LocalLocation):
        os.rename(folder, Path(folder).with_name(f"damaged-{checkpoint.step:08d}-attempt-{attempt}"))
    else:
        (folder / MANIFEST).remove()
