"""Carries out a rollback. Writing its record is the commit, and whoever holds the lease next finishes the rest."""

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
from k3train.config.phases import stages_of
from k3train.errors import InputError
from k3train.rundir.events import Event, RollbackFailed, RolledBack
from k3train.rundir.lease import confirm_lease
from k3train.rundir.rollbacks import REQUEST, Rollback, RollbackHistory, asked_for, last_line, with_skip
from k3train.rundir.run_dir import RunDir
from k3train.storage import locate
from k3train.storage.local import sync_folder

_CLOCK_SKEW_SECONDS = 3600


def new_rollback(to: int, skip: tuple[int, int] | None, reason: str, *, automatic: bool, in_remote: bool) -> Rollback:
    return Rollback(uuid.uuid4().hex, time.time(), to, list(skip) if skip else None, automatic, reason, in_remote)


def abandoned(run: RunDir, branch: int) -> Tier:
    """The checkpoints that the rollback which began `branch` left behind."""
    return Tier(SHARED, locate(run.path / f"rolled-back-{branch}"))


def carry_out(run: RunDir, config: Config, attempt: int, record: Callable[[Event], None]) -> None:
    """Whatever was asked for or left half done. For the holder of the lease, while no rank trains."""
    _settle(run, attempt, record)
    try:
        wanted = asked_for(run)
    except InputError as error:
        record(RollbackFailed(reason=str(error)))
        return run.withdraw(REQUEST)
    if wanted is None:
        return
    lineage = RollbackHistory.of(run)
    if all(rollback.id != wanted.id for rollback in lineage.rollbacks):
        here = any(tier.at(wanted.to).is_committed() for tier in (Tier.shared(run), Tier.local(run)))
        if wanted.to and not (here or wanted.in_remote):
            record(RollbackFailed(id=wanted.id, step=wanted.to, reason=f"the checkpoint of step {wanted.to} is gone"))
        else:
            begun = RollbackHistory((*lineage.rollbacks, _filled_in(wanted, run, config, lineage)))
            confirm_lease(run, attempt)
            begun.write(locate(run.path))
            _settle(run, attempt, record)
    run.withdraw(REQUEST)


def _filled_in(wanted: Rollback, run: RunDir, config: Config, lineage: RollbackHistory) -> Rollback:
    gaps = lineage.gaps()
    if wanted.skip:
        changes = [
            new.first_step
            for old, new in itertools.pairwise(stages_of(config))
            if (old.seq_len, old.global_batch, old.sources) != (new.seq_len, new.global_batch, new.sources)
        ]
        gaps = with_skip(gaps, wanted.skip[0], wanted.skip[1], changes)
    lines = (line for line in run.metrics.backward() if line["step"] <= wanted.to and lineage.has(line))
    line = next(lines, {}) if wanted.to else {}
    return replace(
        wanted,
        from_step=last_line(run).get("step", 0),
        gaps=[list(gap) for gap in gaps],
        line=line if line.get("step") == wanted.to else {"step": wanted.to},
    )


def _settle(run: RunDir, attempt: int, record: Callable[[Event], None]) -> None:
    """``checkpoint.remote`` needs nothing: each branch has a folder of its own there."""
    lineage = RollbackHistory.of(run)
    if not lineage.rollbacks or (rollback := lineage.rollbacks[-1]).settled:
        return
    kept = abandoned(run, lineage.branch)
    for tier in (Tier.local(run), Tier.shared(run)):
        for checkpoint in [c for c in Tier(tier.name, tier.root).folders() if c.step > rollback.to]:
            confirm_lease(run, attempt)
            if tier.name == LOCAL or not checkpoint.is_committed():
                retention.discard(checkpoint)
            else:
                os.makedirs(kept.root.path, exist_ok=True)
                os.rename(checkpoint.folder.path, kept.at(checkpoint.step).folder.path)
        sync_folder(tier.root.path)
    recent = itertools.takewhile(lambda event: event.time > rollback.time - _CLOCK_SKEW_SECONDS, run.events.backward())
    if not any(isinstance(event, RolledBack) and event.branch == lineage.branch for event in recent):
        record(
            RolledBack(
                branch=lineage.branch,
                step=rollback.to,
                from_step=rollback.from_step,
                skip=(rollback.skip[0], rollback.skip[1]) if rollback.skip else None,
                automatic=rollback.automatic,
                reason=rollback.reason,
            )
        )
    confirm_lease(run, attempt)
    RollbackHistory((*lineage.rollbacks[:-1], replace(rollback, settled=True))).write(locate(run.path))
