"""Lists, finds, pins and prunes a run's checkpoints across its tiers, for commands such as ``k3 checkpoint``.

The tiers are ``local`` (the nodes' memory or disks), ``shared`` (the run directory) and ``remote`` (usually S3). An
*anomaly* is a loss spike, divergence or corruption. While one is open, the checkpoints that it may have affected are
*suspect*, and some from before it are kept as rollback targets.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store import retention
from k3train.checkpoint.store.base import base_of, find_base
from k3train.checkpoint.store.holds import holders
from k3train.checkpoint.store.remote import Remote, RemoteTier
from k3train.checkpoint.store.tiers import (
    LOCAL,
    MANIFEST,
    MANIFEST_FORMAT,
    PIN,
    REMOTE,
    SHARED,
    Checkpoint,
    DamagedCheckpoint,
    Tier,
    newest_state,
)
from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.config.resilience import CheckpointConfig
from k3train.errors import InputError, K3Error
from k3train.rundir.anomalies import Anomaly, open_anomalies, published_anomalies
from k3train.rundir.rollbacks import awaited_steps
from k3train.rundir.run_dir import RunDir
from k3train.storage import StoragePath, locate
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 15  # How long the remote tier gets to answer before it is left out.


class Catalog:
    """The checkpoints at `path`: a run directory, its ``checkpoint.remote``, or a ``rolled-back-N`` folder.

    The last kind has the checkpoints that a run's Nth rollback abandoned. A run's remote tier is contacted only when it
    is needed. If it has to be left out, `warn` is called with the reason.
    """

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path = path
        self._warn = warn
        self.run: RunDir | None = None
        if is_remote_folder(path):
            self._tiers: list[Tier] = [RemoteTier.published(locate(path))]
        elif re.fullmatch(r"rolled-back-\d+", locate(path).name) and (locate(path).parent / "run.json").is_file():
            self._tiers = [Tier(SHARED, locate(path))]
        else:
            self.run = RunDir.open(path)
            self._tiers = [Tier.local(self.run), Tier.shared(self.run)]
        self._has_all_tiers = self.run is None

    def config(self) -> Config:
        """Returns the run's config or, without a run directory, that of the newest checkpoint."""
        if self.run:
            return self.run.config()
        state = newest_state(self._tiers[0].committed())
        if state is None:
            raise InputError(f"{self._path} has no whole checkpoint. Give the checkpoint.remote of a run.")
        return from_dict(state["config"])

    def tiers(self) -> list[Tier]:
        """Returns all tiers, fastest first. The first call contacts the remote tier."""
        if self._has_all_tiers or self.run is None:
            return self._tiers
        if url := self.config().checkpoint.remote:
            remote = Remote(self.run, url)
            try:
                within(_ANSWER_SECONDS, remote, remote.check_owner)
                self._tiers.append(remote.tier)
            except (OSError, InputError) as error:
                self._warn(f"warning: the remote tier is left out: {error}")
        self._has_all_tiers = True
        return self._tiers

    def copies(self, step: int | None = None, *, on_nodes: bool = True) -> list[Checkpoint]:
        """Returns the committed checkpoints, oldest first, and for one step the fastest tier first.

        With `step`, it returns only those of that step, and raises `InputError` if there is none. `on_nodes` includes
        the node-local tier.
        """
        found = [c for tier in self.tiers() if on_nodes or tier.name != LOCAL for c in tier.committed()]
        if step is not None and all(checkpoint.step != step for checkpoint in found):
            steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in found})))
            hint = "" if on_nodes else " One that is only on the nodes does not count: k3 save makes one that does."
            others = f", only of {steps}" if found else ""
            raise InputError(f"{self._path} has no checkpoint of step {step}{others}.{hint}")
        return sorted((c for c in found if step in (None, c.step)), key=lambda checkpoint: checkpoint.step)

    def shards_here(self, checkpoint: Checkpoint) -> StoragePath | None:
        """Returns the folder of a checkpoint's shard files, or None if node-local ones are not all on this machine."""
        if checkpoint.tier != LOCAL:
            return checkpoint.folder
        with suppress(K3Error):
            local_dir = self.config().checkpoint.local_dir if self.run else None
            if self.run and local_dir:
                folder = Tier.on_this_node(self.run, local_dir).at(checkpoint.step).folder
                return folder if set(checkpoint.shard_names()) <= set(folder.names()) else None
        return None

    def anomalies(self) -> list[Anomaly]:
        """Returns the open anomalies."""
        if self.run:
            return open_anomalies(self.run)
        return published_anomalies(locate(self._path)) if self._tiers[0].name == REMOTE else []

    def anomalies_holding(self, step: int) -> list[Anomaly]:
        """Returns the open anomalies for which `step` is a rollback target, in any tier."""
        return self._anomalies_by_target(self.anomalies()).get(step, [])

    def _anomalies_by_target(self, anomalies: list[Anomaly]) -> dict[int, list[Anomaly]]:
        """Maps each rollback target in the shared or remote tier to the anomalies that keep it."""
        found: dict[int, list[Anomaly]] = {}
        tiers = [tier for tier in self.tiers() if tier.name != LOCAL] if anomalies else []
        saved = [[checkpoint.step for checkpoint in tier.committed()] for tier in tiers]
        for anomaly in anomalies:
            for step in {step for steps in saved for step in anomaly.rollback_targets(steps)}:
                found.setdefault(step, []).append(anomaly)
        return found

    def rows(self) -> list[dict[str, Any]]:
        """Returns a row for each step: its tiers, what keeps it, and whether it is suspect. No shard file is read.

        ``held_for`` lists the other runs that need the checkpoint. ``way_back_from`` lists the steps of the anomalies
        for which it is a rollback target.
        """
        rows: dict[int, dict[str, Any]] = {}
        anomalies = self.anomalies()
        by_target = self._anomalies_by_target(anomalies)
        for checkpoint in self.copies():
            step = checkpoint.step
            if step not in rows:
                rows[step] = {"step": step, "tiers": [], "pinned": False, "milestone": False, "held_for": []}
                rows[step]["way_back_from"] = [anomaly.step for anomaly in by_target.get(step, [])]
                rows[step]["suspect"] = any(step > anomaly.sound_step for anomaly in anomalies)
            row = rows[step]
            if row["tiers"] in ([], [LOCAL]):  # The summary is of the fastest tier that outlasts the job, if any.
                row |= checkpoint.summary()
            row["tiers"].append(checkpoint.tier)
            row["pinned"] |= checkpoint.is_pinned()
            row["milestone"] |= checkpoint.is_milestone()
            row["held_for"] += holders(checkpoint)
        return list(rows.values())

    def base(self) -> dict[str, str | None] | None:
        """Returns the ``path`` of LoRA's base and any ``problem`` with it, or None for a run without LoRA."""
        for checkpoint in reversed(self.copies()):
            with suppress(DamagedCheckpoint, InputError, OSError):
                state = checkpoint.state()
                if (base := base_of(state)) is None:
                    return None
                try:
                    return {"path": find_base(checkpoint, state), "problem": None}
                except InputError as error:
                    return {"path": base.path, "problem": str(error)}
        return None

    def newest_step(self) -> int:
        """Returns the newest step in the shared or remote tier. Raises `InputError` if there is none."""
        durable = self.copies(on_nodes=False)
        if not durable:
            raise InputError(f"{self._path} has no checkpoint yet")
        return durable[-1].step

    def nearest(self, step: int | None) -> Checkpoint:
        """Returns the shared or remote checkpoint of `step`, or the newest.

        The remote tier is contacted only if the run directory has none.
        """
        near = [c for tier in self._tiers if tier.name != LOCAL for c in tier.committed() if step in (None, c.step)]
        if near:
            return near[-1]
        return self.copies(self.newest_step() if step is None else step, on_nodes=False)[0]

    def pin(self, step: int, pinned: bool) -> list[str]:
        """Pins or unpins a step in the shared and remote tiers, and returns the names of those that have it."""
        copies = self.copies(step, on_nodes=False)
        for checkpoint in copies:
            marker = checkpoint.folder / PIN
            if pinned:
                marker.write_bytes(b"")
            else:
                marker.remove()
        held = [checkpoint.tier for checkpoint in copies if checkpoint.is_committed()]
        if not held:
            raise InputError(f"the checkpoint of step {step} was pruned just now")
        return held

    def prune(self, settings: CheckpointConfig, *, dry_run: bool) -> list[Checkpoint]:
        """Prunes the shared and remote tiers, and returns what is removed. A pin or milestone in one counts in both.

        If anything cannot be deleted, it deletes the rest and then raises.
        """
        spared = {c.step for c in self.copies(on_nodes=False) if c.is_pinned() or c.is_milestone()}
        spared.update(awaited_steps(self.run) if self.run else ())
        anomalies = self.anomalies()
        tiers = [tier for tier in self.tiers() if tier.name != LOCAL]
        if dry_run:
            return [c for tier in tiers for c in retention.prunable(tier, settings, anomalies, spared)]
        results = [retention.prune(tier, settings, anomalies, spared) for tier in tiers]
        removed = [checkpoint for result in results for checkpoint in result.removed]
        if failures := [failure for result in results for failure in result.failures]:
            done = ", ".join(f"step {checkpoint.step} ({checkpoint.tier})" for checkpoint in removed)
            error_class = InputError if any(result.was_denied for result in results) else K3Error
            raise error_class(
                "\n".join([*failures, f"Only these were freed: {done}" if done else "Nothing was freed."])
            )
        return removed


def is_remote_folder(path: str) -> bool:
    """Returns whether `path` is a ``checkpoint.remote``, or a backup laid out like one, and not a run directory."""
    if path.startswith("s3://"):
        return True
    names = locate(path).names()
    return "owner.json" in names or ("checkpoints" in names and "run.json" not in names)


def suspect_warnings(checkpoint: Checkpoint) -> list[str]:
    """Returns a warning for each open anomaly that may have affected a checkpoint.

    A checkpoint that is no longer in its run or remote folder is judged by the anomalies that were open when it was
    saved.
    """
    root = checkpoint.folder.parent.parent
    is_current = checkpoint.folder.parent.name.startswith("checkpoints")
    if is_current and (root / "run.json").is_file():
        anomalies = open_anomalies(RunDir(root.path))
    elif is_current and (root / "owner.json").is_file():
        anomalies = published_anomalies(root)
    else:
        anomalies = [Anomaly(**entry) for entry in checkpoint.state().get("anomalies", [])]
    return [
        f"the checkpoint of step {checkpoint.step} is suspect: {anomaly.reason.rstrip('.')}. "
        f"The run was sound up to step {max(anomaly.sound_step, 0)}."
        for anomaly in anomalies
        if checkpoint.step > anomaly.sound_step
    ]


def folder_checkpoint(path: str) -> Checkpoint | None:
    """Returns the checkpoint whose own folder is `path`, even if that was copied out of its run. None if it is not."""
    file = locate(path) / MANIFEST
    manifest = file.read_json() if file.is_file() else {}
    if manifest.get("format") == MANIFEST_FORMAT.name:
        return Checkpoint(file.parent, manifest.get("step", 0))
    return None


def choose(path: str, step: int | None) -> Checkpoint:
    """Returns the checkpoint that a command's arguments name.

    `path` is one checkpoint's folder, or a run or remote folder. Of the latter, it takes `step` or else the newest.
    """
    return folder_checkpoint(path) or Catalog(path, lambda _: None).nearest(step)
