"""The entry point of a submitted job's batch script."""

from __future__ import annotations

import os
import signal
import sys

from k3train.errors import K3Error
from k3train.launch.common.subprocesses import die_with, handle_stop_signals


def run_job(path: str, ranks: int) -> None:
    """Supervises the run at `path`, with `ranks` ranks on each node.

    It first replaces submitit's signal handlers, which ignore SIGTERM and requeue the job before any save. The slow
    imports come after that.
    """
    signals: list[int] = []
    handle_stop_signals(signals.append)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    die_with(os.getppid())

    from k3train.launch.slurm.launcher import SlurmLauncher
    from k3train.launch.supervisor.supervisor import Supervisor
    from k3train.rundir import RunDir

    try:
        config = RunDir(path).config()
        Supervisor(config, SlurmLauncher(config, ranks), signals).run()
    except K3Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
