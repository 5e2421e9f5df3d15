"""Why a run stopped: the first failure and not its echoes, what was done about it, and what is left to do."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from k3train.launch.common.stack_dump import hang_census
from k3train.launch.common.stacks import frames
from k3train.launch.supervisor.restart_policy import FailureKind
from k3train.monitoring.primary_metric import FIGURES
from k3train.oncall.logs import log_path
from k3train.oncall.next_steps import Advice, advise, for_failure
from k3train.oncall.rank_coordinates import degrees_of, place_of
from k3train.oncall.run_warnings import RECENT_EVENTS
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import (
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

_LOG_TAIL = 1 << 22
_LOG_LINES = 12
_MOST_EARLIER = 20
_DONE = {"restart": "restarted all ranks", "requeue": "put the job back into the queue", "fail": "gave up"}
_NO_FAULT = dict.fromkeys(("class", "rank", "host", "place", "error", "action", "time", "attempt", "log"))
_TRACEBACK = r"(?m)^(?:rank (\d+): )?Traceback \(most recent call last\):\n(?: .*\n)+.*"
_FATAL = r"(?m)^Fatal Python error: .*\n(?:.*\n)*?Current thread .*\n(?: .*\n)+"


def why(run: RunDir) -> dict[str, Any]:
    """Of a run that goes on or has finished, the newest fault that it has survived."""
    now = status(run)
    state = now["state"]
    events = list(islice(run.events.backward(), RECENT_EVENTS))
    faults = [event for event in events if isinstance(event, Faulted)]
    # A job that has not got as far as the trainer has no attempt of its own.
    last_job = next((event.job for event in events if isinstance(event, Start)), None)
    unstarted = now["slurm_state"] is not None and last_job != now["job_id"]
    last = [] if unstarted else list(takewhile(lambda event: event.attempt == now["attempt"], events))
    final = next((fault for fault in faults if fault in last and fault.action != "restart"), None)
    answer = {key: now[key] for key in ("dir", "state", "reason", "step", "checkpoint_step", "job_id", "slurm_state")}
    answer |= {key: now[key] for key in ("headline", *FIGURES)}
    answer |= _NO_FAULT | {"done": [], "traceback": [], "log_tail": [], "ended_it": state in ("failed", "stopped")}
    if final and state in ("failed", "queued"):
        answer |= _incident(run, final, events) | {"ended_it": True}
    elif state in ("failed", "stopped") or (state == "queued" and last):
        answer |= _ending(run, now, last) | {"ended_it": True}
        final = None
    elif final := next(iter(faults), None):
        answer |= _incident(run, final, events)
    earlier = [fault for fault in faults if fault is not final]
    answer["earlier"] = [_brief(fault) for fault in earlier[:_MOST_EARLIER]]
    answer["earlier_count"] = len(earlier)
    answer["findings"] = [finding for finding in now["findings"] if finding["kind"] != "fault"]
    answer["anomalies"] = now["anomalies"]
    answer["unreadable"] = now["unreadable"]
    return answer | {"next": _advice(run, now, answer)}


def _brief(fault: Faulted) -> dict[str, Any]:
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


def _incident(run: RunDir, fault: Faulted, events: Sequence[Event]) -> dict[str, Any]:
    found = _brief(fault)
    attempt = fault.attempt
    rank = fault.rank
    log = _log_of(run, attempt, fault.node)
    own = [event for event in reversed(events) if event.attempt == attempt]
    done = [f"excluded {event.node}" for event in own if isinstance(event, NodeExcluded) and event.time >= fault.time]
    done += [f"saved the stacks of {event.ranks} ranks" for event in own if isinstance(event, StacksSaved)]
    said = f"{found['error'].rstrip('.')}. "
    verdict = fault.reason.partition(said)[2] if fault.action == "fail" else ""
    done.append(_DONE.get(fault.action, "stopped") + (f": {verdict}" if verdict else ""))
    if fault.action != "fail":
        resumes = (e for e in reversed(events) if isinstance(e, Resumed | Ready) and e.attempt > attempt)
        if resumed := next(resumes, None):
            again = max(fault.step - resumed.step, 0)
            done.append(f"went on from step {resumed.step}" + (f", with {again} to replay" if again else ""))
    trace = _hung_at(run, attempt, rank) if found["class"] == FailureKind.HANG else _trace(log, rank, found["error"])
    degrees = degrees_of(run, attempt)
    place = None if rank is None else {axis: at for axis, at in place_of(rank, degrees).items() if degrees[axis] > 1}
    return found | {"place": place, "done": done, "traceback": trace, "log": log and str(log)}


def _ending(run: RunDir, now: dict[str, Any], last: Sequence[Event]) -> dict[str, Any]:
    """With no fault to show for it. `last` are the events of its last attempt."""
    end = next((event for event in last if isinstance(event, Failed | Stopped | Requeued)), None)
    error = (end and end.reason) or now["reason"]
    kinds = {type(event) for event in last}
    found = {"error": error, "time": end and end.time, "attempt": now["attempt"] if last else None}
    if now["state"] == "stopped":
        return found | {
            "class": FailureKind.USER_STOP if now["attempt"] or now["job_id"] else None,
            "error": now["reason"],
        }
    if now["state"] == "queued":
        timed = TimedOut in kinds or error == "SIGUSR2"
        kind = (
            FailureKind.TIME_LIMIT
            if timed
            else FailureKind.PREEMPTED
            if end or Signalled in kinds
            else FailureKind.KILLED
        )
        found |= {} if end else {"error": "its processes were ended before they could say why"}
        return found | {"class": kind, "action": "requeue", "done": [_DONE["requeue"]]}
    by_slurm = {
        "OUT_OF_MEMORY": FailureKind.OUT_OF_MEMORY,
        "NODE_FAIL": FailureKind.NODE,
        "TIMEOUT": FailureKind.TIME_LIMIT,
    }
    kind = FailureKind.BAD_INPUT if end or not last else by_slurm.get(now["slurm_state"], FailureKind.KILLED)
    if end and now["anomalies"] and (now["shared_checkpoint_step"] or 0) >= now["steps"]:
        kind = FailureKind.ANOMALY
    if not end and last:
        signs = [event.time for event in last if not isinstance(event, Synced | JobHeld | JobRevived)]
        signs.append(next(run.metrics.backward(), {}).get("time", 0))
        found |= {"host": now["host"], "time": max(signs)}
    log = log_path(run, None, None)
    tail = [] if end else _tail(log).splitlines()[-_LOG_LINES:]
    return found | {"class": kind, "log": log and str(log), "log_tail": tail}


def _log_of(run: RunDir, attempt: int, node: str | None) -> Path | None:
    """A log has the host's own name, of which Slurm's is often the first part."""
    logs = sorted(run.attempt_logs(attempt).glob("*.log"), key=lambda file: file.stem != node)
    return next((file for file in logs if node and file.stem.split(".")[0] == node.split(".")[0]), None)


def _tail(log: Path | None) -> str:
    with suppress(OSError), open(log or os.devnull, "rb") as stream:
        stream.seek(max(0, os.fstat(stream.fileno()).st_size - _LOG_TAIL))
        return stream.read().decode(errors="replace")
    return ""


def _trace(log: Path | None, rank: int | None, error: str) -> list[str]:
    """Innermost first. A node logs one traceback for all its ranks that have the same, so it may be under another."""
    text = _tail(log)
    if raised := re.match(r"raised (\w+)", error):
        alike = [match for match in re.finditer(_TRACEBACK, text) if raised[1] in match[0].rpartition("\n")[2]]
        match = next((match for match in alike if match[1] == str(rank)), next(iter(alike), None))
        return frames(match[0], is_traceback=True) if match else []
    if error.startswith(("was killed by", "was aborted by an")) and (match := re.search(_FATAL, text)):
        return frames(match[0].rpartition("Current thread")[2])
    return []


def _hung_at(run: RunDir, attempt: int, rank: int | None) -> list[str]:
    taken = hang_census(run, attempt)
    own = (stack for stack in (taken.stacks if taken else ()) if rank in stack.ranks)
    return next((frames(stack.threads()[0]) for stack in own), [])


def _advice(run: RunDir, now: dict[str, Any], answer: dict[str, Any]) -> list[Advice]:
    kind = answer["class"]
    host = answer["host"]
    usable = host if now["slurm_state"] and host not in now["bad_nodes"] else None
    steps = [step for step in now["next"] if not step["command"].startswith("k3 why")]
    if now["state"] == "failed":
        return for_failure(run, last_known_config(run), kind, usable, answer["attempt"], answer["error"] or "") + steps
    if now["state"] == "running" and not answer["ended_it"]:
        if kind == FailureKind.HANG:
            steps.append(advise(run, "See where it hung", "stacks", "--attempt", answer["attempt"]))
        if usable and any(fault["host"] == usable for fault in answer["earlier"]) and kind != FailureKind.SPIKE:
            steps.append(advise(run, f"{usable} has been at fault before. Leave it out", "exclude", usable))
    return steps
