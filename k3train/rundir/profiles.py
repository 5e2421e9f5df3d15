"""``profiles/``: profiler traces, and the request by which ``k3 profile`` asks a live run for them."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir

REQUEST = "profile"


@dataclass(frozen=True)
class ProfileRequest:
    """Asks for a trace of the next `steps` steps on `ranks`. The event that answers it carries its `id`."""

    id: str
    steps: int
    ranks: list[int]


def request_profile(run: RunDir, request: ProfileRequest) -> None:
    """Asks the live run for a profile."""
    run.request(REQUEST, **asdict(request))


def read_profile_request(run: RunDir) -> ProfileRequest:
    """Reads the pending request. Raises `InputError` if it is malformed."""
    file = run.request_file(REQUEST)
    value = file.read_json()
    try:
        return ProfileRequest(str(value["id"]), int(value["steps"]), [int(rank) for rank in value["ranks"]])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} was not written by k3 profile") from None


def trace_file(step: int, rank: int) -> str:
    """Returns the path of a rank's trace, relative to the run directory."""
    return f"profiles/step-{step:08d}/rank-{rank:05d}.json.gz"
