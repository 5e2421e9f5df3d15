"""Which ranks this launcher starts, and how they find the others."""

from __future__ import annotations

import ipaddress
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3train.errors import K3Error
from k3train.storage import locate

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    kind: str  # local, slurm or torchrun
    world_size: int
    ranks: int  # Started by this launcher.
    first_rank: int = 0
    first_local_rank: int = 0
    ranks_on_node: int = 0
    job: str | None = None
    restarts: int = 0
    token: str = ""  # The same for all launchers of one srun, and different for the next.

    @property
    def leads(self) -> bool:
        return self.first_rank == 0

    @classmethod
    def local(cls, ranks: int) -> Placement:
        return cls("local", ranks, ranks, ranks_on_node=ranks)

    @classmethod
    def slurm_task(cls, ranks: int, env: Mapping[str, str] = os.environ) -> Placement:
        """This task of an srun, which starts `ranks` ranks."""
        tasks, restarts = int(env["SLURM_STEP_NUM_TASKS"]), int(env.get("SLURM_RESTART_COUNT", 0))
        return cls(
            "slurm",
            tasks * ranks,
            ranks,
            int(env["SLURM_PROCID"]) * ranks,
            int(env["SLURM_LOCALID"]) * ranks,
            -(-tasks // int(env["SLURM_STEP_NUM_NODES"])) * ranks,
            env["SLURM_JOB_ID"],
            restarts,
            f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}.{restarts}.{env.get('SLURM_SRUN_COMM_PORT', 0)}",
        )

    @classmethod
    def inherited(cls, env: Mapping[str, str] = os.environ) -> Placement | None:
        """This process as one rank of a job that torchrun or srun has started, if it is one."""
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            local_rank, on_node = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            return cls("torchrun", int(env["WORLD_SIZE"]), 1, int(env["RANK"]), local_rank, on_node)
        return cls.slurm_task(1, env) if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 else None

    def threads_per_rank(self, env: Mapping[str, str] = os.environ) -> int:
        import psutil

        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(cores, psutil.cpu_count(logical=False) or cores) if cores > 2 else cores
        if self.kind == "slurm" and "SLURM_CPUS_PER_TASK" in env:
            return max(1, min(cores, int(env["SLURM_CPUS_PER_TASK"])) // self.ranks)
        return max(1, cores // self.ranks_on_node)

    def stays_on_this_machine(self) -> bool:
        """Also true of a test cluster whose nodes all have a loopback address."""
        if self.ranks_on_node >= self.world_size:
            return True
        if self.kind != "slurm":
            return False
        from submitit.slurm.slurm import SlurmJobEnvironment

        try:
            hosts = SlurmJobEnvironment().hostnames
            return all(ipaddress.ip_address(socket.gethostbyname(host)).is_loopback for host in hosts[:2])
        except OSError:
            return False


class Rendezvous:
    """The lead launcher opens a free port for rank 0's store, and tells the others through a shared folder.

    The socket is handed over open, so no other job can take the port in between.
    """

    def __init__(self, placement: Placement, folder: Path) -> None:
        self._placement, self._file = placement, locate(folder / f".rendezvous-{placement.token}.json")
        self.listener: socket.socket | None = None

    def open(self, attempt: int) -> dict[str, Any]:
        """For the lead."""
        meeting: dict[str, Any] = {"attempt": attempt, "host": None, "port": None}
        if self._placement.kind != "torchrun":
            private = self._placement.stays_on_this_machine()
            self.listener = socket.create_server((_LOOPBACK if private else "", 0), backlog=socket.SOMAXCONN)
            meeting |= {"host": _LOOPBACK if private else socket.gethostname(), "port": self.listener.getsockname()[1]}
        self.tell(meeting)
        return meeting

    def tell(self, meeting: dict[str, Any]) -> None:
        if self._placement.kind == "slurm":
            self._file.write_json(meeting)

    def wait(self, seconds: float) -> dict[str, Any]:
        """For the others."""
        if self._placement.kind == "torchrun":
            return {"attempt": 0, "host": None, "port": None}
        deadline, pause = time.monotonic() + seconds, 0.05
        while self._file.name not in self._file.parent.names():
            if time.monotonic() > deadline:
                raise K3Error(f"rank 0 has not appeared in {self._file.parent}. Do all nodes share that folder?")
            time.sleep(pause := min(1.5 * pause, 2.0))
        return self._file.read_json()

    def close(self) -> None:
        if self.listener:
            self.listener.close()
            self._file.remove()
