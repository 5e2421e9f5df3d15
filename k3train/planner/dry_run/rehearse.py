"""Starts a rehearsal in a process of its own, so that the caller imports no torch and keeps its own state.

A rehearsal is a dry run of the job's real code on fake tensors and a fake process group.
"""

from __future__ import annotations

import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from k3train.config import Config
from k3train.config.backends import why_unavailable
from k3train.config.float8 import check_torchao
from k3train.config.parallel_checks import check_layout, fit_to_ranks
from k3train.errors import InputError, K3Error
from k3train.planner.dry_run.options import IMAGE_PATCHES, TRAINER, DryRunOptions

_MOST_PROCESSES = 8  # A login node is shared.
_MANY_PEERS = 256


def rehearse(
    config: Config,
    *,
    gpu: bool | None = None,
    forms: str | None = None,
    imbalance: float = 1.0,
    borrowed: int | None = None,
    media_share: float = 0.25,
    pipeline_ranks: Iterable[int] | None = None,
    progress: Callable[[str], None] = lambda line: None,
    trainer: str = TRAINER,
    measured: bool = True,
    traced: bool = False,
) -> dict[str, Any]:
    """Runs the step and a save of one rank of each pipeline stage on fake tensors. Raises `RehearsalFault`.

    `forms` is the kernel backend, ``triton`` or ``torch``. Without balanced experts, the rank computes `imbalance`
    times the mean number of token-expert pairs. With them it copies `borrowed` experts from another rank in each layer,
    by default as many as it can for the memory and a typical number for the trace.

    If `measured`, the result has the memory, the traffic and the checkpoint. If `traced`, its "trace" is a `StepTrace`.
    """
    began = time.monotonic()
    gpu = config.train.device != "cpu" if gpu is None else gpu
    if config.parallel.dp is None and gpu and config.slurm.gpus_per_node and config.slurm.nodes > 1:
        config = fit_to_ranks(config, config.slurm.nodes * config.slurm.gpus_per_node, "slurm.nodes")
    check_layout(config)
    check_torchao(config)
    notes = []
    if forms is None:
        forms = (
            "triton" if config.kernels.backend == "triton" or (gpu and config.kernels.backend != "torch") else "torch"
        )
        if forms == "triton" and (reason := why_unavailable("triton", on_cpu=False)):
            forms = "torch"
            notes.append(f"It used the operators' PyTorch forms, which take more memory: {reason}.")
    ranks = tuple(range(config.parallel.pp) if pipeline_ranks is None else sorted(set(pipeline_ranks)))
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    processes = min(cores, _MOST_PROCESSES)
    options = DryRunOptions(gpu, forms, imbalance, borrowed, media_share, ranks, processes, trainer, measured, traced)
    _check(config, options)

    found = _in_a_child(config.replace(kernels={"compile": False}), options, progress)
    if measured and found["peers"] > _MANY_PEERS:
        notes.append(
            f"Over {_MANY_PEERS} peers are many: NCCL connects each at every start, with its own sockets and queue "
            "pairs. An all-to-all spans one rank in each node of parallel.ep, or all of parallel.tp x parallel.cp."
        )
    return found | {"forms": forms, "notes": notes + _assumptions(config, options), "seconds": time.monotonic() - began}


def _check(config: Config, options: DryRunOptions) -> None:
    """Refuses options that are out of range."""
    pp = config.parallel.pp
    ranks = options.pipeline_ranks
    for fits, rule in (
        (options.forms in ("triton", "torch"), f"forms must be triton or torch, not {options.forms}"),
        (1 <= options.imbalance < math.inf, f"imbalance must be 1 or more, not {options.imbalance}"),
        ((options.borrowed or 0) >= 0, f"borrowed must be 0 or more, not {options.borrowed}"),
        (0 <= options.media_share <= 1, f"media_share must be from 0 to 1, not {options.media_share}"),
        (ranks and ranks[0] >= 0 and ranks[-1] < pp, f"pipeline_ranks must be from 0 to {pp - 1}, not {list(ranks)}"),
    ):
        if not fits:
            raise InputError(rule)
    if options.forms == "triton" and (reason := why_unavailable("triton", on_cpu=False)):
        raise InputError(f"forms=triton cannot be rehearsed: {reason}")


def _assumptions(config: Config, options: DryRunOptions) -> list[str]:
    """Returns, as sentences for the user, what the rehearsal has assumed or left out."""
    parallel = config.parallel
    notes = ["Each row is one document."]
    each = config.model.num_experts // parallel.ep
    if parallel.ep > 1 and parallel.balanced_experts:
        count = each if options.borrowed is None else min(options.borrowed, each)
        notes.append(f"In each layer a rank borrows and lends {count} of a rank's {each} experts.")
    elif parallel.ep > 1:
        notes.append(f"A rank computes {min(options.imbalance, parallel.ep):g} times the mean of token-expert pairs.")
    if parallel.dispatcher == "deepep":
        notes.append("It ran the all-to-alls in place of DeepEP, whose buffer takes more memory.")
    if config.model.vision:
        side = IMAGE_PATCHES
        notes.append(f"Images of {side} x {side} patches make up {options.media_share:.0%} of the tokens.")
    if config.steps_before_draft:
        notes.append("For the steps of draft.pretrain_steps, plan it with draft.tune=false.")
    if config.rl.tasks:
        notes.append("It ran the update only, on full rows with the next-token loss: no sampling, and no teacher.")
    if config.kernels.compile:
        notes.append("It ran without kernels.compile.")
    return notes


def _in_a_child(config: Config, options: DryRunOptions, progress: Callable[[str], None]) -> dict[str, Any]:
    """Runs `job.py` in a process group of its own, passes on its progress, and returns its result."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "PYTHONFAULTHANDLER": "1"}
    reading, writing = os.pipe()
    with tempfile.TemporaryFile() as log, Connection(reading, writable=False) as messages:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.job", str(writing)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[writing],
                start_new_session=True,
            )
        finally:
            os.close(writing)
        assert child.stdin is not None
        try:
            pickle.dump((config, options), child.stdin)
            child.stdin.flush()
            while isinstance(message := messages.recv(), str):
                progress(message)
        except (EOFError, BrokenPipeError):
            message = K3Error(f"the rehearsal ended with status {child.wait()}")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            with suppress(BrokenPipeError):
                child.stdin.close()
            child.wait()
        if type(message) is K3Error:
            log.seek(0)
            raise K3Error(f"{message}. Its last output:\n{log.read()[-4000:].decode(errors='replace')}")
    if isinstance(message, K3Error):
        raise message
    return message
