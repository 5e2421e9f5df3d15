"""``k3 stacks``: gets the Python stacks of a run's live ranks, or else saved ones, and finds who is hanging.

Ranks with the same stack form a group. The suspects are the ranks that the dump blames for holding the others up.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from k3train.errors import InputError
from k3train.launch.common import stack_dump
from k3train.launch.common.stack_dump import StackDump, newest_stack_dump, read_stack_dump
from k3train.launch.common.stacks import STUCK_GPU, Stack, frames
from k3train.monitoring.format import duration
from k3train.oncall.next_steps import Advice, advise
from k3train.oncall.polling import poll
from k3train.oncall.rank_coordinates import Degrees, coordinates_of, degrees_of, shared_coordinates
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt
from k3train.rundir.salvage import last_known_config

# A run counts as advancing if its last step is no older than this many seconds, or this many step times.
_FRESH_SECONDS = 2
_FRESH_STEPS = 2


def stacks(run: RunDir, attempt: int | None, timeout: float) -> dict[str, Any]:
    """Returns what ``k3 stacks --json`` prints. With `attempt`, it gives that attempt's saved stacks."""
    now = status(run)
    dump = None
    note = None
    if attempt is not None and attempt > now["attempt"]:
        raise InputError(f"{run} has no attempt {attempt}. Its last is {now['attempt']}.")
    if attempt is None:
        dump, note = _request_dump(run, now, timeout)
    live = dump is not None
    if attempt:
        dump = newest_stack_dump(run, [attempt])
    elif not live:
        dump = _dump_of_this_stall(run, now) or newest_stack_dump(run, range(now["attempt"], 0, -1))
    answer = {"dir": str(run), "state": now["state"], "live": live, "note": note, "attempt": attempt}
    if dump is None:
        return answer | {"time": None, "ranks": 0, "suspects": [], "groups": [], "next": []}
    if live:
        now = status(run)  # Waiting for the stacks took time.
    advancing = live and _has_fresh_step(now) and not any(stack.is_frozen for stack in dump.stacks)
    suspects = set() if advancing else set(dump.suspects)
    degrees = degrees_of(run, dump.attempt)
    collective_of = {rank: name for name, ranks in dump.collectives.items() for rank in ranks}
    groups = [_describe_group(stack, collective_of, suspects, degrees) for stack in dump.stacks]
    groups.sort(key=lambda group: (not group["suspect"], len(group["ranks"]), group["waits"]))
    nodes: dict[int, str] = {}
    for stack in dump.stacks:
        nodes.update(zip(stack.ranks, stack.nodes or [stack.node], strict=False))
    # After a hang, this folder has the dumps of PyTorch's flight recorder: each rank's most recent collectives.
    flight_recorder = run.attempt_logs(dump.attempt) / stack_dump.FLIGHT
    answer |= {
        "attempt": dump.attempt,
        "time": dump.time,
        "hang": dump.hang,
        "advancing": advancing,
        "ranks": sum(len(stack.ranks) for stack in dump.stacks),
        "degrees": degrees,
        "suspects": [
            {"rank": rank, "host": nodes.get(rank), "place": coordinates_of(rank, degrees)} for rank in sorted(suspects)
        ],
        "unanswered": dump.unanswered,
        "groups": groups,
        "flight_recorder": str(flight_recorder) if dump.hang and flight_recorder.is_dir() else None,
    }
    return answer | {"next": _advice(run, now, answer)}


def _has_fresh_step(now: dict[str, Any]) -> bool:
    age = now["step_age_seconds"]
    return age is not None and age < max(_FRESH_SECONDS, _FRESH_STEPS * (now["step_seconds"] or 0))


def _request_dump(run: RunDir, now: dict[str, Any], timeout: float) -> tuple[StackDump | None, str | None]:
    """Asks the live supervisor for all ranks' stacks. Returns the dump and None, or None and why there is no dump."""
    if now["state"] not in ("running", "stalled"):
        return None, f"The run has no live ranks: its state is {now['state']}."
    attempt = latest_attempt(run)
    if attempt is None or attempt.state != "running":
        return None, "The run is starting, and has no live ranks yet."
    if attempt.is_silent() or not attempt.is_live():
        return None, "The run's supervisor has stopped beating, so its ranks cannot be asked."
    before = _requested_dump(run)
    try:
        run.request(stack_dump.REQUEST)
    except OSError as error:
        return None, f"Asking the live ranks needs write access to {run.path / 'requests'} ({error.strerror})."
    try:
        for _ in poll(timeout, max_delay=0.5):
            dump = _requested_dump(run)
            if dump and (before is None or dump.time != before.time):
                if dump.stacks or dump.unanswered:
                    return dump, None
                return None, "No rank is alive just now: the nodes are being started or checked."
    finally:
        with suppress(OSError):
            run.clear_request(stack_dump.REQUEST)
    return None, f"The run's supervisor on {now['host']} has not answered in {timeout:g} s."


def _dump_of_this_stall(run: RunDir, now: dict[str, Any]) -> StackDump | None:
    """Returns the stacks that a stalled run saved by itself, if it saved them after its last step."""
    dump = read_stack_dump(run.attempt_logs(now["attempt"]) / stack_dump.STALL)
    age = now["step_age_seconds"]
    if dump is None or now["state"] != "stalled" or not age:
        return None
    return dump if time.time() - dump.time < age else None


def _requested_dump(run: RunDir) -> StackDump | None:
    """Returns the supervisor's answer to the latest request for stacks, if it has written one."""
    attempt = latest_attempt(run)
    logs = run.attempt_logs(attempt.number if attempt else 0)
    # List the folder, and do not just open the file: NFS caches that a name was missing, but a listing bypasses that.
    return (
        read_stack_dump(logs / stack_dump.ASKED)
        if any(file.name == stack_dump.ASKED for file in logs.glob("*.json"))
        else None
    )


def _describe_group(
    stack: Stack, collective_of: dict[int, str], suspects: set[int], degrees: Degrees
) -> dict[str, Any]:
    """Describes the ranks that share one stack. `collective_of` gives the collective in which each rank waits."""
    ranks = set(stack.ranks)
    main, *others = stack.threads()
    collectives = sorted({collective_of[rank] for rank in ranks if rank in collective_of})
    # `state` is an optional condition of the process, and then what it is doing, such as ", in step 3".
    condition, _, activity = stack.state.partition(", in ")
    return {
        "ranks": stack.ranks,
        "hosts": list(dict.fromkeys(stack.nodes or [stack.node])),
        "place": shared_coordinates(stack.ranks, degrees),
        "suspect": not ranks.isdisjoint(suspects),
        "condition": condition.strip() or None,
        "activity": activity,
        "waits": (stack.waits or bool(collectives)) and STUCK_GPU not in condition,
        "collectives": collectives,
        "stack": frames(main),
        "other_threads": [frames(thread) for thread in others],
    }


def _advice(run: RunDir, now: dict[str, Any], answer: dict[str, Any]) -> list[Advice]:
    age = now["step_age_seconds"] or 0
    is_of_this_stall = not answer["hang"] and now["state"] == "stalled" and time.time() - answer["time"] <= age
    if not answer["live"] and not is_of_this_stall:
        return [advise(run, "See what came of it", "why")] if answer["hang"] else []
    hosts = answer["unanswered"] or list({suspect["host"] for suspect in answer["suspects"]})
    if now["state"] != "stalled":
        return [] if answer["advancing"] else [advise(run, "It is not overdue yet. Look again", "stacks")]
    left = last_known_config(run).resilience.hang_timeout_seconds - age
    when = f" in about {duration(left)}" if left > 0 else ""
    advice = [advise(run, f"It restarts by itself{when}. Watch that", "status", "--watch")]
    if now["slurm_state"] and len(hosts) == 1:
        advice.append(advise(run, f"Or restart now, without {hosts[0]}", "exclude", hosts[0], "--now"))
    return advice
