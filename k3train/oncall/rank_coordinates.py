"""Gives a rank's coordinates along the pp, dp, cp, tp and ep axes.

This repeats the rank order of `parallel.mesh`, which cannot be imported without torch.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from k3train.rundir import RunDir
from k3train.rundir.lease import attempt_folder
from k3train.rundir.salvage import last_known_config
from k3train.storage import locate
from k3train.storage.records import UNREADABLE, as_record

Degrees = dict[str, int]  # The size of each parallel axis.
_AXES = ("pp", "dp", "cp", "tp", "ep")


def degrees_of(run: RunDir, attempt: int) -> Degrees:
    """Returns the parallel degrees of one attempt, which may differ from the run's current ones."""
    file = locate(attempt_folder(run, attempt) / "config.json")
    with suppress(KeyError, *UNREADABLE):
        parallel = file.read_json()["parallel"]
        return {axis: max(as_record(parallel[axis] or 1, int, file), 1) for axis in _AXES}
    settings = last_known_config(run).parallel
    return {axis: getattr(settings, axis) or 1 for axis in _AXES}


def coordinates_of(rank: int, degrees: Degrees) -> dict[str, int]:
    """Returns a rank's index along each axis. tp varies fastest, then cp, dp and pp. ep groups ranks within a stage."""
    tp = degrees["tp"]
    cp = degrees["cp"]
    dp = degrees["dp"]
    stage, rank_in_stage = divmod(rank, tp * cp * dp)
    return {
        "pp": stage,
        "dp": rank_in_stage // (tp * cp),
        "cp": rank_in_stage // tp % cp,
        "tp": rank_in_stage % tp,
        "ep": rank_in_stage % degrees["ep"],
    }


def shared_coordinates(ranks: Iterable[int], degrees: Degrees) -> dict[str, int]:
    """Returns the coordinates that all of `ranks` have in common. Axes of size 1 are left out."""
    first, *others = (coordinates_of(rank, degrees) for rank in ranks)
    return {
        axis: index
        for axis, index in first.items()
        if degrees[axis] > 1 and all(other[axis] == index for other in others)
    }
