"""The process that runs a rehearsal, a dry run of a job on fake tensors.

It rehearses each pipeline rank in a fork, and compares what the forks found.
"""

from __future__ import annotations

import functools
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from k3train.config import Config
from k3train.config.parallel_checks import uses_ulysses
from k3train.errors import K3Error
from k3train.parallel.context.ulysses import import_deepspeed
from k3train.planner.dry_run.errors import check_transfers
from k3train.planner.dry_run.options import DryRunOptions
from k3train.planner.dry_run.rank import RankDryRun
from k3train.planner.dry_run.shard_check import Shapes, index_of, whole_shapes
from k3train.planner.dry_run.tracing import trace_rank
from k3train.planner.fit import distinct_phases
from k3train.planner.trace.events import StepTrace

T = TypeVar("T")
Progress = Callable[[str], None]
Reading = dict[str, Any]
_EVIDENCE = "transfers", "outlines", "tensors"  # Keys that are only compared here, and not reported.


def rehearse_job(config: Config, options: DryRunOptions, progress: Progress) -> dict[str, Any]:
    """Rehearses the pipeline ranks, `options.processes` at a time, and returns the job's results."""
    torch.set_num_threads(1)
    if uses_ulysses(config):
        import_deepspeed()  # Once for all forks, and before tensors are faked.
    found: dict[str, Any] = {}
    if options.measured:
        shapes = whole_shapes(config)

        def measure(index: int, report: Progress) -> list[Reading]:
            return RankDryRun(config, options, index, report).rehearse(shapes)

        found = _compared(config, _in_forks(measure, options, progress), shapes)
    if options.traced:
        ranks = _in_forks(functools.partial(trace_rank, config, options), options, progress)
        found["trace"] = StepTrace(config, distinct_phases(config)[0], options.media_share, ranks)
    return found


def _run_fork(work: Callable[[int, Progress], Any], index: int, pipe: Any) -> None:
    try:
        pipe.send(work(index, pipe.send))
    except K3Error as fault:
        pipe.send(fault)
    os._exit(0)


def _in_forks(work: Callable[[int, Progress], T], options: DryRunOptions, progress: Progress) -> list[T]:
    """Calls `work` for each of the pipeline ranks in a fork of its own, and returns the results in their order."""
    context = multiprocessing.get_context("fork")
    waiting = list(options.pipeline_ranks)
    running = dict[Any, tuple[int, Any]]()
    by_rank = dict[int, T]()
    try:
        while waiting or running:
            while waiting and len(running) < options.processes:
                index = waiting.pop(0)
                pipe, its_end = context.Pipe(duplex=False)
                process = context.Process(target=_run_fork, args=(work, index, its_end))
                process.start()
                its_end.close()
                running[pipe] = index, process
            for ready in multiprocessing.connection.wait(running):
                message = _next_message(ready, *running[ready])
                if isinstance(message, str):
                    progress(message)
                else:
                    index, process = running.pop(ready)
                    by_rank[index] = message
                    process.join()
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    return [by_rank[index] for index in sorted(by_rank)]


def _next_message(pipe: Any, index: int, process: Any) -> Any:
    """Returns a fork's next message, which is a line of progress or its results. Its error is raised."""
    try:
        message = pipe.recv()
    except EOFError:
        process.join()
        raise K3Error(f"the rehearsal of pipeline rank {index} ended with status {process.exitcode}") from None
    if isinstance(message, K3Error):
        raise message
    return message


def _compared(config: Config, by_rank: list[list[Reading]], shapes: Shapes) -> dict[str, Any]:
    """Checks the ranks' transfers and shards against each other, and merges their results."""
    pp = config.parallel.pp
    firsts = [readings[0] for readings in by_rank]
    stages = {reading["stage"] + pp * n for reading in firsts for n in range(config.parallel.virtual_stages)}
    ordered: list[Reading] = []
    for together in zip(*by_rank, strict=True):
        check_transfers({key: sent for reading in together for key, sent in reading["transfers"].items()}, stages)
        ordered += [{key: value for key, value in reading.items() if key not in _EVIDENCE} for reading in together]
    complete = len(by_rank) == pp
    return {
        "stages": ordered,
        "peers": max(reading["peers"] for reading in ordered),
        "checkpoint_bytes": sum(reading["checkpoint_bytes"] for reading in firsts) if complete else None,
        "index_bytes": len(index_of(firsts, shapes)) if complete else None,
    }


def _end_with_the_input() -> None:
    """Kills this process group when standard input closes, so that a killed caller leaves nothing running."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main(descriptor: int) -> None:
    """Reads a job from its input, and writes messages to `descriptor`. It leads a process group of its own."""
    config, options = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_input, daemon=True).start()
    messages = multiprocessing.connection.Connection(descriptor, readable=False)
    try:
        messages.send(rehearse_job(config, options, messages.send))
    except K3Error as error:
        messages.send(error)
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
