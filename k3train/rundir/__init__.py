"""The files of a run directory, which is the one source of truth about a run.

It needs no locks, so it works on NFS and Lustre: each file is written by one host. Start with `RunDir`.
"""

from k3train.rundir.run_dir import RunDir

__all__ = ["RunDir"]
