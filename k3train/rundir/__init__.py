"""The run directory: the one source of truth about a run. It needs no locks, and each file has one writing host."""

from k3train.rundir.layout import RunDir

__all__ = ["RunDir"]
