"""``k3 checkpoint release``: lets pruning remove checkpoints that an anomaly or another run has kept.

An anomaly is a loss spike, a divergence or a corruption. While it is open, a checkpoint from before it is kept to roll
back to. A hold is another run's claim on a checkpoint that it reads, as ``model.pretrained`` or as a teacher; or
the run's own, until a side job has scored it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from k3train.checkpoint.store import holds
from k3train.checkpoint.store.catalog import Catalog
from k3train.errors import InputError, some
from k3train.launch.benchmarks.scheduler import call_off
from k3train.oncall.offline import begin_offline_attempt, update_remote
from k3train.oncall.status import status
from k3train.rundir import RunDir, anomalies
from k3train.rundir.events import Finished
from k3train.storage import locate


def release(path: str, step: int | None, inform: Callable[[str], None]) -> dict[str, Any]:
    """Closes all of a run's open anomalies, and returns what was released.

    With `step`, it closes only the anomalies that keep that checkpoint, and also ends all holds on it.
    """
    catalog = Catalog(path, inform)
    to_close = catalog.anomalies()
    holders = []
    if step is not None:
        copies = catalog.copies(step, on_nodes=False)
        to_close = catalog.anomalies_holding(step)
        holders = sorted({holder for checkpoint in copies for holder in holds.holders(checkpoint)})
        for checkpoint in copies:
            holds.end_holds(checkpoint)
        if catalog.run and holds.BENCHMARKS in holders:
            call_off(catalog.run, step)
    elif not to_close:
        held = [str(row["step"]) for row in catalog.rows() if row["held_for"]]
        if held:
            raise InputError(
                f"only other runs or benchmarks hold checkpoints of {path}. Name one: --step {some(held)}."
            )
    if to_close:
        anomalies.release(locate(path), to_close)
    has_finished = False
    if to_close and catalog.run:
        has_finished = _finish_if_done(catalog.run)
        update_remote(catalog.run, "the release", inform)
    return {"anomalies": [anomaly.reason for anomaly in to_close], "holders": holders, "finished": has_finished}


def _finish_if_done(run: RunDir) -> bool:
    """Marks a run as finished if it reached its last step and failed only for its anomalies. Returns whether it did."""
    now = status(run)
    if now["state"] != "failed" or now["anomalies"] or (now["shared_checkpoint_step"] or 0) < now["steps"]:
        return False
    lease = begin_offline_attempt(run)
    if lease is None:
        return False
    run.record(lease.number, Finished(step=now["shared_checkpoint_step"], reason=None))
    lease.release("finished", None)
    return True
