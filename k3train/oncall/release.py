"""A person's word that a run's anomalies, or other runs' holds on its checkpoints, no longer matter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from k3train.checkpoint.store import holds
from k3train.checkpoint.store.catalog import Catalog
from k3train.errors import InputError, some
from k3train.oncall.offline import offline_attempt, tell_remote
from k3train.oncall.status import status
from k3train.rundir import RunDir, anomalies
from k3train.rundir.events import Finished
from k3train.storage import locate


def release(path: str, step: int | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """Closes all open anomalies. With `step`, it closes those that hold that checkpoint, and ends other runs' holds."""
    catalog = Catalog(path, warn)
    closing = catalog.anomalies()
    holders = []
    if step is not None:
        copies = catalog.copies(step, on_nodes=False)
        closing = catalog.anomalies_holding(step)
        holders = sorted({holder for checkpoint in copies for holder in holds.holders(checkpoint)})
        for checkpoint in copies:
            holds.end_holds(checkpoint)
    elif not closing and (held := [row["step"] for row in catalog.rows() if row["held_for"]]):
        raise InputError(f"only other runs hold checkpoints of {path}. Name one: --step {some(map(str, held))}.")
    if closing:
        anomalies.release(locate(path), closing)
    has_finished = False
    if closing and catalog.run:
        has_finished = _finish_if_done(catalog.run)
        tell_remote(catalog.run, "the release", warn)
    return {"anomalies": [anomaly.reason for anomaly in closing], "holders": holders, "finished": has_finished}


def _finish_if_done(run: RunDir) -> bool:
    """A run that failed only for its anomalies needs no job to finish."""
    now = status(run)
    if now["state"] != "failed" or now["anomalies"] or (now["shared_checkpoint_step"] or 0) < now["steps"]:
        return False
    lease = offline_attempt(run)
    if lease is None:
        return False
    run.record(lease.number, Finished(step=now["shared_checkpoint_step"], reason=None))
    lease.release("finished", None)
    return True
