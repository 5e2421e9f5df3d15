"""Fills a branch's run directory, and removes it again if the branch is refused before it has started."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

from k3train.checkpoint.store.catalog import suspect_warnings
from k3train.checkpoint.store.holds import checkpoints_needed, held_path, hold, release_hold
from k3train.checkpoint.store.pretrained import damaged_checkpoint_error
from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.tiers import LOCAL, DamagedCheckpoint, Tier
from k3train.checkpoint.store.transfer import Transfer
from k3train.config import Config
from k3train.errors import InputError, some
from k3train.launch.branch.code import inherit_code, warn_of_other_code
from k3train.launch.branch.point import BranchPoint
from k3train.monitoring.format import amount
from k3train.rundir import RunDir, anomalies, group, parent
from k3train.rundir.bad_nodes import bad_nodes
from k3train.rundir.rollbacks import RollbackHistory
from k3train.storage import StoragePath, locate, sharing
from k3train.storage.timeouts import within

# Takes a label and a number of bytes, and yields a function that takes how many of them are done.
Progress = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]
_ANSWER_SECONDS = 5
_WORTH_KEEPING_BYTES = 10**9  # A smaller copy is quickly made again, so a failure removes it.


class BranchFolder:
    """The run directory of a branch with `config`. `changes` describes its overrides.

    Within `making`, call `take_code`, and then `checking` for a dry run or `take_checkpoint` before a start.
    """

    def __init__(self, point: BranchPoint, config: Config, changes: str, warn: Callable[[str], None]) -> None:
        self._point = point
        self._config = config
        self._warn = warn
        self._run = RunDir(config.run.dir)
        self._parent = parent.Parent(
            id=point.parent_id,
            dir=str(point.root),
            name=point.config.run.name,
            step=point.step,
            rollbacks=point.history.course_of(point.step),
            experiment=(point.run.config() if point.run else point.config).mlflow.experiment,
            changes=changes,
        )
        target = Tier.shared(self._run).at(point.step)
        self._transfer = Transfer(point.checkpoint, point.manifest, self._shards, target)

    def _shards(self) -> StoragePath:
        return locate(held_path(self._config, str(self._point.shards)))

    @contextmanager
    def making(self, *, dry_run: bool) -> Iterator[None]:
        """Writes all but the checkpoint's shard files, and runs the block, which may start the branch.

        After a dry run, or an error before the start, nothing is left: except a large copy, which the same command
        continues.
        """
        run = self._run
        is_continued = self._check_free()
        new_folders = [folder for folder in (run.path, *run.path.parents) if not folder.exists()]
        if not run.path.parent.exists() and (gid := group.checked_gid(self._config)) is not None:
            group.make_parents(run.path, gid)
        run.path.mkdir(parents=True, exist_ok=True)
        parent.begin_making(run)
        is_given_up = dry_run
        try:
            with self._reading_checkpoint():
                self._write_records()
                self._transfer.begin()
            yield
        except BaseException as error:
            # Ctrl-C may come just after sbatch has taken the job, so it leaves a finished folder alone.
            is_given_up = isinstance(error, Exception) or parent.is_unfinished(run)
            raise
        finally:
            if is_given_up and self._is_unstarted():
                if is_continued or self._transfer.copied_bytes >= _WORTH_KEEPING_BYTES:
                    parent.stop_making(run)
                    self._warn(f"{run} keeps what has been copied, and the same k3 branch goes on from that")
                else:
                    self._remove(new_folders)

    def _check_free(self) -> bool:
        """Refuses a folder that holds anything but an unstarted try at this branch. Returns whether it holds that."""
        run = self._run
        run.check_usable()
        names = locate(run.path).names()
        earlier = parent.read_parent(run)
        is_same = earlier is not None and (earlier.id, earlier.step) == (self._parent.id, self._parent.step)
        is_only_begun = earlier is None and parent.is_unfinished(run)
        if not names or ((is_same or is_only_begun) and self._is_unstarted()):
            return is_same
        if is_same:
            found = f"is this branch already. To go on with it: {shlex.join(['k3', 'resume', str(run)])}. Otherwise"
        else:
            found = f"already holds {'a run' if run.exists() else some(names, 3)}, so"
        raise InputError(f"run.dir={run} {found} choose a new or empty folder.")

    def _is_unstarted(self) -> bool:
        """Returns whether the folder is in sight, and shows no start and no submission."""
        names = set(locate(self._run.path).names())
        return bool(names) and names.isdisjoint(("attempts", "jobs", self._run.metrics.path.name))

    def _write_records(self) -> None:
        """Writes the small files: the run's identity and config, and what it needs to know of its parent's past."""
        run = self._run
        point = self._point
        folder = locate(run.path)
        run.create()
        parent.write_parent(run, self._parent)
        run.save_config(self._config)
        if skipped := point.history.skipped_batches():
            RollbackHistory(inherited=tuple(skipped)).write(folder)
        for doubt in suspect_warnings(point.checkpoint):
            self._warn(doubt)
        anomalies.inherit(point.root, point.catalog.anomalies(), folder, point.step)
        files = [f"{run.model_files.name}/{name}" for name in (point.root / run.model_files.name).names()]
        files += [f"bad-nodes/{node}" for node in bad_nodes(point.run)] if point.run else []
        for name in files:
            if (point.root / name).is_file():
                (folder / name).write_bytes((point.root / name).read_bytes())

    def take_code(self, *, inherit: bool) -> None:
        """Copies the parent's snapshot of the code if it is to `inherit` that. Otherwise it warns of any difference."""
        locate(self._run.path / "code").remove_tree()
        if not (inherit and inherit_code(self._point, self._run, self._config)):
            warn_of_other_code(self._point, self._warn)

    def checking(self) -> AbstractContextManager[None]:
        """Returns a context in which the branch can be validated as any resume is, without the shard files."""
        return self._transfer.as_if_committed()

    def take_checkpoint(
        self, check: Callable[[], None], inform: Callable[[str], None] | None, progress: Progress | None
    ) -> None:
        """Links or copies the shard files, after which the branch can start. `check` is called before a copy."""
        point = self._point
        transfer = self._transfer
        source = str(point.checkpoint.folder)
        # Linked files have one Unix group, so sharing the branch with another would take them from the parent's.
        if sharing.shared_gid(Path(str(point.root))) in (None, group.checked_gid(self._config)):
            with self._reading_checkpoint():
                transfer.link()
        if total := transfer.missing_bytes:
            warning = hold(self._config, source) if point.checkpoint.tier != LOCAL else None
            if warning:
                self._warn(warning)
            with self.checking():
                check()
            transfer.check_space()
            if inform:
                inform(f"copying {amount(total, 'B')} from {point.shards}, since it cannot be linked")
            bar = progress("copying", total) if progress else nullcontext(lambda _: None)
            with self._reading_checkpoint(), bar as show:

                def on_progress(done: int) -> None:
                    parent.keep_making(self._run)
                    show(done)

                transfer.copy(on_progress)
        transfer.commit()
        parent.finish_making(self._run)
        self._release_parent()

    @contextmanager
    def _reading_checkpoint(self) -> Iterator[None]:
        """Explains an error that comes of the parent's checkpoint being damaged, or going away."""
        checkpoint = self._point.checkpoint
        try:
            yield
        except (DamagedCheckpoint, FileNotFoundError) as error:
            if checkpoint.is_committed():
                raise damaged_checkpoint_error(checkpoint, error) from None
            raise InputError(
                f"the parent has just pruned its checkpoint of step {checkpoint.step}, or rolled back past it. Choose "
                "one that k3 checkpoint list shows."
            ) from None

    def _release_parent(self) -> None:
        release_hold(self._config, str(self._point.checkpoint.folder))

    def _remove(self, new_folders: Sequence[Path]) -> None:
        """Empties the folder, removes the `new_folders` that were made for it, and ends its claims outside it."""
        run = self._run
        if run.exists():
            self._release_parent()
            for path in checkpoints_needed(self._config):
                release_hold(self._config, path)
            if url := self._config.checkpoint.remote:
                with suppress(OSError, InputError):
                    within(_ANSWER_SECONDS, url, Remote(run, url).give_up)
        # The marker goes last, so that no start takes what a kill has left for a run.
        for entry in sorted(os.scandir(run.path), key=lambda entry: entry.name == parent.UNFINISHED):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry, ignore_errors=True)
            else:
                os.unlink(entry)
        for folder in new_folders:
            with suppress(OSError):
                folder.rmdir()
