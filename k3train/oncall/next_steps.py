"""Works out the advice under ``next`` in ``k3 status`` and ``k3 why``: what to do, and a command to paste for it."""

from __future__ import annotations

import os
import re
import shlex
from typing import Any

from k3train.config import Config
from k3train.config.phases import key_of, phase_at
from k3train.launch.common.faults import FailureKind
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import current_metrics_record

Advice = dict[str, str]  # It has a "purpose" in a few words, and a shell "command".


def advise(run: RunDir, purpose: str, command: str, *arguments: object) -> Advice:
    """Returns the advice to run ``k3 COMMAND RUN ARGUMENTS``.

    Every word is quoted, since some, such as node names, come from the event log and cannot be trusted.
    """
    return {"purpose": purpose, "command": shlex.join(["k3", *command.split(), str(run), *map(str, arguments)])}


def is_read_only(run: RunDir) -> bool:
    return not os.access(run.path, os.W_OK)


def advice_for_status(run: RunDir, now: dict[str, Any]) -> list[Advice]:
    """Returns the advice for a run's state, its slow ranks, its uploads and its findings. `now` is its status."""
    state = now["state"]
    reason = now["reason"] or ""
    job = now["job_id"]
    advice = []
    if state == "failed":
        advice = [advise(run, "See why", "why")]
    elif state == "stopped":
        advice = [advise(run, "Go on", "resume")]
    elif state == "stalled" and now["slurm_state"] == "SUSPENDED":
        advice = [_advise_scontrol("See who has suspended it", "show", "job", job)]
    elif state == "stalled" and ("beating" in reason or "has not started" in reason):
        # The launcher's heartbeat has stopped, or never began, so nobody could answer a request for stacks.
        advice = [advise(run, "See its last words", "logs", "--no-follow")]
        if now["slurm_state"]:
            advice.append(_advise_scontrol("Start the job again", "requeue", job))
    elif state == "stalled":
        advice = [advise(run, "See who is hanging", "stacks")]
    elif state == "queued" and "held" in reason.lower():
        advice = [_advise_scontrol("Let it start", "release", job)]
    if now["timing"] and now["timing"]["cause"]:
        advice.append(advise(run, "See each rank's times", "profile", "--steps", 0))
    if now["upload_backlog"] and state not in ("running", "stalled", "queued"):
        advice.append(advise(run, "Upload the rest", "sync"))
    for finding in (*now["findings"], *now["anomalies"]):
        advice += [item for item in finding["next"] if item not in advice]
    return advice


def _advise_scontrol(purpose: str, *words: str) -> Advice:
    return {"purpose": purpose, "command": shlex.join(["scontrol", *words])}


def _timeout_key(config: Config, error: str) -> str:
    """Returns the key under ``resilience`` of the timeout that a hang ran into, judging by its error message."""
    if re.search(r"(save|commit|snapshot|trace) of step", error):
        return "save_timeout_seconds"
    start = config.resilience.start_timeout_seconds
    # The message quotes the timeout that expired. If that is the longer one for a start, the first step hung.
    is_first_step = start > config.resilience.hang_timeout_seconds and f" for {start:g} s" in error
    return "start_timeout_seconds" if is_first_step or "in its start" in error else "hang_timeout_seconds"


def advice_for_failure(
    run: RunDir, config: Config, kind: str, node: str | None, attempt: int, error: str
) -> list[Advice]:
    """Returns the advice for a run that has given up, by the `kind` of its failure.

    `node` is the node at fault, if the run still uses it and can do without it.
    """
    leave_out = [advise(run, f"If {node} is at fault, leave it out", "exclude", node)] if node else []
    resume = advise(run, "Go on", "resume")
    if kind == FailureKind.OUT_OF_MEMORY:
        return _advice_for_out_of_memory(run, config)
    if kind == FailureKind.HANG:
        key = _timeout_key(config, error)
        seconds = 4 * getattr(config.resilience, key)
        longer = [f"resilience.{key}={seconds:g}"]
        if seconds > config.parallel.timeout_seconds:  # The other ranks' collectives would time out first.
            longer.insert(0, f"parallel.timeout_seconds={seconds:g}")
        stacks = advise(run, "See where it hung", "stacks", "--attempt", attempt)
        return [stacks, *leave_out, resume, advise(run, "Or, if it may take that long", "resume", *longer)]
    if kind == FailureKind.ANOMALY:
        return []  # Each anomaly has its own advice.
    if kind == FailureKind.NOT_FINITE:
        return [
            advise(
                run, "See the last batch", "data show", "--step", max(current_metrics_record(run).get("step", 1), 1)
            ),
            advise(run, "Go on with half the learning rate", "resume", f"optim.lr={config.optim.lr / 2:g}"),
        ]
    if kind in (FailureKind.STORAGE, FailureKind.STORAGE_OUTAGE):
        disk = {"purpose": "See whether the disk is full", "command": shlex.join(["df", "-h", str(run)])}
        return [disk, advise(run, "Once the storage is mended, go on", "resume")]
    if kind in (FailureKind.BAD_INPUT, FailureKind.CRASH, FailureKind.ENGINE):
        return [advise(run, "Mend what the error names, then go on", "resume")]
    if kind == FailureKind.TIME_LIMIT:
        return [advise(run, "With a longer slurm.time or slurm.signal_seconds added, go on", "resume")]
    return [*leave_out, resume]


def _advice_for_out_of_memory(run: RunDir, config: Config) -> list[Advice]:
    advice = []
    phase = phase_at(config, current_metrics_record(run).get("step", 0) + 1)
    if phase.micro_batch > 1:
        next_smaller = max(size for size in range(1, phase.micro_batch) if phase.micro_batch % size == 0)
        override = f"{key_of(config, phase, 'micro_batch')}={next_smaller}"
        advice.append(advise(run, "Go on with smaller micro-batches", "resume", override))
    else:
        if config.memory.policy("residuals") != "recompute":
            advice.append(advise(run, "Go on, keeping fewer activations", "resume", "memory.residuals=recompute"))
        plan = shlex.join(["k3", "plan", str(run.config_file)])
        advice.append({"purpose": "Find a layout that fits", "command": plan})
    if config.rl.tasks and config.rl.prompts > 1:
        override = f"rl.prompts={config.rl.prompts // 2}"
        advice.append(advise(run, "Or, if it was sampling, with fewer rollouts", "resume", override))
    return advice
