"""A run's checkpoints across its tiers, for commands."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store import retention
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

_ANSWER_SECONDS = 15


class Catalog:
    """Of a run, its ``checkpoint.remote`` or a ``rolled-back-N``. `warn` hears of a remote tier that is left out."""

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
        self._complete = self.run is None

    def config(self) -> Config:
        if self.run:
            return self.run.config()
        if (state := newest_state(self._tiers[0].committed())) is None:
            raise InputError(f"{self._path} has no whole checkpoint. Give the checkpoint.remote of a run.")
        return from_dict(state["config"])

    def tiers(self) -> list[Tier]:
        """Fastest first."""
        if not self._complete and self.run and (url := self.config().checkpoint.remote):
            remote = Remote(self.run, url)
            try:
                within(_ANSWER_SECONDS, remote, remote.check_owner)
                self._tiers.append(remote.tier)
            except (OSError, InputError) as error:
                self._warn(f"warning: the remote tier is left out: {error}")
        self._complete = True
        return self._tiers

    def copies(self, step: int | None = None, *, on_nodes: bool = True) -> list[Checkpoint]:
        """Oldest first, and of one step the fastest first. Those of `step` must exist."""
        found = [c for tier in self.tiers() if on_nodes or tier.name != LOCAL for c in tier.committed()]
        if step is not None and all(checkpoint.step != step for checkpoint in found):
            steps = ", ".join(map(str, sorted({checkpoint.step for checkpoint in found})))
            hint = "" if on_nodes else " One that is only on the nodes does not count: k3 save makes one that does."
            raise InputError(
                f"{self._path} has no checkpoint of step {step}" + ((found and f", only of {steps}.") or ".") + hint
            )
        return sorted((c for c in found if step in (None, c.step)), key=lambda checkpoint: checkpoint.step)

    def shards_here(self, checkpoint: Checkpoint) -> StoragePath | None:
        """The folder of its shards. For the local tier, only if this machine holds them all."""
        if checkpoint.tier != LOCAL:
            return checkpoint.folder
        with suppress(K3Error):
            if self.run and (local_dir := self.config().checkpoint.local_dir):
                folder = Tier.on_this_node(self.run, local_dir).at(checkpoint.step).folder
                return folder if set(checkpoint.shard_names()) <= set(folder.names()) else None
        return None

    def anomalies(self) -> list[Anomaly]:
        """Those that are open."""
        if self.run:
            return open_anomalies(self.run)
        return published_anomalies(locate(self._path)) if self._tiers[0].name == REMOTE else []

    def anomalies_holding(self, step: int) -> list[Anomaly]:
        """The open anomalies for which `step` is the way back, in any tier."""
        return self._ways_back(self.anomalies()).get(step, [])

    def _ways_back(self, anomalies: list[Anomaly]) -> dict[int, list[Anomaly]]:
        found: dict[int, list[Anomaly]] = {}
        tiers = [tier for tier in self.tiers() if tier.name != LOCAL] if anomalies else []
        saved = [[checkpoint.step for checkpoint in tier.committed()] for tier in tiers]
        for anomaly in anomalies:
            for step in {step for steps in saved for step in anomaly.way_back(steps)}:
                found.setdefault(step, []).append(anomaly)
        return found

    def rows(self) -> list[dict[str, Any]]:
        """One for each step, with what keeps it and whether an anomaly casts doubt on it. No shard is read."""
        rows: dict[int, dict[str, Any]] = {}
        anomalies = self.anomalies()
        ways_back = self._ways_back(anomalies)
        for checkpoint in self.copies():
            step = checkpoint.step
            if step not in rows:
                rows[step] = {"step": step, "tiers": [], "pinned": False, "milestone": False, "held_for": []}
                rows[step]["way_back_from"] = [anomaly.step for anomaly in ways_back.get(step, [])]
                rows[step]["suspect"] = any(step > anomaly.sound_step for anomaly in anomalies)
            row = rows[step]
            if row["tiers"] in ([], [LOCAL]):
                row |= checkpoint.summary()
            row["tiers"].append(checkpoint.tier)
            row["pinned"] |= checkpoint.is_pinned()
            row["milestone"] |= checkpoint.is_milestone()
            row["held_for"] += holders(checkpoint)
        return list(rows.values())

    def newest_step(self) -> int:
        if not (durable := self.copies(on_nodes=False)):
            raise InputError(f"{self._path} has no checkpoint yet")
        return durable[-1].step

    def nearest(self, step: int | None) -> Checkpoint:
        """S3 is asked only if the run directory has no answer."""
        near = [c for tier in self._tiers if tier.name != LOCAL for c in tier.committed() if step in (None, c.step)]
        return near[-1] if near else self.copies(self.newest_step() if step is None else step, on_nodes=False)[0]

    def pin(self, step: int, pinned: bool) -> list[str]:
        """Gives the tiers that hold the step."""
        copies = self.copies(step, on_nodes=False)
        for checkpoint in copies:
            marker = checkpoint.folder / PIN
            marker.write_bytes(b"") if pinned else marker.remove()
        if not (held := [checkpoint.tier for checkpoint in copies if checkpoint.is_committed()]):
            raise InputError(f"the checkpoint of step {step} was pruned just now")
        return held

    def prune(self, settings: CheckpointConfig, *, dry_run: bool) -> list[Checkpoint]:
        """A pin or a milestone in one tier holds in all."""
        spared = {c.step for c in self.copies(on_nodes=False) if c.is_pinned() or c.is_milestone()}
        spared.update(awaited_steps(self.run) if self.run else ())
        anomalies = self.anomalies()
        act = retention.surplus if dry_run else retention.prune
        return [c for tier in self.tiers() if tier.name != LOCAL for c in act(tier, settings, anomalies, spared)]


def is_remote_folder(path: str) -> bool:
    """Whether `path` is a ``checkpoint.remote``, or a backup laid out like one, and not a run directory."""
    if path.startswith("s3://"):
        return True
    names = locate(path).names()
    return "owner.json" in names or ("checkpoints" in names and "run.json" not in names)


def doubts_about(checkpoint: Checkpoint) -> list[str]:
    """A warning for each open anomaly that may have reached a checkpoint.

    One that is no longer in its run or remote folder is judged by what was open when it was saved.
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
    """The checkpoint whose own folder `path` is, even if that was copied out of its run."""
    file = locate(path) / MANIFEST
    if file.is_file() and (manifest := file.read_json()).get("format") == MANIFEST_FORMAT.name:
        return Checkpoint(file.parent, manifest.get("step", 0))
    return None


def choose(path: str, step: int | None) -> Checkpoint:
    """Of a run or its remote tier, the newest checkpoint or that of `step`; or the one whose folder `path` is."""
    return folder_checkpoint(path) or Catalog(path, lambda _: None).nearest(step)
