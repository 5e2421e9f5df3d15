"""Who is hanging: the live ranks' stacks, or else the newest that were saved."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

from k3train.errors import InputError
from k3train.launch.common import stack_dump as files
from k3train.launch.common.stack_dump import StackDump, newest_census, read_census
from k3train.launch.common.stacks import STUCK_GPU, Stack, frames
from k3train.monitoring.format import duration
from k3train.oncall.control import pauses, takes_requests
from k3train.oncall.next_steps import Advice, advise
from k3train.oncall.rank_coordinates import Degrees, degrees_of, place_of, shared_place
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_attempt
from k3train.rundir.salvage import last_known_config

# A run advances if its last step is no older than this, in seconds or in steps.
_FRESH_SECONDS = 2
_FRESH_STEPS = 2


def stacks(run: RunDir, attempt: int | None, timeout: float) -> dict[str, Any]:
    """With an `attempt`, what was saved in that one."""
    now = status(run)
    taken = None
    note = None
    if attempt is not None and attempt > now["attempt"]:
        raise InputError(f"{run} has no attempt {attempt}. Its last is {now['attempt']}.")
    if attempt is None:
        taken, note = _ask(run, now, timeout)
    live = taken is not None
    taken = taken or (None if attempt else _of_this_stall(run, now))
    taken = taken or newest_census(run, [attempt] if attempt else range(now["attempt"], 0, -1))
    answer = {"dir": str(run), "state": now["state"], "live": live, "note": note, "attempt": attempt}
    if taken is None:
        return answer | {"time": None, "ranks": 0, "suspects": [], "groups": [], "next": []}
    now = status(run) if live else now
    age = now["step_age_seconds"]
    fresh = max(_FRESH_SECONDS, _FRESH_STEPS * (now["step_seconds"] or 0))
    advancing = live and age is not None and age < fresh and not any(stack.is_frozen for stack in taken.stacks)
    suspects = set() if advancing else set(taken.suspects)
    degrees = degrees_of(run, taken.attempt)
    waiting = {rank: name for name, ranks in taken.collectives.items() for rank in ranks}
    groups = [_group(stack, waiting, suspects, degrees) for stack in taken.stacks]
    groups.sort(key=lambda group: (not group["suspect"], len(group["ranks"]), group["waits"]))
    nodes = {rank: node for s in taken.stacks for rank, node in zip(s.ranks, s.nodes or [s.node], strict=False)}
    flight = run.attempt_logs(taken.attempt) / files.FLIGHT
    answer |= {
        "attempt": taken.attempt,
        "time": taken.time,
        "hang": taken.hang,
        "advancing": advancing,
        "ranks": sum(len(stack.ranks) for stack in taken.stacks),
        "degrees": degrees,
        "suspects": [{"rank": r, "host": nodes.get(r), "place": place_of(r, degrees)} for r in sorted(suspects)],
        "unanswered": taken.unanswered,
        "groups": groups,
        "flight_recorder": str(flight) if taken.hang and flight.is_dir() else None,
    }
    return answer | {"next": _advice(run, now, answer)}


def _ask(run: RunDir, now: dict[str, Any], timeout: float) -> tuple[StackDump | None, str | None]:
    """The answer, or why there is none."""
    if now["state"] not in ("running", "stalled"):
        return None, f"The run has no live ranks: its state is {now['state']}."
    if (attempt := latest_attempt(run)) is None or attempt.state != "running":
        return None, "The run is starting, and has no live ranks yet."
    if attempt.is_silent() or not attempt.is_live():
        return None, "The run's supervisor has stopped beating, so its ranks cannot be asked."
    if not takes_requests(run):
        return None, "The run was started by a release that cannot be asked for its stacks."
    before = _answer(run)
    try:
        run.request(files.REQUEST)
    except OSError as error:
        return None, f"Asking the live ranks needs write access to {run.path / 'requests'} ({error.strerror})."
    try:
        for _ in pauses(timeout, longest=0.5):
            if (taken := _answer(run)) and (before is None or taken.time != before.time):
                if taken.stacks or taken.unanswered:
                    return taken, None
                return None, "No rank is alive just now: the nodes are being started or checked."
    finally:
        with suppress(OSError):
            run.withdraw(files.REQUEST)
    return None, f"The run's supervisor on {now['host']} has not answered in {timeout:g} s."


def _of_this_stall(run: RunDir, now: dict[str, Any]) -> StackDump | None:
    taken = read_census(run.attempt_logs(now["attempt"]) / files.STALL)
    age = now["step_age_seconds"]
    return taken if taken and now["state"] == "stalled" and age and time.time() - taken.time < age else None


def _answer(run: RunDir) -> StackDump | None:
    attempt = latest_attempt(run)
    logs = run.attempt_logs(attempt.number if attempt else 0)
    # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
    return read_census(logs / files.ASKED) if any(file.name == files.ASKED for file in logs.glob("*.json")) else None


def _group(stack: Stack, waiting: dict[int, str], suspects: set[int], degrees: Degrees) -> dict[str, Any]:
    ranks = set(stack.ranks)
    (main, *others) = stack.threads()
    collectives = sorted({waiting[rank] for rank in ranks if rank in waiting})
    condition, _, activity = stack.state.partition(", in ")
    return {
        "ranks": stack.ranks,
        "hosts": list(dict.fromkeys(stack.nodes or [stack.node])),
        "place": shared_place(stack.ranks, degrees),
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
    if not answer["live"] and (answer["hang"] or now["state"] != "stalled" or time.time() - answer["time"] > age):
        return [advise(run, "See what came of it", "why")] if answer["hang"] else []
    hosts = answer["unanswered"] or list({suspect["host"] for suspect in answer["suspects"]})
    if now["state"] != "stalled":
        return [] if answer["advancing"] else [advise(run, "It is not overdue yet. Look again", "stacks")]
    left = last_known_config(run).resilience.hang_timeout_seconds - age
    when = f" in about {duration(left)}" if left > 0 else ""
    steps = [advise(run, f"It restarts by itself{when}. Watch that", "status", "--watch")]
    if now["slurm_state"] and len(hosts) == 1:
        steps.append(advise(run, f"Or restart now, without {hosts[0]}", "exclude", hosts[0], "--now"))
    return steps
