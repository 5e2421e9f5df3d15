"""What to do now: a few words, and a command that can be pasted."""

from __future__ import annotations

import os
import shlex
from typing import Any

from k3train.config import Config
from k3train.launch.policy import Class
from k3train.rundir import RunDir
from k3train.rundir.branches import last_line

Advice = dict[str, str]


def advise(run: RunDir, purpose: str, command: str, *arguments: object) -> Advice:
    """Node names come from the journal, so they are quoted like all else."""
    return {"purpose": purpose, "command": shlex.join(["k3", *command.split(), str(run), *map(str, arguments)])}


def is_read_only(run: RunDir) -> bool:
    return not os.access(run.path, os.W_OK)


def for_state(run: RunDir, now: dict[str, Any]) -> list[Advice]:
    state, reason, job = now["state"], now["reason"] or "", now["job_id"]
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
    for finding in now["findings"]:
        steps += [step for step in finding["next"] if step not in steps]
    return steps


def _slurm(purpose: str, *words: str) -> Advice:
    return {"purpose": purpose, "command": shlex.join(["scontrol", *words])}


def for_failure(run: RunDir, config: Config, kind: str, node: str | None, attempt: int) -> list[Advice]:
    """For a run that has given up. `node` is the one at fault, if the run can do without it and still uses it."""
    leave_out = [advise(run, f"If {node} is at fault, leave it out", "exclude", node)] if node else []
    resume = advise(run, "Go on", "resume")
    if kind == Class.OUT_OF_MEMORY:
        half = config.rl.prompts // 2 if config.rl.tasks else 0
        fewer = [advise(run, "Or, if it was sampling, with fewer rollouts", "resume", f"rl.prompts={half}")] * (
            half > 0
        )
        if (size := config.train.micro_batch) > 1:
            smaller = max(n for n in range(1, size) if size % n == 0)
            return [advise(run, "Go on with smaller micro-batches", "resume", f"train.micro_batch={smaller}"), *fewer]
        plan = shlex.join(["k3", "plan", str(run.config_file)])
        steps = [{"purpose": "Find a layout that fits", "command": plan}]
        if config.memory.policy("residuals") != "recompute":
            steps.insert(0, advise(run, "Go on, keeping fewer activations", "resume", "memory.residuals=recompute"))
        return steps + fewer
    if kind == Class.HANG:
        longer = f"resilience.hang_timeout_seconds={4 * config.resilience.hang_timeout_seconds:g}"
        stacks = advise(run, "See where it hung", "stacks", "--attempt", attempt)
        return [stacks, *leave_out, resume, advise(run, "Or, if a step may take that long", "resume", longer)]
    if kind == Class.NOT_FINITE:
        return [
            advise(run, "See the last batch", "data show", "--step", max(last_line(run).get("step", 1), 1)),
            advise(run, "Go on with half the learning rate", "resume", f"optim.lr={config.optim.lr / 2:g}"),
        ]
    if kind in (Class.STORAGE, Class.STORAGE_OUTAGE):
        disk = {"purpose": "See whether the disk is full", "command": shlex.join(["df", "-h", str(run)])}
        return [disk, advise(run, "Once the storage is mended, go on", "resume")]
    if kind in (Class.BAD_INPUT, Class.CRASH):
        return [advise(run, "Mend what the error names, then go on", "resume")]
    if kind == Class.TIME_LIMIT:
        return [advise(run, "With a longer slurm.time or slurm.signal_seconds added, go on", "resume")]
    return [*leave_out, resume]
