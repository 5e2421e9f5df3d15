"""A rank's place in the mesh, by the order of `parallel.mesh`, which needs torch."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.rundir.records import UNREADABLE, as_record
from k3train.rundir.salvage import last_known_config
from k3train.storage import locate

Degrees = dict[str, int]
_AXES = ("pp", "dp", "cp", "tp", "ep")


def degrees_of(run: RunDir, attempt: int) -> Degrees:
    """A later attempt may have had another layout."""
    file = locate(attempt_folder(run, attempt) / "config.json")
    with suppress(KeyError, *UNREADABLE):
        parallel = file.read_json()["parallel"]
        return {axis: max(as_record(parallel[axis] or 1, int, file), 1) for axis in _AXES}
    settings = last_known_config(run).parallel
    return {axis: getattr(settings, axis) or 1 for axis in _AXES}


def place_of(rank: int, degrees: Degrees) -> dict[str, int]:
    tp = degrees["tp"]
    cp = degrees["cp"]
    dp = degrees["dp"]
    stage, within = divmod(rank, tp * cp * dp)
    return {
        "pp": stage,
        "dp": within // (tp * cp),
        "cp": within // tp % cp,
        "tp": within % tp,
        "ep": within % degrees["ep"],
    }


def shared_place(ranks: Iterable[int], degrees: Degrees) -> dict[str, int]:
    """Along those axes of the job on which all of `ranks` have the same."""
    first, *others = (place_of(rank, degrees) for rank in ranks)
    return {axis: at for axis, at in first.items() if degrees[axis] > 1 and all(other[axis] == at for other in others)}
