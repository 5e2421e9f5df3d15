"""The run directory: the one source of truth about a run. It needs no locks, and each file has one writing host."""

from k3train.rundir.run_dir import RunDir

__all__ = ["RunDir"]
