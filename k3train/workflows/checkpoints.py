"""Verifies and exports checkpoints. Both load torch, but only after the checkpoint has been found."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from k3train.checkpoint.store.base import base_of, fingerprint_of
from k3train.checkpoint.store.catalog import Catalog, choose, folder_checkpoint, suspect_warnings
from k3train.checkpoint.store.tiers import Checkpoint, DamagedCheckpoint
from k3train.errors import InputError
from k3train.storage import locate

if TYPE_CHECKING:
    from k3train.checkpoint.export import FolderExport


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

    bases: dict[str, str | None] = {}
    for checkpoint in checkpoints:
        shards = catalog.shards_here(checkpoint) if catalog else checkpoint.folder
        if shards is None:
            name = copy_name(checkpoint.step, checkpoint.tier)
            inform(f"{name}: not read, since its shards are on other nodes. A resume checks them")
            continue
        damage = find_damage(checkpoint, shards) or _base_damage(checkpoint, bases)
        if damage is None or checkpoint.is_committed():  # A live run may have pruned it while it was being read.
            yield Verification(checkpoint.step, checkpoint.tier, damage)


def _base_damage(checkpoint: Checkpoint, known: dict[str, str | None]) -> str | None:
    """Returns what is wrong with the base that a checkpoint names, if any. `known` has the bases read so far."""
    from k3train.checkpoint.reader import CheckpointReader
    from k3train.checkpoint.weights import AdaptedWeights

    try:
        reader = CheckpointReader(checkpoint)
    except DamagedCheckpoint as error:
        return str(error)
    base = base_of(reader.state)
    if base is None:
        return None
    key = repr(base.checksums)
    if key not in known:
        known[key] = None
        try:
            AdaptedWeights(reader).verify_base()
        except InputError as error:
            known[key] = f"its own files are whole, but its base is not: {error}"
    return known[key]


def prepare_export(
    path: str, step: int | None, format: str, base: str | None, warn: Callable[[str], None]
) -> tuple[int, FolderExport]:
    """Chooses a checkpoint, by default the newest. Returns its step, and an export that is ready to be written.

    `format` is "plain", "mxfp4" or "peft". `base` is where LoRA's base has moved to.
    """
    checkpoint = choose(path, step)
    if base:
        base = str(locate(base))
        record = base_of(checkpoint.state())
        if not (record and record.path):
            raise InputError(f"--base says where LoRA's base has moved to, and {checkpoint.folder} names none")
        if fingerprint_of(base) != record.fingerprint:
            raise InputError(f"--base {base} is not a copy of {record.path}, on which the adapters were trained")
    for doubt in suspect_warnings(checkpoint):
        warn(doubt)

    from k3train.checkpoint.export import AdapterExport, Export

    export: FolderExport
    if format == "peft":
        export = AdapterExport(checkpoint, base=base)
    else:
        export = Export(checkpoint, packed=format == "mxfp4", base=base)
    for warning in export.warnings:
        warn(warning)
    return checkpoint.step, export
