"""This launcher's place in a job, and how the launchers of torchrun or srun find the one that leads."""

from __future__ import annotations

import hashlib
import ipaddress
import json
import os
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from k3train.errors import K3Error
from k3train.launch.channel import Message


@dataclass(frozen=True)
class Placement:
    kind: str  # local, slurm or torchrun
    world_size: int
    ranks: int  # Of each agent.
    rank: int = 0
    local_rank: int = 0
    ranks_on_node: int = 0
    job: str | None = None
    restarts: int = 0
    token: str = ""  # The same for all launchers of one job, if there are several.

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def name_of(self, index: int) -> str:
        return f"task {index}" if self.token else socket.gethostname()

    @property
    def name(self) -> str:
        return self.name_of(self.rank)

    @classmethod
    def local(cls, ranks: int) -> Placement:
        return cls("local", ranks, ranks, ranks_on_node=ranks)

    @classmethod
    def inherited(cls, env: Mapping[str, str] = os.environ) -> Placement | None:
        """This process as one rank of a job that torchrun or srun has started, if it is one."""
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= env.keys():
            place = int(env["RANK"]), int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
            token = hashlib.sha256(f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}".encode()).hexdigest()[:16]
            return cls("torchrun", int(env["WORLD_SIZE"]), 1, *place, token=token)
        if (tasks := int(env.get("SLURM_STEP_NUM_TASKS", 1))) == 1:
            return None
        job, restarts = env["SLURM_JOB_ID"], int(env.get("SLURM_RESTART_COUNT", 0))
        place = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), -(-tasks // int(env["SLURM_STEP_NUM_NODES"]))
        return cls("slurm", tasks, 1, *place, job, restarts, f"{job}.{env['SLURM_STEP_ID']}.{restarts}")

    def stays_on_this_machine(self) -> bool:
        if self.ranks_on_node >= self.world_size:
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


class Noticeboard:
    """A file in a shared folder, which only its owner can read, with the supervisor's invitation."""

    def __init__(self, placement: Placement, folder: Path) -> None:
        self._file = folder / f".rendezvous-{placement.token}.json" if placement.token else None

    def post(self, invitation: Message) -> None:
        if self._file:
            draft = self._file.with_suffix(".tmp")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
                json.dump(invitation, stream)
            draft.replace(self._file)

    def read(self, seconds: float) -> Message:
        """Waits for one whose supervisor is there: a job that was killed leaves its own behind."""
        assert self._file is not None
        deadline, pause = time.monotonic() + seconds, 0.05
        while time.monotonic() < deadline:
            with suppress(OSError):
                # Listing, unlike a look-up, is not answered from NFS's cache of missing names.
                if self._file.name in os.listdir(self._file.parent):
                    invitation = json.loads(self._file.read_text())
                    socket.create_connection((invitation["host"], invitation["port"]), 10).close()
                    return invitation
            time.sleep(pause := min(1.5 * pause, 2.0))
        raise K3Error(f"rank 0 has not appeared in {self._file.parent}. Do all nodes share that folder?")

    def remove(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)
