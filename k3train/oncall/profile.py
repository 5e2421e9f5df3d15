"""``k3 profile``: asks a live run to trace its next steps with torch's profiler, and waits for the files."""

from __future__ import annotations

import re
import uuid
from typing import Any

from k3train.config.parallel_checks import world_size
from k3train.errors import InputError, K3Error
from k3train.oncall.polling import poll
from k3train.oncall.status import status
from k3train.rundir import RunDir
from k3train.rundir.events import Profiled, ProfileFailed
from k3train.rundir.profiles import REQUEST, ProfileRequest, request_profile
from k3train.rundir.salvage import last_known_config
from k3train.rundir.timing import read_timing

_LIVE_STATES = ("running", "stalled")


def choose_ranks(run: RunDir, text: str | None) -> list[int]:
    """Parses ``--ranks``. The default is rank 0, and also the slowest rank if one is holding the others up."""
    count = world_size(last_known_config(run))
    if text is None:
        timing = read_timing(run)
        if timing and timing["cause"]:
            return sorted({0, timing["slowest"]["rank"] % count})
        return [0]
    if text == "all":
        return list(range(count))
    ranks: set[int] = set()
    for part in text.split(","):
        # One rank, such as "3", or an inclusive range, such as "8-15".
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise InputError(f"--ranks {text} is not a list such as 0,8-15, nor 'all'")
        if span[-1] >= count:
            raise InputError(f"--ranks {text} names rank {span[-1]}, but the last rank of {run} is {count - 1}")
        ranks.update(span)
    return sorted(ranks)


def trace(run: RunDir, steps: int, ranks: list[int], timeout: float) -> dict[str, Any] | None:
    """Has `ranks` trace the next `steps` steps, and waits for that. A `timeout` of 0 only asks, and returns None.

    The result has the first ``step``, the number of ``steps``, the trace ``files``, and the ``errors`` of ranks that
    failed.
    """
    now = status(run)
    if now["state"] not in _LIVE_STATES:
        raise InputError(f"{run} is {now['state']}, so it has no next steps to trace. --steps 0 shows its last times.")
    request = ProfileRequest(uuid.uuid4().hex, steps, ranks)
    offset = run.events.size()
    tracing_attempt = None  # The attempt that has taken the request.
    request_profile(run, request)
    if timeout == 0:
        return None
    for _ in poll(timeout):
        now = status(run)
        is_pending = run.requested(REQUEST)
        for event, end in run.events.read(offset):
            offset = end
            if isinstance(event, Profiled) and event.id == request.id:
                files = [str(run.path / name) for name in event.files]
                return {"step": event.step, "steps": event.steps, "files": files, "errors": event.errors}
            if isinstance(event, ProfileFailed) and event.id in (None, request.id):
                raise K3Error(f"tracing failed: {event.reason}")
        if now["state"] not in _LIVE_STATES:
            run.clear_request(REQUEST)
            raise K3Error(f"{run} is {now['state']}, and was not traced")
        if not is_pending:
            tracing_attempt = tracing_attempt or now["attempt"]
            if tracing_attempt != now["attempt"]:
                raise K3Error(f"{run} restarted during the trace: see k3 why {run}")
    raise K3Error(f"{run} has no trace after {timeout:g} s. It will be in {run.path / 'profiles'} once the steps end.")
