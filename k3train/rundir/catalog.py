"""A run's checkpoints across its tiers, for commands."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.config.resilience import CheckpointConfig
from k3train.errors import InputError, K3Error
from k3train.rundir import retention
from k3train.rundir.branches import awaited_steps
from k3train.rundir.checkpoints import FORMAT, LOCAL, MANIFEST, PIN, SHARED, Checkpoint, Tier, newest_state
from k3train.rundir.layout import RunDir
from k3train.rundir.remote import Remote, RemoteTier
from k3train.storage import Location, locate
from k3train.storage.deadline import within

_ANSWER_SECONDS = 15


class Catalog:
    """Of a run, its ``checkpoint.remote`` or a ``rolled-back-N``. `warn` hears of a remote tier that is left out."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        self._path, self._warn, self._run = path, warn, None
        if path.startswith("s3://") or (locate(path) / "owner.json").is_file():
            self._tiers: list[Tier] = [RemoteTier.published(locate(path))]
        elif re.fullmatch(r"rolled-back-\d+", locate(path).name) and (locate(path).parent / "run.json").is_file():
            self._tiers = [Tier(SHARED, locate(path))]
        else:
            self._run = RunDir.open(path)
            self._tiers = [Tier.local(self._run), Tier.shared(self._run)]
        self._complete = self._run is None

    def config(self) -> Config:
        if self._run:
            return self._run.config()
        if (state := newest_state(self._tiers[0].committed())) is None:
            raise InputError(f"{self._path} has no whole checkpoint. Give the checkpoint.remote of a run.")
        return from_dict(state["config"])

    def tiers(self) -> list[Tier]:
        """Fastest first."""
        if not self._complete and self._run and (url := self.config().checkpoint.remote):
            remote = Remote(self._run, url)
            try:
                within(_ANSWER_SECONDS, remote, remote.check_not_foreign)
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

    def shards_here(self, checkpoint: Checkpoint) -> Location | None:
        """The folder of its shards. For the local tier, only if this machine holds them all."""
        if checkpoint.tier != LOCAL:
            return checkpoint.folder
        with suppress(K3Error):
            if self._run and (local_dir := self.config().checkpoint.local_dir):
                folder = Tier.on_this_node(self._run, local_dir).at(checkpoint.step).folder
                return folder if set(checkpoint.shard_names()) <= set(folder.names()) else None
        return None

    def rows(self) -> list[dict[str, Any]]:
        """One for each step, from the manifests alone."""
        rows: dict[int, dict[str, Any]] = {}
        for checkpoint in self.copies():
            row = rows.setdefault(checkpoint.step, {"step": checkpoint.step, "tiers": [], "pinned": False})
            if row["tiers"] in ([], [LOCAL]):
                row |= checkpoint.summary()
            row["tiers"].append(checkpoint.tier)
            row["pinned"] |= checkpoint.is_pinned()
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
        """A pin in one tier holds in all."""
        pinned = {checkpoint.step for checkpoint in self.copies(on_nodes=False) if checkpoint.is_pinned()}
        pinned.update(awaited_steps(self._run) if self._run else ())
        act = retention.surplus if dry_run else retention.prune
        return [c for tier in self.tiers() if tier.name != LOCAL for c in act(tier, settings, pinned)]


def folder_checkpoint(path: str) -> Checkpoint | None:
    """The checkpoint whose own folder `path` is, even if that was copied out of its run."""
    file = locate(path) / MANIFEST
    if file.is_file() and (manifest := file.read_json()).get("format") == FORMAT:
        return Checkpoint(file.parent, manifest.get("step", 0))
    return None


def choose(path: str, step: int | None) -> Checkpoint:
    """Of a run or its remote tier, the newest checkpoint or that of `step`; or the one whose folder `path` is."""
    return folder_checkpoint(path) or Catalog(path, lambda _: None).nearest(step)
