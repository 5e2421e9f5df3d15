"""Checks that a node is fit to train: its storage, a matmul on each device, Triton, and an all-reduce.

Each of the node's ranks runs this in a throwaway process.
"""

from __future__ import annotations

import errno
import os
from pathlib import Path

import torch
import torch.distributed as dist

from k3train.checkpoint.store.tiers import Tier
from k3train.config import Config
from k3train.config.backends import why_unavailable
from k3train.errors import InputError
from k3train.kernels.trial_errors import in_one_line, is_verdict
from k3train.launch.agent.node_storage import make_for_all_users
from k3train.launch.agent.tasks import Rendezvous
from k3train.launch.agent.worker import AgentReporter
from k3train.launch.common.faults import FailureKind, Fault, Symptom, classify
from k3train.orchestrator.distributed import choose_device, join, leave_together

_MATRIX_SIDE = {"cpu": 128, "cuda": 4096}
_TIMEOUT_SECONDS = 300.0


def run(config: Config, rendezvous: Rendezvous, reporter: AgentReporter, *, check_storage: bool) -> int:
    """Runs one rank's preflight, and raises if it fails.

    Each `set_deadline` tells the agent what the main thread does next, and after how long to report that as a hang.

    Only a node's first preflight should `check_storage`: later, an outage of the storage would fail every node.
    """
    seconds = min(_TIMEOUT_SECONDS, config.resilience.start_timeout_seconds)
    store = rendezvous.store(reporter.index, reporter.token, seconds)
    reporter.set_deadline("main", "its look at the storage", seconds)
    if check_storage and reporter.index == 0:
        _check_storage(config, reporter)
    reporter.set_deadline("main", "a matrix product", seconds)
    device = choose_device(config, reporter.local_rank)
    _check_matmul(device, reporter.local_rank)
    if _may_use_triton(config, device):
        reporter.set_deadline("main", "a Triton kernel", seconds)
        check_triton(device, reporter)
    reporter.set_deadline("main", "an all-reduce", seconds)
    join(config, device, store, reporter.index, rendezvous.ranks)
    check_all_reduce(device, reporter.index, rendezvous.ranks)
    leave_together(device, store, reporter.index, rendezvous.ranks)
    return 0


def check_all_reduce(device: torch.device, rank: int, ranks: int) -> None:
    """Raises `ArithmeticError` unless an all-reduce on the default process group gives the right sum."""
    values = torch.full((_MATRIX_SIDE[device.type] ** 2,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == ranks * (ranks + 1) / 2).all():
        raise ArithmeticError(f"an all-reduce among {ranks} ranks gave a wrong sum")


def _check_matmul(device: torch.device, local_rank: int) -> None:
    """Multiplies two matrices on the device, and checks the row sums against the CPU's.

    The entries are -1, 0 and 1, so the result is exact in any order of summation and on the matrix units.
    """
    side = _MATRIX_SIDE[device.type]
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
        return why_unavailable("triton", on_cpu=False) is None
    return kernels.backend != "torch" or kernels.compile


def check_triton(device: torch.device, reporter: AgentReporter) -> None:
    """Compiles and launches one Triton kernel.

    A GPU that Triton cannot generate code for passes: kernel selection finds that out, and uses another backend.
    """
    try:
        from k3train.launch.agent.triton_probe import gives_right_result

        is_right = gives_right_result(device)
    except Exception as error:
        if is_verdict(error, "triton"):
            return
        if classify(Fault(Symptom.RAISED, str(error))) in (FailureKind.GPU, FailureKind.OUT_OF_MEMORY):
            raise
        cache = os.environ.get("TRITON_CACHE_DIR", "its cache")
        raise InputError(
            f"{reporter.node} cannot launch a Triton kernel ({in_one_line(error)}). Triton needs a C compiler (gcc, or"
            " CC), Python.h (python3-dev), libcuda.so.1 (known to ldconfig, or in TRITON_LIBCUDA_PATH) and room in"
            f" {cache}. Install what is missing, or set kernels.backend=torch and kernels.compile=false."
        ) from error
    if not is_right:
        raise ArithmeticError(f"device {reporter.local_rank} gave a wrong result in a Triton kernel")


def _check_storage(config: Config, reporter: AgentReporter) -> None:
    """Checks that the node can write in the run directory and in ``checkpoint.local_dir``.

    A disk that is only full passes: the saves report that, and it may not last.
    """
    if not (reporter.run.exists() and os.access(reporter.run.path, os.W_OK)):
        raise InputError(f"{reporter.node} cannot write in run.dir={reporter.run}. All nodes must share that folder.")
    if folder := config.checkpoint.local_dir:
        root = Tier.on_this_node(reporter.run, folder).root
        probe = root / f"probe-{reporter.node}-{os.getpid()}"
        data = os.urandom(4096)
        try:
            make_for_all_users(Path(root.parent.path))
            probe.write_bytes(data)
            if probe.read_bytes() != data:
                raise OSError(errno.EIO, "it gave back other bytes")
            probe.remove()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(
                    f"{reporter.node} cannot use checkpoint.local_dir={folder}: {error.strerror}."
                ) from None
