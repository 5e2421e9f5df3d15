"""The built-in sink for Weights & Biases (W&B)."""

from __future__ import annotations

import os
from typing import Literal

from k3train.monitoring.sinks.base import MetricSink, RunInfo, require_extra


class WandbSink(MetricSink):
    """Logs to one W&B run, which every restart resumes. Each rollback starts another, in the same group.

    The options are those of ``wandb.init``. Any that is not given comes from W&B's own variables and login.
    """

    # wandb uploads in the background, and only finish() waits for that.
    is_stored_on_flush = False

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
    ) -> None:
        require_extra("wandb", "wandb")
        self._tags = tags
        self._group = group
        self._variables = {
            "WANDB_PROJECT": project,
            "WANDB_ENTITY": entity,
            "WANDB_MODE": mode,
            "WANDB_API_KEY": api_key,
            "WANDB_BASE_URL": base_url,
        }

    def start(self, run: RunInfo) -> None:
        # This process runs nothing but the sink, so its environment is free to change.
        os.environ.update({name: value for name, value in self._variables.items() if value is not None})
        os.environ.setdefault("WANDB_PROJECT", "k3train")
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # The sidecar's own output, code and machine say nothing about the training.
        settings = wandb.Settings(
            console="off", quiet=True, disable_git=True, save_code=False, x_disable_stats=True, x_disable_meta=True
        )
        self._run = wandb.init(
            id=f"{run.id}-{run.branch}" if run.branch else run.id,
            name=f"{run.name} (rollback {run.branch})" if run.branch else run.name,
            group=self._group or os.environ.get("WANDB_RUN_GROUP") or run.name,
            tags=self._tags,
            dir=os.environ.get("WANDB_DIR") or run.dir,
            config=run.config,
            allow_val_change=True,
            resume=None if os.environ.get("WANDB_MODE") == "offline" else "allow",
            settings=settings,
        )
        self._first_missing_step = self._run.step

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if step >= self._first_missing_step:  # After a kill, the server already has most of what is sent again.
            self._run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()
