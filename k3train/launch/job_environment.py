"""This launcher's place in a job, and how the launchers of torchrun or srun find the one that leads."""

from __future__ import annotations

import hashlib
import ipaddress
import json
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
from k3train.launch.common.rpc import Message
from k3train.network.addresses import INTERFACE, LOOPBACK
from k3train.network.handshake import connect

_LOOPBACK_NAMES = ("localhost", LOOPBACK, "::1")
_ANSWER_SECONDS = 10


@dataclass(frozen=True)
class JobEnvironment:
    kind: str  # local, slurm or torchrun
    world_size: int
    ranks: int  # Of each agent.
    rank: int = 0
    local_rank: int = 0
    ranks_on_node: int = 0
    job: str | None = None
    restarts: int = 0
    launch_id: str = ""  # The same for all launchers of one job, if there are several. It is no secret.
    master: str = ""  # torchrun's MASTER_ADDR.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def name_of(self, index: int) -> str:
        return f"task {index}" if self.launch_id else socket.gethostname()

    @property
    def name(self) -> str:
        return self.name_of(self.rank)

    @classmethod
    def local(cls, ranks: int) -> JobEnvironment:
        return cls("local", ranks, ranks, ranks_on_node=ranks)

    @classmethod
    def inherited(cls, env: Mapping[str, str] = os.environ) -> JobEnvironment | None:
        """This process as one rank of a job that torchrun or srun has started, if it is one."""
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            place = int(env["RANK"]), int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            launch_id = hashlib.sha256(f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}".encode()).hexdigest()[:16]
            return cls("torchrun", int(env["WORLD_SIZE"]), 1, *place, launch_id=launch_id, master=env["MASTER_ADDR"])
        if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
            return None
        job = env["SLURM_JOB_ID"]
        restarts = int(env.get("SLURM_RESTART_COUNT", 0))
        place = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), -(-tasks // int(env["SLURM_STEP_NUM_NODES"]))
        return cls("slurm", tasks, 1, *place, job, restarts, f"{job}.{env['SLURM_STEP_ID']}.{restarts}")

    def stays_on_this_machine(self) -> bool:
        if self.ranks_on_node >= self.world_size or self.master in _LOOPBACK_NAMES:
            return True
        return self.kind == "slurm" and are_this_machine(slurm_nodes())


def slurm_nodes() -> list[str]:
    """Those that the job began with."""
    from submitit.slurm.slurm import SlurmJobEnvironment

    return SlurmJobEnvironment().hostnames


def are_this_machine(hosts: Sequence[str]) -> bool:
    """Also true of a test cluster whose nodes all have a loopback address."""
    try:
        return len(hosts) == 1 or all(ipaddress.ip_address(socket.gethostbyname(h)).is_loopback for h in hosts[:2])
    except OSError:
        return False


def _is_private(descriptor: int) -> bool:
    """Whether only its owner may open the file. One that this process has opened is then no other user's."""
    return not os.fstat(descriptor).st_mode & (stat.S_IRWXG | stat.S_IRWXO)


class AddressFile:
    """A file in a shared folder, which only its owner can read, with the supervisor's invitation."""

    def __init__(self, placement: JobEnvironment, folder: Path) -> None:
        self._file = folder / f".rendezvous-{placement.launch_id}.json" if placement.launch_id else None

    def post(self, invitation: Message) -> None:
        """Through a new file of a random name: one that was there before would keep its owner and mode."""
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
                json.dump(invitation, stream)
            os.replace(draft, self._file)
        finally:
            Path(draft).unlink(missing_ok=True)

    def read(self, seconds: float) -> Message:
        """Waits for one whose supervisor proves its token: a job that was killed leaves its own behind."""
        assert self._file is not None
        deadline = time.monotonic() + seconds
        pause = 0.05
        while time.monotonic() < deadline:
            with suppress(OSError):
                if invitation := self._posted(self._file):
                    connect((invitation["host"], invitation["port"]), invitation["token"], _ANSWER_SECONDS).close()
                    return invitation
            time.sleep(pause := min(1.5 * pause, 2.0))
        raise K3Error(
            f"rank 0 has not appeared in {self._file.parent}, or does not answer. Do all nodes share that folder? "
            f"If they do, set {INTERFACE} to the interface on which they reach rank 0."
        )

    @staticmethod
    def _posted(file: Path) -> Message | None:
        # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
        if file.name not in os.listdir(file.parent):
            return None
        with open(file) as stream:
            return json.load(stream) if _is_private(stream.fileno()) else None

    def remove(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)
