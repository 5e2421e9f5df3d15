"""Asks a live run to trace its next steps."""

from __future__ import annotations

import re
import uuid
from typing import Any

from k3train.config.parallel_checks import world_size
from k3train.errors import InputError, K3Error
from k3train.oncall.control import pauses
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, ProfileFailed
from k3train.rundir.profiles import REQUEST, ProfileRequest, wish_for
from k3train.rundir.salvage import last_known_config
from k3train.rundir.timing import read_timing

_LIVE = ("running", "stalled")


def choose_ranks(run: RunDir, text: str | None) -> list[int]:
    """By default the first, and the slowest if one holds the others up."""
    count = world_size(last_known_config(run))
    if text is None:
        timing = read_timing(run)
        return sorted({0, timing["slowest"]["rank"] % count if timing and timing["cause"] else 0})
    ranks: set[int] = set()
    for part in [f"0-{count - 1}"] if text == "all" else text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        if not match or (first := int(match[1])) > (last := int(match[2] or match[1])):
            raise InputError(f"--ranks {text} is not a list such as 0,8-15, nor 'all'")
        if last >= count:
            raise InputError(f"--ranks {text} names rank {last}, but the last rank of {run} is {count - 1}")
        ranks.update(range(first, last + 1))
    return sorted(ranks)


def trace(run: RunDir, steps: int, ranks: list[int], timeout: float) -> dict[str, Any] | None:
    """The first step, how many, the files and the errors. A timeout of 0 only asks."""
    if (now := status(run))["state"] not in _LIVE:
        raise InputError(f"{run} is {now['state']}, so it has no next steps to trace. --steps 0 shows its last times.")
    wish = ProfileRequest(uuid.uuid4().hex, steps, ranks)
    offset = run.events.size()
    taken_by = None
    wish_for(run, wish)
    if timeout == 0:
        return None
    for _ in pauses(timeout):
        now = status(run)
        waiting = run.requested(REQUEST)
        for event, offset in run.events.read(offset):  # noqa: B020, B007
            if isinstance(event, Profiled) and event.id == wish.id:
                files = [str(run.path / name) for name in event.files]
                return {"step": event.step, "steps": event.steps, "files": files, "errors": event.errors}
            if isinstance(event, ProfileFailed) and event.id in (None, wish.id):
                raise K3Error(f"tracing failed: {event.reason}")
        if now["state"] not in _LIVE:
            run.withdraw(REQUEST)
            raise K3Error(f"{run} is {now['state']}, and was not traced")
        if not waiting and (taken_by := taken_by or now["attempt"]) != now["attempt"]:
            raise K3Error(f"{run} restarted during the trace: see k3 why {run}")
    raise K3Error(f"{run} has no trace after {timeout:g} s. It will be in {run.path / 'profiles'} once the steps end.")
