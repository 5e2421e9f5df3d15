"""Keeps a run's watchdog in Slurm's queue: a job of one CPU that outlives the run's own. `watchdog` is what it runs.

While the run's job runs, the watchdog waits for its end. While that waits in the queue, the watchdog looks in on it.
"""

from __future__ import annotations

import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import k3train
from k3train.config.slurm import SlurmConfig
from k3train.errors import K3Error
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.environment import for_sbatch, partition_of
from k3train.rundir import RunDir

FIRST_LOOK_SECONDS = 60
_SIZE = ("--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--time=15")
_MEMORY = "--mem=2G"
# Some sites refuse a job without these options.
_INHERITED = ("reservation", "wckey", "comment")
_CALL = "import sys; sys.path.insert(0, sys.argv[1]); from k3train.oncall.watchdog import main; main(*sys.argv[2:])"
_SCRIPT = """\
#!/bin/bash
# A node that has lost the run directory is idle, and so a likely place for this job. It then tries others.
if [[ ! -e {run}/run.json ]]; then
    trap "" TERM
    ((${{SLURM_RESTART_COUNT:-0}} < 3)) && scontrol requeue "$SLURM_JOB_ID" &&
        scontrol update "JobId=$SLURM_JOB_ID" "ExcNodeList=$SLURMD_NODENAME"
    exit
fi
exec >>{run}/logs/slurm/watchdog.log 2>&1
{setup}
exec {command}
"""


class WatchdogJob:
    """The watchdog of the job `job`. With ``slurm.watchdog=false`` there is none, and every call does nothing."""

    def __init__(self, run: RunDir, slurm: SlurmConfig, job: str, code: Path | None = None) -> None:
        self._run = run
        self._slurm = slurm
        self._job = job
        self._name = f"k3-watchdog-{job}"
        self._code = code or Path(k3train.__file__).parents[1]

    def schedule(self, seconds: int | None) -> None:
        """Has it start in `seconds`, or for None when the job has ended. Raises `K3Error` if Slurm refuses."""
        if not self._slurm.watchdog:
            return
        dependency = f"afterany:{self._job}" if seconds is None else ""
        begin = f"now+{seconds}" if seconds else "now"
        exclude = exclusion.request(self._run, self._slurm, partition_of(self._slurm)).exclude or ""
        waiting = client.waiting_jobs(self._name)
        for twin in waiting[1:]:
            client.cancel(twin)
        if waiting:
            client.update(waiting[0], Dependency=dependency, StartTime=begin, ExcNodeList=exclude)
        else:
            options = {"dependency": dependency, "begin": begin, "exclude": exclude}
            self._submit([f"--{name}={value}" for name, value in options.items() if value], seconds)

    def cancel(self) -> None:
        with suppress(K3Error):  # It would find nothing to do.
            for job in client.waiting_jobs(self._name) if self._slurm.watchdog else ():
                client.cancel(job)

    def _submit(self, when: list[str], seconds: int | None) -> None:
        slurm = self._slurm.resolved()
        owner = {"partition": slurm.partition, "account": slurm.account, "qos": slurm.qos}
        owner |= {name: slurm.options[name] for name in _INHERITED if name in slurm.sbatch_flags}
        options = [*_SIZE, *when, *(f"--{name}={value}" for name, value in owner.items() if value)]
        options += [f"--job-name={self._name}", "--output=/dev/null", "--requeue"]
        arguments = self._code, self._run, self._job, seconds or 0, time.time() if seconds else 0
        script = _SCRIPT.format(
            run=shlex.quote(str(self._run)),
            setup="\n".join(slurm.setup),
            command=shlex.join([sys.executable, "-P", "-c", _CALL, *map(str, arguments)]),
        )

        # Some sites schedule no memory, and some let no job into a GPU partition without a GPU.
        gres = slurm.sbatch_flags.get("gres") if slurm.gres_gpus else None
        gpu = (
            f"--gres={str(gres).partition(',')[0].rstrip('0123456789').rstrip(':')}:1" if gres else "--gpus-per-node=1"
        )
        refusals = []
        for more in ([_MEMORY], [], [gpu]):
            try:
                return client.submit([*options, *more], script, for_sbatch(slurm))
            except K3Error as error:
                refusals.append(error)
        raise refusals[0]
