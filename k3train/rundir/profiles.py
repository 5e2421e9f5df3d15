"""``profiles/``: traces of some steps on some ranks, and the request for them."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from k3train.errors import InputError
from k3train.rundir.run_dir import RunDir

REQUEST = "profile"


@dataclass(frozen=True)
class ProfileRequest:
    id: str
    steps: int
    ranks: list[int]


def wish_for(run: RunDir, wish: ProfileRequest) -> None:
    run.request(REQUEST, **asdict(wish))


def wished_for(run: RunDir) -> ProfileRequest:
    file = run.request_file(REQUEST)
    value = file.read_json()
    try:
        return ProfileRequest(str(value["id"]), int(value["steps"]), [int(rank) for rank in value["ranks"]])
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{file} was not written by k3 profile") from None


def trace_file(step: int, rank: int) -> str:
    """Relative to the run directory."""
    return f"profiles/step-{step:08d}/rank-{rank:05d}.json.gz"
