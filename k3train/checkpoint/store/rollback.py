"""Carries out a rollback: takes a run back to an earlier checkpoint, and perhaps skips some batches from there on.

Each rollback begins a new *course* of the run. Adding it to ``rollbacks.json`` commits it. The abandoned course's
checkpoints are moved to ``rolled-back-N`` afterwards. If that is interrupted, it is finished by the next process that
holds the run's lease, which is the exclusive right to train in the run directory.
"""

from __future__ import annotations

import itertools
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace

from k3train.checkpoint.store import retention
from k3train.checkpoint.store.tiers import LOCAL, SHARED, Tier
from k3train.config import Config
from k3train.config.phases import segments_of
from k3train.errors import InputError
from k3train.rundir.events import Event, RollbackFailed, RolledBack
from k3train.rundir.lease import confirm_lease
from k3train.rundir.rollbacks import (
    REQUEST,
    Rollback,
    RollbackHistory,
    add_skipped_batches,
    current_metrics_record,
    pending_rollback,
)
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.local import sync_folder

_CLOCK_SKEW_SECONDS = 3600  # The event log is searched from this long before a rollback, since hosts' clocks differ.


def new_rollback(to: int, skip: tuple[int, int] | None, reason: str, *, automatic: bool, in_remote: bool) -> Rollback:
    """Makes a rollback to step `to`, ready to be requested. The arguments are `Rollback`'s fields."""
    return Rollback(uuid.uuid4().hex, time.time(), to, list(skip) if skip else None, automatic, reason, in_remote)


def abandoned(run: RunDir, course: int) -> Tier:
    """Returns the checkpoints that were left behind by the rollback that began `course`."""
    return Tier(SHARED, locate(run.path / f"rolled-back-{course}"))


def carry_out_rollback(run: RunDir, config: Config, attempt: int, record: Callable[[Event], None]) -> None:
    """Finishes an interrupted rollback, and then makes the requested one, if any.

    The holder of the lease calls it, while no rank trains. `record` adds an event to the event log.
    """
    _finish_last_rollback(run, attempt, record)
    try:
        requested = pending_rollback(run)
    except InputError as error:
        record(RollbackFailed(reason=str(error)))
        run.clear_request(REQUEST)
        return
    if requested is None:
        return
    history = RollbackHistory.of(run)
    if all(rollback.id != requested.id for rollback in history.rollbacks):
        here = any(tier.at(requested.to).is_committed() for tier in (Tier.shared(run), Tier.local(run)))
        # A rollback to step 0 starts over, and needs no checkpoint.
        if requested.to and not (here or requested.in_remote):
            record(
                RollbackFailed(
                    id=requested.id, step=requested.to, reason=f"the checkpoint of step {requested.to} is gone"
                )
            )
        else:
            begun = replace(history, rollbacks=(*history.rollbacks, _with_details(requested, run, config, history)))
            confirm_lease(run, attempt)
            begun.write(locate(run.path))
            _finish_last_rollback(run, attempt, record)
    run.clear_request(REQUEST)


def _with_details(requested: Rollback, run: RunDir, config: Config, history: RollbackHistory) -> Rollback:
    """Returns the requested rollback with the fields that are known only when it is carried out."""
    gaps = history.skipped_batches()
    if requested.skip:
        # The steps at which other data settings begin.
        boundaries = [
            new.first_step
            for old, new in itertools.pairwise(segments_of(config))
            if (old.seq_len, old.global_batch, old.sources) != (new.seq_len, new.global_batch, new.sources)
        ]
        gaps = add_skipped_batches(gaps, requested.skip[0], requested.skip[1], boundaries)
    records = (
        metrics for metrics in run.metrics.backward() if metrics["step"] <= requested.to and history.contains(metrics)
    )
    metrics = next(records, {}) if requested.to else {}
    return replace(
        requested,
        from_step=current_metrics_record(run).get("step", 0),
        gaps=[list(gap) for gap in gaps],
        line=metrics if metrics.get("step") == requested.to else {"step": requested.to},
    )


def _finish_last_rollback(run: RunDir, attempt: int, record: Callable[[Event], None]) -> None:
    """Moves away the checkpoints that the last rollback abandoned, and records its event. It is safe to repeat.

    ``checkpoint.remote`` needs nothing, since each course has a folder of its own there.
    """
    history = RollbackHistory.of(run)
    if not history.rollbacks or history.rollbacks[-1].settled:
        return
    rollback = history.rollbacks[-1]
    destination = abandoned(run, history.course)
    for tier in (Tier.local(run), Tier.shared(run)):
        everything = Tier(tier.name, tier.root).folders()  # The run's own tier would hide the abandoned ones.
        for checkpoint in [c for c in everything if c.step > rollback.to]:
            confirm_lease(run, attempt)
            if tier.name == LOCAL or not checkpoint.is_committed():
                retention.discard(checkpoint)
            else:
                os.makedirs(destination.root.path, exist_ok=True)
                os.rename(checkpoint.folder.path, destination.at(checkpoint.step).folder.path)
        sync_folder(tier.root.path)
    recent = itertools.takewhile(lambda event: event.time > rollback.time - _CLOCK_SKEW_SECONDS, run.events.backward())
    if not any(isinstance(event, RolledBack) and event.branch == history.course for event in recent):
        record(
            RolledBack(
                branch=history.course,
                step=rollback.to,
                from_step=rollback.from_step,
                skip=(rollback.skip[0], rollback.skip[1]) if rollback.skip else None,
                automatic=rollback.automatic,
                reason=rollback.reason,
            )
        )
    confirm_lease(run, attempt)
    replace(history, rollbacks=(*history.rollbacks[:-1], replace(rollback, settled=True))).write(locate(run.path))
