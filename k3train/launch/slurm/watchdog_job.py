"""Queues a run's watchdog: a job of one CPU that outlives the run's own job. It runs `k3train.oncall.watchdog`.

While the run's job runs, the watchdog waits for its end. While that job is queued, the watchdog checks it from time to
time.
"""

from __future__ import annotations

import shlex
import sys
import time
from contextlib import suppress

from k3train.config.slurm import SlurmConfig
from k3train.errors import K3Error
from k3train.launch.slurm import client, exclusion
from k3train.launch.slurm.code_snapshot import CodeSnapshot
from k3train.launch.slurm.environment import for_sbatch, partition_of
from k3train.rundir import RunDir

FIRST_LOOK_SECONDS = 60  # From a submission or a requeue until the watchdog first checks the queued job.
_SIZE = ("--nodes=1", "--ntasks=1", "--cpus-per-task=1", "--time=15")
_MEMORY = "--mem=2G"
# Some sites refuse a job without these options.
_INHERITED = ("reservation", "wckey", "comment")
_CALL = (
    "import sys; sys.path[:0] = sys.argv[1].split(':'); from k3train.oncall.watchdog import main; main(*sys.argv[2:])"
)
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
    """The watchdog of the job `job`. It runs `code`, which by default is the code of this process.

    With ``slurm.watchdog=false`` there is none, and every call does nothing.
    """

    def __init__(self, run: RunDir, slurm: SlurmConfig, job: str, code: CodeSnapshot | None = None) -> None:
        self._run = run
        self._slurm = slurm
        self._job = job
        self._name = f"k3-watchdog-{job}"
        self._code = code or CodeSnapshot.running()

    def schedule(self, seconds: int | None) -> None:
        """Has the watchdog start in `seconds`, or with None once the job has ended.

        One that is queued already is updated. Raises `K3Error` if Slurm refuses.
        """
        if not self._slurm.watchdog:
            return
        dependency = f"afterany:{self._job}" if seconds is None else ""
        begin = f"now+{seconds}" if seconds else "now"
        exclude = exclusion.request(self._run, self._slurm, partition_of(self._slurm)).exclude or ""
        waiting = client.waiting_jobs(self._name)
        for duplicate in waiting[1:]:
            client.cancel(duplicate)
        if waiting:
            client.update(waiting[0], Dependency=dependency, StartTime=begin, ExcNodeList=exclude)
        else:
            options = {"dependency": dependency, "begin": begin, "exclude": exclude}
            self._submit([f"--{name}={value}" for name, value in options.items() if value], seconds)

    def cancel(self) -> None:
        """Takes the watchdog out of the queue. If Slurm refuses, it runs and finds nothing to do."""
        if not self._slurm.watchdog:
            return
        with suppress(K3Error):
            for job in client.waiting_jobs(self._name):
                client.cancel(job)

    def _submit(self, when: list[str], seconds: int | None) -> None:
        """Submits a new watchdog, with the sbatch options `when`."""
        slurm = self._slurm.resolved()
        owner = {"partition": slurm.partition, "account": slurm.account, "qos": slurm.qos}
        owner |= {name: slurm.options[name] for name in _INHERITED if name in slurm.sbatch_flags}
        options = [*_SIZE, *when, *(f"--{name}={value}" for name, value in owner.items() if value)]
        options += [f"--job-name={self._name}", "--output=/dev/null", "--requeue"]
        last_seen_queued = time.time() if seconds else 0
        arguments = self._code.python_path(), self._run, self._job, seconds or 0, last_seen_queued
        script = _SCRIPT.format(
            run=shlex.quote(str(self._run)),
            setup="\n".join(slurm.setup),
            command=shlex.join([sys.executable, "-P", "-c", _CALL, *map(str, arguments)]),
        )

        # It is submitted with a memory request, failing that without one, and last with one GPU: some sites schedule no
        # memory, and some let no job into a GPU partition without a GPU.
        gres = slurm.sbatch_flags.get("gres") if slurm.gres_gpus else None
        one_gpu = "--gpus-per-node=1"
        if gres:
            kind = str(gres).partition(",")[0].rstrip("0123456789").rstrip(":")  # Such as gpu:h100, without its count.
            one_gpu = f"--gres={kind}:1"
        refusals = []
        for more in ([_MEMORY], [], [one_gpu]):
            try:
                client.submit([*options, *more], script, for_sbatch(slurm))
                return
            except K3Error as error:
                refusals.append(error)
        raise refusals[0]
