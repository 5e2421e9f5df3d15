"""``k3 why``: finds the fault that ended a run, what was done about it, and what is left to do.

One failure makes all other ranks fail too. The supervisor has already picked the root cause, and recorded it as one
`Faulted` event. This module adds the traceback from the logs, and explains the endings that left no such event.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from k3train.launch.common.faults import FailureKind
from k3train.launch.common.stack_dump import hang_stack_dump
from k3train.launch.common.stacks import frames
from k3train.monitoring.primary_metric import POSTTRAINING_METRICS
from k3train.oncall.logs import log_path
from k3train.oncall.next_steps import Advice, advice_for_failure, advise
from k3train.oncall.rank_coordinates import degrees_of, shared_coordinates
from k3train.oncall.run_warnings import RECENT_EVENTS
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import (
    BenchmarksFailed,
    BenchmarksScored,
    BenchmarksStarted,
    Event,
    Failed,
    Faulted,
    JobHeld,
    JobRevived,
    NodeExcluded,
    Ready,
    Requeued,
    Resumed,
    Signalled,
    StacksSaved,
    Start,
    Stopped,
    Synced,
    TimedOut,
)
from k3train.rundir.salvage import last_known_config

_LOG_TAIL_BYTES = 1 << 22
_LOG_LINES = 12
_MAX_EARLIER_FAULTS = 20
_WRITTEN_BY_OTHERS = (Synced, JobHeld, JobRevived, BenchmarksStarted, BenchmarksScored, BenchmarksFailed)
_ACTION_TEXT = {"restart": "restarted all ranks", "requeue": "put the job back into the queue", "fail": "gave up"}
_KIND_BY_SLURM_STATE = {
    "OUT_OF_MEMORY": FailureKind.OUT_OF_MEMORY,
    "NODE_FAIL": FailureKind.NODE,
    "TIMEOUT": FailureKind.TIME_LIMIT,
}
_NO_FAULT = dict.fromkeys(("class", "rank", "host", "place", "error", "action", "time", "attempt", "log"))
# A Python traceback in a node's log: an optional "rank N: " (group 1), the indented frames, and the exception's line.
_TRACEBACK = r"(?m)^(?:rank (\d+): )?Traceback \(most recent call last\):\n(?: .*\n)+.*"
# What faulthandler prints when a signal kills a process, up to the end of the current thread's frames.
_FATAL = r"(?m)^Fatal Python error: .*\n(?:.*\n)*?Current thread .*\n(?: .*\n)+"


def why(run: RunDir) -> dict[str, Any]:
    """Returns what ``k3 why --json`` prints. For a live or finished run, it describes the newest fault."""
    now = status(run)
    state = now["state"]
    events = list(islice(run.events.backward(), RECENT_EVENTS))
    faults = [event for event in events if isinstance(event, Faulted)]
    # A job that has not got as far as the trainer has no attempt, so the last attempt's events say nothing about it.
    last_job = next((event.job for event in events if isinstance(event, Start)), None)
    is_unstarted = now["slurm_state"] is not None and last_job != now["job_id"]
    attempt_events = [] if is_unstarted else list(takewhile(lambda event: event.attempt == now["attempt"], events))
    # The fault that the answer is about: the one that ended the job, if there is one.
    main_fault = next((fault for fault in faults if fault in attempt_events and fault.action != "restart"), None)
    answer = {key: now[key] for key in ("dir", "state", "reason", "step", "checkpoint_step", "job_id", "slurm_state")}
    answer |= {key: now[key] for key in ("headline", *POSTTRAINING_METRICS)}
    # "done" lists what was done about the fault. "ended_it" says whether the answer is about what ended the run.
    answer |= _NO_FAULT | {"done": [], "traceback": [], "log_tail": [], "ended_it": state in ("failed", "stopped")}
    if main_fault and state in ("failed", "queued"):
        answer |= _describe_fault(run, main_fault, events) | {"ended_it": True}
    elif state in ("failed", "stopped") or (state == "queued" and attempt_events):
        answer |= _describe_ending(run, now, attempt_events) | {"ended_it": True}
        main_fault = None
    elif faults:
        main_fault = faults[0]
        answer |= _describe_fault(run, main_fault, events)
    earlier = [fault for fault in faults if fault is not main_fault]
    answer["earlier"] = [_summarize_fault(fault) for fault in earlier[:_MAX_EARLIER_FAULTS]]
    answer["earlier_count"] = len(earlier)
    answer["findings"] = [finding for finding in now["findings"] if finding["kind"] != "fault"]
    answer["anomalies"] = now["anomalies"]
    answer["unreadable"] = now["unreadable"]
    return answer | {"next": _advice(run, now, answer)}


def _summarize_fault(fault: Faulted) -> dict[str, Any]:
    return {
        "time": fault.time,
        "attempt": fault.attempt,
        "step": fault.step,
        "class": fault.fault_class,
        "rank": fault.rank,
        "action": fault.action,
        "host": fault.node,
        "error": fault.message or fault.reason,
    }


def _describe_fault(run: RunDir, fault: Faulted, events: Sequence[Event]) -> dict[str, Any]:
    """Describes a fault in full: the rank's coordinates, its traceback, its log, and what was done about it."""
    description = _summarize_fault(fault)
    attempt = fault.attempt
    rank = fault.rank
    log = _log_of(run, attempt, fault.node)
    done = _actions_taken(fault, events)
    if description["class"] == FailureKind.HANG:
        trace = _stack_at_hang(run, attempt, rank)
    else:
        trace = _traceback(log, rank, description["error"])
    place = None if rank is None else shared_coordinates([rank], degrees_of(run, attempt))
    return description | {"place": place, "done": done, "traceback": trace, "log": log and str(log)}


def _actions_taken(fault: Faulted, events: Sequence[Event]) -> list[str]:
    """Lists what the supervisor did about a fault. `events` are newest first."""
    in_attempt = [event for event in reversed(events) if event.attempt == fault.attempt]
    excluded = [event for event in in_attempt if isinstance(event, NodeExcluded) and event.time >= fault.time]
    actions = [f"excluded {event.node}" for event in excluded]
    actions += [f"saved the stacks of {event.ranks} ranks" for event in in_attempt if isinstance(event, StacksSaved)]
    action = _ACTION_TEXT.get(fault.action, "stopped")
    if fault.action == "fail":
        # The fault's reason is its error, followed by a sentence that says why the run gave up.
        error = fault.message or fault.reason
        why_it_gave_up = fault.reason.partition(f"{error.rstrip('.')}. ")[2]
        return [*actions, f"{action}: {why_it_gave_up}" if why_it_gave_up else action]
    actions.append(action)
    for event in reversed(events):
        if isinstance(event, Resumed | Ready) and event.attempt > fault.attempt:
            lost_steps = max(fault.step - event.step, 0)
            actions.append(f"went on from step {event.step}" + (f", with {lost_steps} to replay" if lost_steps else ""))
            break
    return actions


def _describe_ending(run: RunDir, now: dict[str, Any], attempt_events: Sequence[Event]) -> dict[str, Any]:
    """Describes the end of a run that recorded no fault for it: a stop, a requeue, bad input, or a kill."""
    end = next((event for event in attempt_events if isinstance(event, Failed | Stopped | Requeued)), None)
    error = (end and end.reason) or now["reason"]
    kinds = {type(event) for event in attempt_events}
    description = {"error": error, "time": end and end.time, "attempt": now["attempt"] if attempt_events else None}
    if now["state"] == "stopped":
        return description | {
            "class": FailureKind.USER_STOP if now["attempt"] or now["job_id"] else None,
            "error": now["reason"],
        }
    if now["state"] == "queued":
        if TimedOut in kinds or error == "SIGUSR2":  # Slurm sends SIGUSR2 shortly before the time limit.
            kind = FailureKind.TIME_LIMIT
        elif end or Signalled in kinds:
            kind = FailureKind.PREEMPTED
        else:
            kind = FailureKind.KILLED
        if not end:
            description["error"] = "its processes were ended before they could say why"
        return description | {"class": kind, "action": "requeue", "done": [_ACTION_TEXT["requeue"]]}
    has_reached_last_step = (now["shared_checkpoint_step"] or 0) >= now["steps"]
    if end and now["anomalies"] and has_reached_last_step:
        kind = FailureKind.ANOMALY
    elif end or not attempt_events:
        kind = FailureKind.BAD_INPUT
    else:
        # It was killed, so give the time of its last sign of life. Events that other processes write are none.
        kind = _KIND_BY_SLURM_STATE.get(now["slurm_state"], FailureKind.KILLED)
        signs = [event.time for event in attempt_events if not isinstance(event, _WRITTEN_BY_OTHERS)]
        signs.append(next(run.metrics.backward(), {}).get("time", 0))
        description |= {"host": now["host"], "time": max(signs)}
    log = log_path(run, None, None)
    tail = [] if end else _tail(log).splitlines()[-_LOG_LINES:]
    return description | {"class": kind, "log": log and str(log), "log_tail": tail}


def _log_of(run: RunDir, attempt: int, node: str | None) -> Path | None:
    """Returns a node's log. The file has the host's own name, of which Slurm's name is often only the first part."""
    logs = sorted(run.attempt_logs(attempt).glob("*.log"), key=lambda file: file.stem != node)
    return next((file for file in logs if node and file.stem.split(".")[0] == node.split(".")[0]), None)


def _tail(log: Path | None) -> str:
    with suppress(OSError), open(log or os.devnull, "rb") as stream:
        stream.seek(max(0, os.fstat(stream.fileno()).st_size - _LOG_TAIL_BYTES))
        return stream.read().decode(errors="replace")
    return ""


def _traceback(log: Path | None, rank: int | None, error: str) -> list[str]:
    """Returns the frames of the error from a node's log, innermost first.

    A node logs one traceback for all its ranks that have the same one, so it may stand under another rank's number.
    """
    text = _tail(log)
    if raised := re.match(r"raised (\w+)", error):
        # The tracebacks whose last line names the same exception. This rank's own is preferred.
        alike = [match for match in re.finditer(_TRACEBACK, text) if raised[1] in match[0].rpartition("\n")[2]]
        match = next((match for match in alike if match[1] == str(rank)), next(iter(alike), None))
        return frames(match[0], is_traceback=True) if match else []
    if error.startswith(("was killed by", "was aborted by an")):
        match = re.search(_FATAL, text)
        return frames(match[0].rpartition("Current thread")[2]) if match else []
    return []


def _stack_at_hang(run: RunDir, attempt: int, rank: int | None) -> list[str]:
    """Returns the frames of a rank's main thread, from the stacks that were saved when the attempt hung."""
    dump = hang_stack_dump(run, attempt)
    matching = (stack for stack in (dump.stacks if dump else ()) if rank in stack.ranks)
    return next((frames(stack.threads()[0]) for stack in matching), [])


def _advice(run: RunDir, now: dict[str, Any], answer: dict[str, Any]) -> list[Advice]:
    kind = answer["class"]
    host = answer["host"]
    # The host at fault, if it is a Slurm node that has not been excluded yet.
    suspect = host if now["slurm_state"] and host not in now["bad_nodes"] else None
    advice = [item for item in now["next"] if not item["command"].startswith("k3 why")]
    if now["state"] == "failed":
        return (
            advice_for_failure(run, last_known_config(run), kind, suspect, answer["attempt"], answer["error"] or "")
            + advice
        )
    if now["state"] == "running" and not answer["ended_it"]:
        if kind == FailureKind.HANG:
            advice.append(advise(run, "See where it hung", "stacks", "--attempt", answer["attempt"]))
        has_failed_before = any(fault["host"] == host for fault in answer["earlier"])
        if suspect and has_failed_before and kind != FailureKind.SPIKE:
            advice.append(advise(run, f"{suspect} has been at fault before. Leave it out", "exclude", suspect))
    return advice
