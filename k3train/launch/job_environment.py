"""Reads this process's part in a job from torchrun's or srun's variables, and lets its tasks find the supervisor."""

from __future__ import annotations

import hashlib
import ipaddress
import math
import os
import socket
import stat
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from k3train.errors import K3Error
from k3train.launch.common.rpc import SupervisorAddress
from k3train.network.addresses import INTERFACE, LOOPBACK
from k3train.network.handshake import connect

_LOOPBACK_NAMES = ("localhost", LOOPBACK, "::1")
_ANSWER_SECONDS = 10
Route = tuple[str, ...]  # The switches above a node, from the top down.


@dataclass(frozen=True)
class JobEnvironment:
    """How a job was started, and this process's part in it.

    Under torchrun or srun every task has one rank and its own agent, and the task of rank 0 also supervises.
    """

    kind: str  # local, slurm or torchrun
    world_size: int
    ranks: int  # How many each agent runs.
    rank: int = 0
    local_rank: int = 0
    ranks_on_node: int = 0  # How many run on this machine, under all of its agents.
    job: str | None = None  # Slurm's id.
    restarts: int = 0  # How often Slurm has requeued the job.
    launch_id: str = ""  # The same for all tasks of one job, if there are several. It is no secret.
    master: str = ""  # torchrun's MASTER_ADDR.

    @property
    def leads(self) -> bool:
        """Whether this process runs the supervisor."""
        return self.rank == 0

    def name_of(self, index: int) -> str:
        """Returns the name by which the supervisor knows the agent of task `index`."""
        return f"task {index}" if self.launch_id else socket.gethostname()

    @property
    def name(self) -> str:
        return self.name_of(self.rank)

    @classmethod
    def local(cls, ranks: int) -> JobEnvironment:
        """Returns the environment of a job whose ranks all run under one agent on this machine."""
        return cls("local", ranks, ranks, ranks_on_node=ranks)

    @classmethod
    def inherited(cls, env: Mapping[str, str] = os.environ) -> JobEnvironment | None:
        """Returns the environment if torchrun or srun has started this process as one of a job's tasks."""
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            return cls(
                "torchrun",
                world_size=int(env["WORLD_SIZE"]),
                ranks=1,
                rank=int(env["RANK"]),
                local_rank=int(env.get("LOCAL_RANK", 0)),
                ranks_on_node=int(env.get("LOCAL_WORLD_SIZE", 1)),
                launch_id=hashlib.sha256(f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}".encode()).hexdigest()[:16],
                master=env["MASTER_ADDR"],
            )
        tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
        if tasks == 1:
            return None
        job = env["SLURM_JOB_ID"]
        restarts = int(env.get("SLURM_RESTART_COUNT", 0))
        return cls(
            "slurm",
            world_size=tasks,
            ranks=1,
            rank=int(env["SLURM_PROCID"]),
            local_rank=int(env["SLURM_LOCALID"]),
            ranks_on_node=math.ceil(tasks / int(env["SLURM_STEP_NUM_NODES"])),
            job=job,
            restarts=restarts,
            launch_id=f"{job}.{env['SLURM_STEP_ID']}.{restarts}",
        )

    def stays_on_this_machine(self) -> bool:
        """Whether all ranks run on this machine, so that the job can listen on loopback only."""
        if self.ranks_on_node >= self.world_size or self.master in _LOOPBACK_NAMES:
            return True
        return self.kind == "slurm" and are_this_machine(slurm_nodes())


def route_in(environment: Mapping[str, str]) -> Route:
    """Returns a node's route from Slurm's variables, which give it as ``spine.leaf.node`` or ``block.node``.

    The depth is taken from the pattern, because the node's own name may have dots in it.
    """
    depth = environment.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").count(".")
    return tuple(environment.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:depth])


def slurm_nodes() -> list[str]:
    """Returns the names of the nodes that the Slurm job began with."""
    from submitit.slurm.slurm import SlurmJobEnvironment

    return SlurmJobEnvironment().hostnames


def are_this_machine(hosts: Sequence[str]) -> bool:
    """Whether the job's hosts are one machine: there is only one, or they have loopback addresses, as in tests."""
    try:
        return len(hosts) == 1 or all(ipaddress.ip_address(socket.gethostbyname(h)).is_loopback for h in hosts[:2])
    except OSError:
        return False


def _is_private(descriptor: int) -> bool:
    """Whether only its owner may open the file. If so, it is this user's own, since this process has opened it."""
    return not os.fstat(descriptor).st_mode & (stat.S_IRWXG | stat.S_IRWXO)


class AddressFile:
    """The file in which rank 0's task of torchrun or srun gives the other tasks the supervisor's address.

    It lies in a shared folder and holds the job's secret token, so only its owner may read it. A job that torchrun or
    srun did not start needs no such file, and `write` and `remove` then do nothing.
    """

    def __init__(self, job_env: JobEnvironment, folder: Path) -> None:
        self._file = folder / f".rendezvous-{job_env.launch_id}.json" if job_env.launch_id else None

    def write(self, address: SupervisorAddress) -> None:
        """Writes the file by renaming a new one. A file that was there before would keep its owner and mode."""
        if self._file is None:
            return
        descriptor, draft = tempfile.mkstemp(".tmp", self._file.stem, self._file.parent)
        try:
            with open(descriptor, "w") as stream:
                if not _is_private(descriptor):
                    raise K3Error(
                        f"{self._file.parent} cannot hold the job's token: its file system lets other users read a "
                        "file of mode 600. Use a folder that keeps modes, or k3 submit, which needs no such file."
                    )
                stream.write(address.to_json())
            os.replace(draft, self._file)
        finally:
            Path(draft).unlink(missing_ok=True)

    def read(self, seconds: float) -> SupervisorAddress:
        """Waits for a file whose supervisor proves its token. A job that was killed leaves a stale one behind."""
        assert self._file is not None
        deadline = time.monotonic() + seconds
        backoff = 0.05
        while time.monotonic() < deadline:
            with suppress(OSError):
                if address := self._read_if_private(self._file):
                    connect((address.host, address.port), address.token, _ANSWER_SECONDS).close()
                    return address
            backoff = min(1.5 * backoff, 2.0)
            time.sleep(backoff)
        raise K3Error(
            f"rank 0 has not appeared in {self._file.parent}, or does not answer. Do all nodes share that folder? "
            f"If they do, set {INTERFACE} to the interface on which they reach rank 0."
        )

    @staticmethod
    def _read_if_private(file: Path) -> SupervisorAddress | None:
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        if file.name not in os.listdir(file.parent):
            return None
        with open(file) as stream:
            return SupervisorAddress.from_json(stream.read()) if _is_private(stream.fileno()) else None

    def remove(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)
