"""A side job: scores one held checkpoint with the run's own settings, and then starts whatever is due next.

Usage: ``python -m k3train.workflows.benchmarks.side_job RUN RUN_ID STEP COURSE TRY slurm|local [PAUSE]``.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from k3train.config.secrets import redact
from k3train.errors import EXIT_FAILED, K3Error
from k3train.launch.benchmarks.job_config import side_job_config, with_model
from k3train.launch.benchmarks.liveness import HEARTBEAT_SECONDS
from k3train.launch.benchmarks.scheduler import advance, called_off, held_checkpoints
from k3train.launch.benchmarks.sidecar import SideJobEvents
from k3train.launch.common.messages import RunBenchmarks
from k3train.launch.common.subprocesses import handle_stop_signals
from k3train.monitoring.state import state_of
from k3train.orchestrator.pretrained_source import PretrainedSource
from k3train.rundir import RunDir
from k3train.rundir.lease import latest_number
from k3train.rundir.side_jobs import SideJob, SideJobEnd
from k3train.signals import STOP_SIGNALS
from k3train.workflows.benchmarks.scoring import as_evaluation, score_in_job, store


def main(path: str, run_id: str, step: str, course: str, number: str, where: str, pause: str = "0") -> int:
    """Runs one try, and returns the exit status."""
    job = SideJob(RunDir(path), int(step), int(course), int(number))
    on_slurm = where == "slurm"
    if not on_slurm:
        _yield_to_training()
        threading.Thread(target=_beat, args=[job], daemon=True).start()
    try:
        handle_stop_signals(_raise_stopped)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # The sidecar that started it has them blocked.
        time.sleep(float(pause))
        end = _score(job, run_id, on_slurm=on_slurm)
    except Exception as error:
        if not isinstance(error, K3Error | OSError):
            traceback.print_exc()
        start = job.start()
        end = SideJobEnd(time.time(), redact(str(error) or repr(error)), gave_up=bool(start and start.is_last_try))
    handle_stop_signals(lambda _: None)
    print("\n".join(f"{name} {value:.4f}" for name, value in end.scores.items()) or end.reason, flush=True)
    if not _is_same_run(job.run, run_id):
        return EXIT_FAILED
    job.write_end(end, by_the_job=True)
    advance(job.run, on_slurm=on_slurm)
    if state_of(job.run).name in ("finished", "stopped", "failed"):  # So no sidecar records the events.
        events = SideJobEvents(job.run)
        events.read()
        events.record_missing(lambda event: job.run.record(latest_number(job.run), event))
    return EXIT_FAILED if end.reason and not end.called_off else 0


def _score(job: SideJob, run_id: str, *, on_slurm: bool) -> SideJobEnd:
    _check_same_run(job.run, run_id)
    held = held_checkpoints(job.run).get((job.step, job.course))
    run_config = job.run.config()
    settings = run_config.benchmarks
    if held is None or job.end() or not settings.tasks:
        return called_off()
    config = with_model(side_job_config(run_config, on_slurm=on_slurm), PretrainedSource.of_checkpoint(held[0]))
    result = score_in_job(config, RunBenchmarks(), job.folder, on_slurm=on_slurm)
    handle_stop_signals(lambda _: None)
    evaluation = as_evaluation(result, job.step, job.course, settings, settings)
    _check_same_run(job.run, run_id)
    store(job.run, evaluation)
    main_scores = {name: score.value for name, score in evaluation.by_name().items() if not score.is_subtask}
    return SideJobEnd(time.time(), scores={name: value for name, value in main_scores.items() if value is not None})


def _is_same_run(run: RunDir, run_id: str) -> bool:
    """Returns whether the folder still holds the run. It may have been deleted, and used for another."""
    return run.exists() and run.identity().id == run_id


def _check_same_run(run: RunDir, run_id: str) -> None:
    if not _is_same_run(run, run_id):
        raise K3Error(f"{run} no longer holds the run that asked for these scores")


def _yield_to_training() -> None:
    """Takes only the CPU time that training leaves, and has Linux kill this job first if memory runs out."""
    os.nice(19)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _raise_stopped(number: int) -> None:
    raise K3Error(f"it was stopped by {signal.Signals(number).name}")


def _beat(job: SideJob) -> None:
    """Touches the try's folder for as long as the process lives, for those who look from another machine."""
    while True:
        with suppress(OSError):
            os.utime(job.folder)
        time.sleep(HEARTBEAT_SECONDS)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
