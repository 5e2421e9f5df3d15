"""Whether a node is fit to train. Each of its ranks runs this in a process that is then thrown away."""

from __future__ import annotations

import errno
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from k3train.checkpoint.store.tiers import Tier
from k3train.config import Config
from k3train.config.backends import obstacle
from k3train.errors import InputError
from k3train.kernels.trial_errors import in_one_line, is_verdict
from k3train.launch.agent.tasks import Rendezvous
from k3train.launch.supervisor.restart_policy import FailureKind, Fault, Symptom, classify
from k3train.network.addresses import LOOPBACK
from k3train.orchestrator.distributed import choose_device, join, leave_together

if TYPE_CHECKING:
    from k3train.launch.agent.worker import AgentReporter

_SIDE = {"cpu": 128, "cuda": 4096}
_SECONDS = 300.0
_LIKE_TMP = 0o1777


def run(config: Config, listener: socket.socket, port: int, first: bool, link: AgentReporter) -> int:
    """Only the `first` looks at storage: later, an outage of that would make every node look bad."""
    seat = link.seat
    seconds = min(_SECONDS, config.resilience.start_timeout_seconds)
    store = Rendezvous(LOOPBACK, port, seat.ranks, listener).store(link.index, link.token, seconds)
    link.expect("main", "its look at the storage", seconds)
    if first and link.index == 0:
        _check_storage(config, link)
    link.expect("main", "a matrix product", seconds)
    device = choose_device(config, link.local_rank)
    _check_product(device, link.local_rank)
    if _may_use_triton(config, device):
        link.expect("main", "a Triton kernel", seconds)
        check_triton(device, link)
    link.expect("main", "an all-reduce", seconds)
    join(config, device, store, link.index, seat.ranks)
    check_all_reduce(device, link.index, seat.ranks)
    leave_together(device, store, link.index, seat.ranks)
    return 0


def check_all_reduce(device: torch.device, rank: int, ranks: int) -> None:
    values = torch.full((_SIDE[device.type] ** 2,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == ranks * (ranks + 1) / 2).all():
        raise ArithmeticError(f"an all-reduce among {ranks} ranks gave a wrong sum")


def _check_product(device: torch.device, local_rank: int) -> None:
    """Small whole numbers, whose products are exact in any order and on the matrix units; checked by row sums."""
    side = _SIDE[device.type]
    a, b = torch.randint(-1, 2, (2, side, side), generator=torch.Generator().manual_seed(0)).float()
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    sums = (a.to(device, dtype) @ b.to(device, dtype)).double().sum(1).cpu()
    if not torch.equal(sums, a.double() @ b.double().sum(1)):
        raise ArithmeticError(f"device {local_rank} gave a wrong matrix product")


def _may_use_triton(config: Config, device: torch.device) -> bool:
    kernels = config.kernels
    if device.type != "cuda":
        return False
    if kernels.backend == "auto" and not kernels.compile:
        return obstacle("triton", on_cpu=False) is None
    return kernels.backend != "torch" or kernels.compile


def check_triton(device: torch.device, link: AgentReporter) -> None:
    """Compiles and launches one kernel. A GPU that Triton has no code for passes: the trials find that out."""
    try:
        from k3train.launch.agent.triton_probe import gives_right_result

        is_right = gives_right_result(device)
    except Exception as error:
        if is_verdict(error):
            return
        if classify(Fault(Symptom.RAISED, str(error))) in (FailureKind.GPU, FailureKind.OUT_OF_MEMORY):
            raise
        cache = os.environ.get("TRITON_CACHE_DIR", "its cache")
        raise InputError(
            f"{link.node} cannot launch a Triton kernel ({in_one_line(error)}). Triton needs a C compiler (gcc, or CC),"
            " Python.h (python3-dev), libcuda.so.1 (known to ldconfig, or in TRITON_LIBCUDA_PATH) and room in"
            f" {cache}. Install what is missing, or set kernels.backend=torch and kernels.compile=false."
        ) from error
    if not is_right:
        raise ArithmeticError(f"device {link.local_rank} gave a wrong result in a Triton kernel")


def _check_storage(config: Config, link: AgentReporter) -> None:
    """A disk that is only full passes: that is the saves' to report, and it may not last."""
    if not (link.run.exists() and os.access(link.run.path, os.W_OK)):
        raise InputError(f"{link.node} cannot write in run.dir={link.run}. All nodes must share that folder.")
    if folder := config.checkpoint.local_dir:
        root = Tier.on_this_node(link.run, folder).root
        probe = root / f"probe-{link.node}-{os.getpid()}"
        data = os.urandom(4096)
        try:
            _make_for_all_users(Path(root.parent.path))
            probe.write_bytes(data)
            if probe.read_bytes() != data:
                raise OSError(errno.EIO, "it gave back other bytes")
            probe.remove()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(f"{link.node} cannot use checkpoint.local_dir={folder}: {error.strerror}.") from None


def _make_for_all_users(folder: Path) -> None:
    """Makes a folder in /dev/shm or /tmp like its parent, or it would keep the node's next user out."""
    with suppress(FileExistsError, FileNotFoundError):
        if stat.S_IMODE(folder.parent.stat().st_mode) == _LIKE_TMP:
            folder.mkdir()
            folder.chmod(_LIKE_TMP)
