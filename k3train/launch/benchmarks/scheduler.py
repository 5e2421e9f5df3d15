"""Keeps a side job going for each checkpoint that is held for its scores, until it has them or is given up.

All state is in the run directory, and `advance` may run anywhere at any time. The supervisor's sidecar calls it while
the run trains, and each side job as it ends, so that the work goes on after training.
"""

from __future__ import annotations

import socket
import subprocess
import sys
import time
from dataclasses import replace

import psutil

from k3train.checkpoint.store.holds import BENCHMARK_HOLD, BenchmarkHold, benchmark_hold
from k3train.checkpoint.store.tiers import Checkpoint, Tier
from k3train.config import Config
from k3train.config.secrets import redact
from k3train.errors import K3Error
from k3train.launch.benchmarks import liveness
from k3train.rundir import RunDir
from k3train.rundir.rollbacks import RollbackHistory
from k3train.rundir.side_jobs import SideJob, SideJobEnd, SideJobStart, last_side_jobs

_JOB_MODULE = "k3train.workflows.benchmarks.side_job"
# Lowers a side job's priority, so that it does not take the nodes for which a requeued training job waits.
_SLURM_NICE = "10000"


def held_checkpoints(run: RunDir) -> dict[tuple[int, int], tuple[Checkpoint, BenchmarkHold]]:
    """Returns the checkpoints that await their scores, with their holds, by step and course."""
    history = RollbackHistory.of(run)
    holds = ((checkpoint, benchmark_hold(checkpoint)) for checkpoint in Tier.shared(run).folders())
    return {(c.step, history.course_of(c.step)): (c, hold) for c, hold in holds if hold and c.is_committed()}


def advance(run: RunDir, *, on_slurm: bool) -> None:
    """Notes the side jobs that have died, ends those that are not wanted, releases holds, and starts what is due."""
    config = run.config()
    # The jobs are listed first. A job is started after its hold is made, and records its end before that is released.
    jobs = last_side_jobs(run)
    held = held_checkpoints(run)
    for file in run.path.glob(f"rolled-back-*/step-*/{BENCHMARK_HOLD}"):
        file.unlink(missing_ok=True)
    running = []
    for key, job in jobs.items():
        if job.end() is None and (key not in held or not config.benchmarks.tasks):
            _stop(job, called_off())
        elif job.end() is None and not _note_death(job):
            running.append(job)

    for key, (checkpoint, hold) in held.items():
        last = jobs.get(key) or SideJob(run, *key, number=0)
        end = last.end() if last.number > hold.earlier_tries else None
        following = replace(last, number=last.number + 1)
        if not config.benchmarks.tasks or (end and (end.reason is None or end.gave_up)):
            (checkpoint.folder / BENCHMARK_HOLD).remove()
        elif time.time() - hold.time > 3600 * config.benchmarks.hold_hours:
            reason = f"no side job has scored it within benchmarks.hold_hours={config.benchmarks.hold_hours:g}"
            if last in running or following.claim():
                _stop(last if last in running else following, SideJobEnd(time.time(), reason, gave_up=True))
                (checkpoint.folder / BENCHMARK_HOLD).remove()
        elif last not in running and (on_slurm or not running):  # A local run has one side job at a time.
            pause = max(0.0, end.time + config.benchmarks.retry_seconds - time.time()) if end else 0.0
            if pause and not _has_started(last):  # Slurm has refused it, and would again.
                continue
            is_last_try = following.number - hold.earlier_tries >= config.benchmarks.max_tries
            if _start(following, config, SideJobStart(time.time(), on_slurm, is_last_try), pause):
                running.append(following)
            elif is_last_try:
                (checkpoint.folder / BENCHMARK_HOLD).remove()


def called_off() -> SideJobEnd:
    return SideJobEnd(time.time(), "its scores are no longer wanted", called_off=True)


def call_off(run: RunDir, step: int) -> None:
    """Ends the side job of a checkpoint whose hold a person has released."""
    for job in last_side_jobs(run).values():
        if job.step == step and job.end() is None:
            _stop(job, called_off())


def _has_started(job: SideJob) -> bool:
    start = job.start()
    return start is not None and start.name is not None


def _stop(job: SideJob, end: SideJobEnd) -> None:
    job.write_end(end, by_the_job=False)
    liveness.cancel(job)


def _note_death(job: SideJob) -> bool:
    """Returns whether a try's job is gone, and records that unless the job has just done so."""
    cause = liveness.cause_of_death(job)
    if cause and job.end() is None:
        start = job.start()
        reason = f"{cause}. Its log is {job.log}" if job.log.exists() else cause
        job.write_end(SideJobEnd(time.time(), reason, gave_up=bool(start and start.is_last_try)), by_the_job=False)
    return cause is not None


def _start(job: SideJob, config: Config, start: SideJobStart, pause: float) -> bool:
    """Starts a try after `pause` seconds, unless someone else has. Returns False if it could not be started."""
    if not job.claim():
        return True
    job.write_start(start)
    command = ["-P", "-m", _JOB_MODULE, *map(str, (job.run, job.run.identity().id, job.step, job.course, job.number))]
    try:
        start = _submit(job, config, start, command, pause) if start.on_slurm else _spawn(job, start, command, pause)
    except (K3Error, OSError) as error:
        reason = redact(f"its side job cannot be started: {error}")
        _stop(job, SideJobEnd(time.time(), reason, gave_up=start.is_last_try))  # A slow sbatch may have succeeded.
        return False
    job.write_start(start)
    return True


def _submit(job: SideJob, config: Config, start: SideJobStart, command: list[str], pause: float) -> SideJobStart:
    from k3train.launch.benchmarks import slurm_job
    from k3train.launch.benchmarks.job_config import side_job_config

    options = {"job-name": job.slurm_name, "nice": _SLURM_NICE, "begin": f"now+{round(pause)}" if pause else ""}
    job_id = slurm_job.submit(side_job_config(config, on_slurm=True), [*command, "slurm"], job.log, options)
    return replace(start, job=job_id)


def _spawn(job: SideJob, start: SideJobStart, command: list[str], pause: float) -> SideJobStart:
    """Starts a process in a session of its own, so that it outlives ``k3 train`` and gets none of its Ctrl-Cs."""
    with open(job.log, "ab") as log:
        process = psutil.Popen(
            [sys.executable, *command, "local", str(pause)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    return replace(start, host=socket.gethostname(), pid=process.pid, process_began=process.create_time())
