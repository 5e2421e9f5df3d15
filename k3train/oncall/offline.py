"""Helpers for the commands that change a run while it is not running, such as a rollback from a login node."""

from __future__ import annotations

from collections.abc import Callable

from k3train.checkpoint.store.remote import Remote
from k3train.errors import InputError
from k3train.launch.slurm.client import job_is_over
from k3train.rundir import RunDir
from k3train.rundir.jobs import last_job
from k3train.rundir.lease import Lease, latest_attempt
from k3train.storage.timeouts import within

_REMOTE_TIMEOUT_SECONDS = 15


def begin_offline_attempt(run: RunDir) -> Lease | None:
    """Takes the run's lease (the lock on its directory) as a new attempt, so that this process may write to the run.

    Returns None if someone has just started the run. The attempt is recorded under the last Slurm job, so that the run
    still resumes where it last ran.
    """
    run.create()
    last = latest_attempt(run)
    job = last_job(run)
    try:
        lease = Lease(run, job_is_over, job.id if job else None, last.restarts if last else 0)
    except InputError:
        return None
    run.events.drop_torn_line()
    return lease


def update_remote(run: RunDir, change: str, inform: Callable[[str], None]) -> None:
    """Copies the run's records of rollbacks and anomalies to ``checkpoint.remote``.

    If the remote folder does not answer, `inform` gets a warning that names the `change` which it lacks.
    """
    url = run.config().checkpoint.remote
    if not url:
        return
    remote = Remote(run, url)
    try:
        # `claim` checks that the folder is this run's, and brings its records up to date.
        within(_REMOTE_TIMEOUT_SECONDS, remote, remote.claim)
    except (OSError, InputError) as error:
        inform(
            f"warning: {remote} has not heard of {change}: {str(error).rstrip('.')}. Until k3 sync or k3 resume of "
            "this directory reaches it, a new cluster that resumes from it gets the run as it was before."
        )
