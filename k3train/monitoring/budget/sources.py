"""A run's tokens and epochs by source, from its directory."""

from __future__ import annotations

from typing import Any

from k3train.checkpoint.store.fingerprints import saved_fingerprints
from k3train.checkpoint.store.tiers import newest_run_state
from k3train.config import Config
from k3train.data.usage import DataUsage
from k3train.monitoring.budget.gpus import attempt_config
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import RollbackHistory, current_metrics_record


def usage_of_run(run: RunDir, config: Config, *, remote: bool = False) -> DataUsage:
    """Returns the data of a run that goes on from its newest checkpoint with `config`. `remote` is `DataUsage`'s."""
    saved = newest_run_state(run)
    if saved:
        saved |= {"fingerprints": saved_fingerprints(saved)}
    return DataUsage(config, saved, RollbackHistory.of(run).skipped_batches(), remote=remote)


def run_sources(run: RunDir, config: Config, step: int) -> list[dict[str, Any]]:
    """Returns the ``sources`` of ``k3 status --json`` for a run at `step`. RL has none."""
    if config.rl.tasks:
        return []
    usage = usage_of_run(run, config)
    if step <= usage.saved_step:
        return usage.sources(usage.saved_step)
    # The steps since the checkpoint ran under their attempt's config, which a resume may have replaced by now.
    ran_with = attempt_config(run, current_metrics_record(run).get("attempt", 0)) or config
    return usage.sources(step, None if ran_with == config else usage.continued_under(ran_with))
