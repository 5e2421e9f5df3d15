"""Gives all ranks the same form of each operator, and a resumed run the forms that it had."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import torch

from k3train.checkpoint.coordination import from_first_rank, to_first_rank
from k3train.config import Config
from k3train.config.backends import check_backend
from k3train.errors import K3Error
from k3train.kernels.autoselect import Trial
from k3train.kernels.registry import OPERATORS, form, ops
from k3train.kernels.trial_errors import TrialError
from k3train.orchestrator.compiling import compile_operators
from k3train.orchestrator.kernel_candidates import (
    device_name,
    over_ranks,
    rank_sizes,
    try_candidates,
    uneven_installation,
    versions,
    winner,
)
from k3train.parallel.mesh import Mesh
from k3train.rundir.events import KernelFailed, KernelsChosen
from k3train.rundir.kernels import provisional_operators, read_kernels, write_kernels
from k3train.rundir.lease import confirm_lease
from k3train.rundir.reporter import RankReporter


def holds_trials(device: torch.device) -> bool:
    """On a CPU, Triton is interpreted and fla does not run, so there is nothing to find out."""
    return device.type != "cpu"


class KernelSelection:
    """All ranks make one before the model takes up the device's memory, and `settle` it before the first step.

    Only with `in_run` does it read and write the run directory.
    """

    def __init__(self, config: Config, mesh: Mesh, link: RankReporter, *, in_run: bool = True) -> None:
        check_backend(config, on_cpu=not holds_trials(mesh.device))
        self._config = config
        self._device = mesh.device
        self._link = link
        self._leads = mesh.world.rank == 0
        self._in_run = in_run
        self._choice = dict.fromkeys(OPERATORS, "triton" if config.kernels.backend == "triton" else "torch")
        self._trials: list[Trial] = []
        self._provisional: list[str] = []  # The operators that have the PyTorch form for want of Triton.
        self._recorded: dict[str, Any] | None = None
        self._scope: dict[str, str] = {}  # What a choice holds for.
        if holds_trials(mesh.device) and config.kernels.backend != "torch":
            self._choose()

    def _choose(self) -> None:
        kinds = to_first_rank(device_name(self._device))
        self._scope = {
            "device": from_first_rank(lambda: " and ".join(sorted(set(kinds)))),
            "setting": self._config.kernels.backend,
        }
        self._recorded = from_first_rank(lambda: read_kernels(self._link.run) if self._in_run else None)
        record = self._in_scope(self._recorded)
        # What this release leaves provisional waits for other libraries. What an earlier one left is tried at once.
        recorded = record["choice"] if "provisional" in record else _binding_choice(record)
        usable = to_first_rank(all(_loads(operator, recorded.get(operator)) for operator in OPERATORS))
        if from_first_rank(lambda: all(usable) and record.get("checked_with") == self._checked_with()):
            self._choice = recorded
            self._provisional = provisional_operators(record)
            return
        nodes = to_first_rank(self._link.node)
        for operator in OPERATORS:
            self._try(operator, nodes)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._expect("its start")

    def _in_scope(self, record: dict[str, Any] | None) -> dict[str, Any]:
        """The record if it is for this device and setting, or else an empty one."""
        return record if record and self._scope.items() <= record.items() else {}

    def _checked_with(self) -> dict[str, Any]:
        """A form that passed under one of these has yet to pass under another."""
        sizes = json.loads(json.dumps(asdict(rank_sizes(self._config))))
        return versions() | {"deterministic": self._config.train.deterministic, "sizes": sizes}

    def _expect(self, activity: str) -> None:
        allowed = self._config.resilience
        self._link.expect("main", activity, max(allowed.start_timeout_seconds, allowed.hang_timeout_seconds))

    def _try(self, operator: str, nodes: list[str]) -> None:
        own = try_candidates(
            self._config, operator, self._device, lambda backend: self._expect(f"the {backend} form of {operator}")
        )
        by_rank = [[Trial(**trial) for trial in each] for each in to_first_rank([asdict(trial) for trial in own])]
        if message := from_first_rank(lambda: uneven_installation(by_rank, nodes)):
            raise TrialError(message)
        trials = from_first_rank(lambda: over_ranks(by_rank, nodes))
        self._trials += trials
        for trial in trials:
            if trial.failed and self._leads:
                self._link.record(KernelFailed(operator=operator, backend=trial.backend, reason=trial.problem))
        best = winner(self._config, trials)
        if best.problem:
            raise K3Error(
                f"kernels.backend={best.backend}, but its form of {operator} failed the check: {best.problem}. "
                "kernels.backend=auto uses only the forms that pass."
            )
        self._choice[operator] = best.backend
        lacks_triton = any(trial.backend == "triton" and trial.problem and not trial.failed for trial in trials)
        if best.backend == "torch" and lacks_triton:
            self._provisional.append(operator)

    def settle(self, state: dict[str, Any] | None) -> None:
        """`state` is that of the checkpoint that was loaded. After new trials, an earlier form stays if it passed."""
        if self._trials:
            passed = {(trial.operator, trial.backend) for trial in self._trials if not trial.problem}
            saved = self._in_scope((state or {}).get("kernels"))
            # An earlier release's checkpoint does not say which of its choices were fair, and its trials do.
            earlier = saved if "provisional" in saved else self._in_scope(self._recorded) or saved
            self._choice |= dict(pair for pair in _binding_choice(earlier).items() if pair in passed)
            if self._leads and self._in_run:
                confirm_lease(self._link.run, self._link.attempt)
                evidence = {"checked_with": self._checked_with(), "trials": [asdict(t) for t in self._trials]}
                write_kernels(self._link.run, self.state()["kernels"] | evidence)
        if self._scope and self._leads:
            self._link.record(KernelsChosen(choice=self._choice, tried=bool(self._trials)))
        ops.use(self._choice)
        if self._config.kernels.compile:
            compile_operators(self._choice)

    def state(self) -> dict[str, Any]:
        """For a checkpoint, which may be resumed without its run directory."""
        if not self._scope:
            return {}
        return {"kernels": self._scope | {"choice": self._choice, "provisional": self._provisional}}


def _binding_choice(record: dict[str, Any]) -> dict[str, str]:
    """The part of an earlier choice that a run keeps."""
    if not record:
        return {}
    provisional = provisional_operators(record)
    return {operator: backend for operator, backend in record["choice"].items() if operator not in provisional}


def _loads(operator: str, backend: str | None) -> bool:
    try:
        return backend is not None and bool(form(operator, backend))
    except Exception:  # The trial that follows says why.
        return False
