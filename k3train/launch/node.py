"""The process that loads torch once, forks this launcher's ranks, and ends them all if one fails."""

from __future__ import annotations

import faulthandler
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from k3train.config import Config
from k3train.config.loader import from_dict
from k3train.errors import EXIT_FAILED, EXIT_STOPPED, K3Error
from k3train.launch.children import STOP_SIGNALS, die_with, leave, signals_held
from k3train.launch.placement import Placement
from k3train.rundir.checkpoints import Checkpoint
from k3train.rundir.failures import report_failure
from k3train.storage import locate


def killed_by(status: int) -> str:
    name = signal.Signals(-status).name
    return f"was killed by {name}" + (" (out of memory, or by hand)" if name == "SIGKILL" else "")


class Node:
    def __init__(self, order: dict[str, Any]) -> None:
        self._order, self._config = order, from_dict(order["config"])
        self._placement, self._logs = Placement(**order["placement"]), Path(order["logs"])
        self._signalled = False
        self._ranks: list[Any] = []

    def _on_signal(self, number: int, _: object) -> None:
        """Only a flag: the ranks agree on it at the end of a step, and save then."""
        self._signalled = True
        for process in self._ranks:
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)

    def run(self) -> int:
        faulthandler.enable()
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        if self._placement.ranks == 1:
            return self._rank(0)
        # A library may start CUDA as it is imported, and CUDA does not survive a fork.
        importlib.import_module("k3train.orchestrator.loop" if self._config.train.device == "cpu" else "torch")
        with signals_held():
            for index in range(self._placement.ranks):
                process = multiprocessing.get_context("fork").Process(target=self._forked, args=(index, os.getpid()))
                process.start()
                self._ranks.append(process)
        return self._wait()

    def _wait(self) -> int:
        running = {process.sentinel: (index, process) for index, process in enumerate(self._ranks)}
        status = 0
        while running and status in (0, EXIT_STOPPED):
            ended = [running.pop(sentinel) for sentinel in multiprocessing.connection.wait(running)]
            for index, process in ended:
                process.join()
                self._ranks = [other for other in self._ranks if other is not process]
                if process.exitcode < 0:
                    rank = self._placement.first_rank + index
                    report_failure(
                        self._logs, rank, killed_by(process.exitcode), EXIT_FAILED, explained=False, killed=True
                    )
                if status in (0, EXIT_STOPPED):
                    status = EXIT_FAILED if process.exitcode < 0 else process.exitcode
        for _, process in running.values():
            process.kill()
            process.join()
        return status

    def _forked(self, index: int, parent: int) -> None:
        die_with(parent)
        self._ranks = []
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        leave(self._rank(index))

    def _rank(self, index: int) -> int:
        rank = self._placement.first_rank + index
        try:
            return self._work(self._config, rank, self._placement.first_local_rank + index)
        except K3Error as error:
            report_failure(self._logs, rank, str(error), error.exit_code, explained=True)
            print(f"rank {rank}: {error}", file=sys.stderr)
            return error.exit_code
        except Exception as error:
            summary = f"raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            report_failure(self._logs, rank, summary, EXIT_FAILED, explained=False)
            print(f"rank {rank}: {traceback.format_exc()}", file=sys.stderr)
            return EXIT_FAILED

    def _work(self, config: Config, rank: int, local_rank: int) -> int:
        import torch
        import torch.distributed as dist

        from k3train.orchestrator.evaluation import evaluate
        from k3train.orchestrator.loop import Loop
        from k3train.orchestrator.process import choose_device, join
        from k3train.parallel.mesh import Mesh

        order, store, device = self._order, None, choose_device(config, local_rank)
        if order["host"]:
            timeout = timedelta(seconds=config.parallel.timeout_seconds)
            listener = order["listener"] if rank == 0 else None
            store = dist.TCPStore(
                order["host"], order["port"], None, rank == 0, timeout, False, master_listen_fd=listener
            )
        join(config, device, store, rank, self._placement.world_size)
        mesh, status = Mesh(config.parallel, device), 0
        if task := order["evaluate"]:
            checkpoint = task["folder"] and Checkpoint(locate(task["folder"]), task["step"])
            result = evaluate(config, mesh, checkpoint, task["sequences"])
            if rank == 0:
                locate(self._logs / "result.json").write_json(result)
        else:
            status = Loop(config, mesh, order["attempt"], lambda: self._signalled).run()
        # No rank may leave while another still needs it, or rank 0's store.
        mesh.world.all_reduce(torch.zeros(1, device=device)).item()
        return status


def main() -> int:
    return Node(json.load(sys.stdin)).run()
