"""Verifies and exports checkpoints. Both load torch, but only after the checkpoint has been found."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from k3train.checkpoint.store.catalog import Catalog, choose, folder_checkpoint, suspect_warnings
from k3train.errors import InputError

if TYPE_CHECKING:
    from k3train.checkpoint.export import Export


@dataclass(frozen=True)
class Verification:
    """The result of reading one copy of a checkpoint. The fields are the keys of ``k3 checkpoint verify --json``."""

    step: int
    tier: str  # Where the copy is stored, such as "shared" (the run directory) or "remote".
    damage: str | None  # What is wrong with it, or None if it is intact.


def copy_name(step: int, tier: str) -> str:
    """Names one copy of a checkpoint, such as ``step 10`` or ``step 10 (remote)``."""
    return f"step {step}" if tier == "shared" else f"step {step} ({tier})"


def verify_checkpoints(path: str, step: int | None, inform: Callable[[str], None]) -> Iterator[Verification]:
    """Reads every byte of each copy that this machine can see, and yields each result as soon as it is known.

    `path` is a run, a remote folder, or the folder of one checkpoint. Without `step`, all steps are read.
    """
    catalog = None
    if single := folder_checkpoint(path):
        checkpoints = [single]
    else:
        catalog = Catalog(path, inform)
        checkpoints = catalog.copies(step)
    if not checkpoints:
        raise InputError(f"{path} has no checkpoint yet")

    from k3train.checkpoint.reader import find_damage

    for checkpoint in checkpoints:
        shards = catalog.shards_here(checkpoint) if catalog else checkpoint.folder
        if shards is None:
            name = copy_name(checkpoint.step, checkpoint.tier)
            inform(f"{name}: not read, since its shards are on other nodes. A resume checks them")
            continue
        damage = find_damage(checkpoint, shards)
        if damage is None or checkpoint.is_committed():  # A live run may have pruned it while it was being read.
            yield Verification(checkpoint.step, checkpoint.tier, damage)


def prepare_export(path: str, step: int | None, warn: Callable[[str], None], *, mxfp4: bool) -> tuple[int, Export]:
    """Chooses a checkpoint, by default the newest. Returns its step, and an export that is ready to be written."""
    checkpoint = choose(path, step)
    for doubt in suspect_warnings(checkpoint):
        warn(doubt)

    from k3train.checkpoint.export import Export

    export = Export(checkpoint, packed=mxfp4)
    for warning in export.warnings:
        warn(warning)
    return checkpoint.step, export
