"""`BranchPoint`: the parent's checkpoint, and all else of the parent that a branch takes over. It only reads."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from k3train.checkpoint.store.catalog import Catalog
from k3train.checkpoint.store.pretrained import damaged_checkpoint_error
from k3train.checkpoint.store.tiers import FOLDER_NAME, LOCAL, SHARED, Checkpoint, DamagedCheckpoint, Tier
from k3train.config.loader import from_dict
from k3train.config.private_file import read_private
from k3train.config.serialize import as_dict
from k3train.errors import InputError, some
from k3train.rundir import RunDir
from k3train.rundir.events import Ready
from k3train.rundir.jobs import last_job
from k3train.rundir.lease import attempt_folder
from k3train.rundir.parent import check_finished
from k3train.rundir.rollbacks import RollbackHistory, current_metrics_record
from k3train.storage import StoragePath, locate
from k3train.storage.records import UNREADABLE


class BranchPoint:
    """A checkpoint to branch from, in the run directory, ``checkpoint.remote`` or ``rolled-back-N`` folder at `path`.

    Without `step` it is the newest that outlasts the job. `config` is the one with which the parent made the next
    step, or will make it. `attempt` is the start of the parent that made it, if there is one.
    """

    def __init__(self, path: str, step: int | None, inform: Callable[[str], None]) -> None:
        self._check_names_run(path)
        self.catalog = Catalog(path, inform)
        folder = locate(path)
        is_rolled_back = self.catalog.run is None and self.catalog.tiers()[0].name == SHARED
        self.root = folder.parent if is_rolled_back else folder  # The run directory, or else the remote folder.
        self.run = RunDir.open(self.root.path) if is_rolled_back else self.catalog.run
        if self.run:
            check_finished(self.run)
        self.checkpoint, self.shards = self._choose(path, step)
        self.step = self.checkpoint.step
        try:
            self.manifest = self.checkpoint.manifest()
            self.state = self.checkpoint.state()
        except DamagedCheckpoint as error:
            raise damaged_checkpoint_error(self.checkpoint, error) from None
        history = RollbackHistory.read(self.root)
        self.history = history.before(int(folder.name.rpartition("-")[2])) if is_rolled_back else history
        self.attempt, values = self._next_settings()
        config = from_dict(values | {"private": read_private(self.run.path) if self.run else {}})
        self.config = config.replace(run={"dir": str(self.run)}) if self.run else config

    @staticmethod
    def _check_names_run(path: str) -> None:
        folder = locate(path)
        if named := FOLDER_NAME.fullmatch(folder.name):
            run = folder.parent.parent if folder.parent.name.startswith("checkpoints") else folder.parent
            raise InputError(f"{path} is one checkpoint. Name its run: k3 branch {run} --step {int(named[1])}")

    def _choose(self, path: str, step: int | None) -> tuple[Checkpoint, StoragePath]:
        """Returns a copy of the step that has all its files, and the folder of its shard files.

        The run directory's comes first, since it can be linked. The remote tier is asked only if it has to be.
        """
        catalog = self.catalog
        if step is None:
            step = catalog.nearest(None).step
        near = [c for c in Tier.shared(catalog.run).committed() if c.step == step] if catalog.run else []
        if near and near[0].has_all_files():
            return near[0], near[0].folder
        everything = catalog.copies()
        copies = [checkpoint for checkpoint in everything if checkpoint.step == step]
        if not copies:
            steps = sorted({c.step for c in everything if c.tier != LOCAL}, key=lambda other: abs(other - step))
            others = f" The nearest are of {some(map(str, sorted(steps[:6])), 6)}." if steps else ""
            raise InputError(f"{path} has no checkpoint of step {step}.{others}{self._rolled_back_hint(step)}")
        for checkpoint in sorted(copies, key=lambda copy: copy.tier == LOCAL):  # The nodes soon delete theirs.
            shards = catalog.shards_here(checkpoint)
            if shards and (checkpoint.tier == LOCAL or checkpoint.has_all_files()):
                return checkpoint, shards
        if all(checkpoint.tier == LOCAL for checkpoint in copies):
            raise InputError(
                f"the checkpoint of step {step} is only on the run's nodes. Choose one that k3 checkpoint list shows "
                f"as shared or remote, or make one with k3 save {path}."
            )
        raise InputError(f"the checkpoint of step {step} is damaged: see k3 checkpoint verify {path}. Choose another.")

    def _rolled_back_hint(self, step: int) -> str:
        found = sorted(self.run.path.glob(f"rolled-back-*/step-{step:08d}")) if self.run else []
        return f" A rollback has left one behind: k3 branch {found[-1].parent} --step {step}" if found else ""

    def _next_settings(self) -> tuple[int | None, dict[str, Any]]:
        """Returns the attempt that made the next step, if any has, and that step's config.

        That differs from the checkpoint's if the parent was resumed at this very step, with changes.
        """
        run = self.catalog.run
        if run and current_metrics_record(run).get("step", 0) <= self.step:
            return None, as_dict(run.config())
        # Each attempt after the last that began at or before the checkpoint went on from that one's steps.
        starts = (ready for ready in run.events_of(Ready) if ready.step <= self.step) if run else iter(())
        if run and (ready := next(starts, None)):
            with suppress(*UNREADABLE):
                return ready.attempt, locate(attempt_folder(run, ready.attempt) / "config.json").read_json()
        is_own = self.run and self.state.get("made_by", {}).get("run_id") == self.run.identity().id
        return self.manifest.get("attempt") if is_own else None, self.state["config"]

    @property
    def parent_id(self) -> str | None:
        return self.run.identity().id if self.run else self.state.get("made_by", {}).get("run_id")

    @property
    def ran_on_slurm(self) -> bool:
        """Whether the parent was last started as a Slurm job."""
        return self.run is not None and last_job(self.run) is not None
