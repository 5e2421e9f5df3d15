"""Changes to a run that is not running, made by a command on a login node."""

from __future__ import annotations

from collections.abc import Callable

from k3train.checkpoint.store.remote import Remote
from k3train.errors import InputError
from k3train.launch.slurm.client import job_is_over
from k3train.rundir import RunDir
from k3train.rundir.jobs import last_job
from k3train.rundir.lease import Lease, latest_attempt
from k3train.storage.timeouts import within

_ANSWER_SECONDS = 15


def offline_attempt(run: RunDir) -> Lease | None:
    """Takes the lease, unless the run has been started just now.

    The attempt counts as one of the last job, so that the run resumes where it last ran.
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


def tell_remote(run: RunDir, news: str, warn: Callable[[str], None]) -> None:
    """Brings the remote folder's records of rollbacks and anomalies up to date, if it answers."""
    if not (url := run.config().checkpoint.remote):
        return
    remote = Remote(run, url)
    try:
        within(_ANSWER_SECONDS, remote, remote.claim)
    except (OSError, InputError) as error:
        warn(
            f"warning: {remote} has not heard of {news}: {str(error).rstrip('.')}. Until k3 sync or k3 resume of this "
            "directory reaches it, a new cluster that resumes from it gets the run as it was before."
        )
