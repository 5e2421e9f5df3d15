"""Prepares the run directory when a user starts a run, locally or on Slurm, once validation has passed.

The *remote folder* is ``checkpoint.remote``. It belongs to one run, which claims it, or *adopts* it from an earlier
owner. A *hold* is a file that keeps another run's retention from deleting a checkpoint which this run reads.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from k3train.checkpoint.store.catalog import folder_checkpoint, suspect_warnings
from k3train.checkpoint.store.holds import checkpoints_needed, held_path, update_holds
from k3train.checkpoint.store.remote import Remote
from k3train.checkpoint.store.tiers import DamagedCheckpoint
from k3train.config import Config
from k3train.config.serialize import describe
from k3train.errors import InputError
from k3train.monitoring.shared_database import database_warnings
from k3train.rundir import RunDir, changes, group
from k3train.rundir.experiment import Intent
from k3train.storage import locate
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 5


def create_run(config: Config) -> RunDir:
    """Does `RunDir.create`. Any folder that it has to make above the run is open to ``run.group``."""
    run = RunDir(config.run.dir)
    if not run.path.parent.exists() and (gid := group.checked_gid(config)) is not None:
        run.check_usable()
        group.make_parents(run.path, gid)
    run.create()
    return run


@contextmanager
def claiming(config: Config, intent: Intent, *, sets_group: bool = True) -> Iterator[list[str]]:
    """Claims the remote folder, holds the checkpoints of other runs that the run reads, and applies ``run.group``.

    It yields warnings. If the ``with`` block fails, an adopted folder is given back to its earlier owner.
    """
    run = create_run(config)
    with ExitStack() as stack:
        if config.checkpoint.remote:
            remote = Remote(run, config.checkpoint.remote)
            if intent == Intent.ADOPT:
                stack.enter_context(remote.adopting())
            else:
                with suppress(OSError):  # If it does not answer, its owner is checked before the first upload.
                    within(_ANSWER_SECONDS, remote, remote.claim)
        warnings = group.apply_group(config) + database_warnings(config) if sets_group else []
        yield warnings + update_holds(config, run.saved_config()) + _doubts_about_sources(config)


@contextmanager
def preparing_start(config: Config, intent: Intent) -> Iterator[list[str]]:
    """Does `claiming`, and saves the config. If the ``with`` block fails, the earlier config is restored.

    Pending changes of ``k3 change`` end here: a resume's config has them, and any other start has named its own.
    """
    run = RunDir(config.run.dir)
    with claiming(config, intent) as warnings:
        earlier = run.config_file.read_bytes() if run.config_file.exists() else None
        pending = changes.pending(run)
        run.save_config(config)
        run.clear_request("stop")
        for change in pending:
            changes.remove(run, change)
        if pending and intent != Intent.RESUME:
            warnings.append(f"the pending changes are dropped: {describe(changes.differences_of(pending))}")
        try:
            yield warnings
        except Exception:
            if earlier is not None:
                locate(run.config_file).write_bytes(earlier)
            for change in pending:
                changes.write(run, change)
            raise


def _doubts_about_sources(config: Config) -> list[str]:
    """Returns a warning for each doubt on record about the checkpoints of other runs that this one reads."""
    doubts = []
    for path in checkpoints_needed(config):
        with suppress(OSError, InputError, DamagedCheckpoint):  # Whoever reads the checkpoint reports that.
            if checkpoint := folder_checkpoint(held_path(config, path)):
                doubts += [f"{path}: {doubt}" for doubt in suspect_warnings(checkpoint)]
    return doubts
