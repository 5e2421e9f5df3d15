"""What to do now: a few words, and a command that can be pasted."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from k3train.config import Config
from k3train.config.phases import key_of, stage_at
from k3train.launch.supervisor.restart_policy import FailureKind
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import last_line

Advice = dict[str, str]


def advise(run: RunDir, purpose: str, command: str, *arguments: object) -> Advice:
    """Node names come from the journal, so they are quoted like all else."""
    return {"purpose": purpose, "command": shlex.join(["k3", *command.split(), str(run), *map(str, arguments)])}


def is_read_only(run: RunDir) -> bool:
    return not os.access(run.path, os.W_OK)


def for_state(run: RunDir, now: dict[str, Any]) -> list[Advice]:
    state = now["state"]
    reason = now["reason"] or ""
    job = now["job_id"]
    steps = []
    if state == "failed":
        steps = [advise(run, "See why", "why")]
    elif state == "stopped":
        steps = [advise(run, "Go on", "resume")]
    elif state == "stalled" and now["slurm_state"] == "SUSPENDED":
        steps = [_slurm("See who has suspended it", "show", "job", job)]
    elif state == "stalled" and ("beating" in reason or "has not started" in reason):
        steps = [advise(run, "See its last words", "logs", "--no-follow")]
        steps += [_slurm("Start the job again", "requeue", job)] if now["slurm_state"] else []
    elif state == "stalled":
        steps = [advise(run, "See who is hanging", "stacks")]
    elif state == "queued" and "held" in reason.lower():
        steps = [_slurm("Let it start", "release", job)]
    if now["timing"] and now["timing"]["cause"]:
        steps.append(advise(run, "See each rank's times", "profile", "--steps", 0))
    if now["upload_backlog"] and state not in ("running", "stalled", "queued"):
        steps.append(advise(run, "Upload the rest", "sync"))
    for finding in (*now["findings"], *now["anomalies"]):
        steps += [step for step in finding["next"] if step not in steps]
    return steps


def _slurm(purpose: str, *words: str) -> Advice:
    return {"purpose": purpose, "command": shlex.join(["scontrol", *words])}


def _allowance(config: Config, error: str) -> str:
    """The setting that a hang has outlasted."""
    if re.search(r"(save|commit|snapshot|trace) of step", error):
        return "save_timeout_seconds"
    start = config.resilience.start_timeout_seconds
    is_first_step = start > config.resilience.hang_timeout_seconds and f" for {start:g} s" in error
    return "start_timeout_seconds" if is_first_step or "in its start" in error else "hang_timeout_seconds"


def for_failure(run: RunDir, config: Config, kind: str, node: str | None, attempt: int, error: str) -> list[Advice]:
    """For a run that has given up. `node` is the one at fault, if the run can do without it and still uses it."""
    leave_out = [advise(run, f"If {node} is at fault, leave it out", "exclude", node)] if node else []
    resume = advise(run, "Go on", "resume")
    if kind == FailureKind.OUT_OF_MEMORY:
        half = config.rl.prompts // 2 if config.rl.tasks else 0
        sampling = "Or, if it was sampling, with fewer rollouts"
        fewer = [advise(run, sampling, "resume", f"rl.prompts={half}")] if half else []
        stage = stage_at(config, last_line(run).get("step", 0) + 1)
        if (size := stage.micro_batch) > 1:
            smaller = f"{key_of(config, stage, 'micro_batch')}={max(n for n in range(1, size) if size % n == 0)}"
            return [advise(run, "Go on with smaller micro-batches", "resume", smaller), *fewer]
        plan = shlex.join(["k3", "plan", str(run.config_file)])
        steps = [{"purpose": "Find a layout that fits", "command": plan}]
        if config.memory.policy("residuals") != "recompute":
            steps.insert(0, advise(run, "Go on, keeping fewer activations", "resume", "memory.residuals=recompute"))
        return steps + fewer
    if kind == FailureKind.HANG:
        key = _allowance(config, error)
        seconds = 4 * getattr(config.resilience, key)
        longer = [f"resilience.{key}={seconds:g}"]
        if seconds > config.parallel.timeout_seconds:  # The ranks that wait would give up first.
            longer.insert(0, f"parallel.timeout_seconds={seconds:g}")
        stacks = advise(run, "See where it hung", "stacks", "--attempt", attempt)
        return [stacks, *leave_out, resume, advise(run, "Or, if it may take that long", "resume", *longer)]
    if kind == FailureKind.ANOMALY:
        return []  # Each anomaly has its own advice.
    if kind == FailureKind.NOT_FINITE:
        return [
            advise(run, "See the last batch", "data show", "--step", max(last_line(run).get("step", 1), 1)),
            advise(run, "Go on with half the learning rate", "resume", f"optim.lr={config.optim.lr / 2:g}"),
        ]
    if kind in (FailureKind.STORAGE, FailureKind.STORAGE_OUTAGE):
        disk = {"purpose": "See whether the disk is full", "command": shlex.join(["df", "-h", str(run)])}
        return [disk, advise(run, "Once the storage is mended, go on", "resume")]
    if kind in (FailureKind.BAD_INPUT, FailureKind.CRASH):
        return [advise(run, "Mend what the error names, then go on", "resume")]
    if kind == FailureKind.TIME_LIMIT:
        return [advise(run, "With a longer slurm.time or slurm.signal_seconds added, go on", "resume")]
    return [*leave_out, resume]
