"""Chooses the fastest correct backend of each operator: the same on all ranks, and the same again after a resume.

Every rank checks each backend against PyTorch and times it, and rank 0 merges these *trials*. The choice is recorded in
``kernels.json`` and in checkpoints. Backends round differently, so a resumed run keeps its choice wherever it can. The
exception is a *provisional* operator, which got PyTorch only because Triton was unavailable, and is chosen afresh.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import torch

from k3train.checkpoint.coordination import broadcast_from_rank0, gather_to_rank0
from k3train.config import Config
from k3train.config.backends import check_backend
from k3train.errors import K3Error
from k3train.kernels.autoselect import Trial
from k3train.kernels.launch_settings import trials_behind
from k3train.kernels.registry import OPERATORS, load_backend, ops
from k3train.kernels.trial_errors import TrialError
from k3train.orchestrator.compiling import compile_operators
from k3train.orchestrator.kernel_candidates import (
    device_name,
    merge_trials,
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


def tries_backends(device: torch.device) -> bool:
    """Returns whether backends are tried on `device`. On a CPU, Triton is only interpreted, and no library runs."""
    return device.type != "cpu"


class KernelSelection:
    """Tries the backends of each operator, and puts the winners to use.

    All ranks build it before the model takes up the device's memory, and call `settle` before the first step. If
    `in_run` is false, as in ``k3 eval``, it neither reads nor writes ``kernels.json``.
    """

    def __init__(self, config: Config, mesh: Mesh, reporter: RankReporter, *, in_run: bool = True) -> None:
        check_backend(config, on_cpu=not tries_backends(mesh.device))
        self._config = config
        self._device = mesh.device
        self._reporter = reporter
        self._is_rank0 = mesh.world.rank == 0
        self._in_run = in_run
        self._choice = dict.fromkeys(OPERATORS, "triton" if config.kernels.backend == "triton" else "torch")
        self._trials: list[Trial] = []
        self._provisional: list[str] = []  # Operators that use PyTorch only because Triton was unavailable.
        self._recorded: dict[str, Any] | None = None  # The run's kernels.json, if it has one.
        self._scope: dict[str, str] = {}  # The device and the setting for which a choice holds.
        if tries_backends(mesh.device) and config.kernels.backend != "torch":
            self._choose()

    def _choose(self) -> None:
        """Takes the run's recorded choice if that still holds, and otherwise tries every operator."""
        kinds = gather_to_rank0(device_name(self._device))
        self._scope = {
            "device": broadcast_from_rank0(lambda: " and ".join(sorted(set(kinds)))),
            "setting": self._config.kernels.backend,
        }
        self._recorded = broadcast_from_rank0(lambda: read_kernels(self._reporter.run) if self._in_run else None)
        record = self._in_scope(self._recorded)
        # Provisional operators are tried again when the libraries change. A record of an earlier release has no
        # "provisional" key, and may have ruled out Triton after a transient error. The operators that this may have
        # affected are left out of `recorded`, which makes the trials run again now.
        recorded = record["choice"] if "provisional" in record else _binding_choice(record)
        usable = gather_to_rank0(all(_loads(operator, recorded.get(operator)) for operator in OPERATORS))
        if broadcast_from_rank0(lambda: all(usable) and record.get("checked_with") == self._checked_with()):
            self._choice = recorded
            self._provisional = provisional_operators(record)
            return
        nodes = gather_to_rank0(self._reporter.node)
        for operator in OPERATORS:
            self._try(operator, nodes)
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
        self._set_deadline("its start")

    def _in_scope(self, record: dict[str, Any] | None) -> dict[str, Any]:
        """Returns `record` if it is for this device and this ``kernels.backend``, or else an empty one."""
        return record if record and self._scope.items() <= record.items() else {}

    def _checked_with(self) -> dict[str, Any]:
        """Returns the versions and sizes under which backends are tried. If they change, the trials are repeated."""
        sizes = json.loads(json.dumps(asdict(rank_sizes(self._config))))
        return versions() | {"deterministic": self._config.train.deterministic, "sizes": sizes}

    def _set_deadline(self, activity: str) -> None:
        self._reporter.set_deadline("main", activity, self._config.resilience.hang_timeout(warming_up=True))

    def _try(self, operator: str, nodes: list[str]) -> None:
        """Tries the backends of `operator` on all ranks, and chooses the winner."""
        own = try_candidates(
            self._config,
            operator,
            self._device,
            lambda backend: self._set_deadline(f"the {backend} backend of {operator}"),
        )
        by_rank = [[Trial(**trial) for trial in each] for each in gather_to_rank0([asdict(trial) for trial in own])]
        if message := broadcast_from_rank0(lambda: uneven_installation(by_rank, nodes)):
            raise TrialError(message)
        trials = broadcast_from_rank0(lambda: merge_trials(by_rank, nodes))
        self._trials += trials
        for trial in trials:
            if trial.failed and self._is_rank0:
                self._reporter.record(KernelFailed(operator=operator, backend=trial.backend, reason=trial.problem))
        best = winner(self._config, trials)
        if best.problem:
            outcome = "failed the check" if best.failed else "cannot be used"
            raise K3Error(
                f"kernels.backend={best.backend}, but its {operator} {outcome}: {best.problem}. "
                "kernels.backend=auto uses only the backends that pass."
            )
        self._choice[operator] = best.backend
        lacks_triton = any(trial.backend == "triton" and trial.problem and not trial.failed for trial in trials)
        if best.backend == "torch" and lacks_triton:
            self._provisional.append(operator)

    def settle(self, state: dict[str, Any] | None) -> None:
        """Makes the choice final, records it, and puts it to use.

        `state` is that of the loaded checkpoint. After new trials, the run keeps an earlier backend if it has passed,
        so that its numbers do not change.
        """
        if self._trials:
            passed = {(trial.operator, trial.backend) for trial in self._trials if not trial.problem}
            saved = self._in_scope((state or {}).get("kernels"))
            # An earlier release's checkpoint does not list its provisional operators. They can be inferred from the
            # trials in kernels.json, so that file is then preferred.
            earlier = saved if "provisional" in saved else self._in_scope(self._recorded) or saved
            for operator, backend in _binding_choice(earlier).items():
                if all((operator, tried) in passed for tried in trials_behind(backend)):
                    self._choice[operator] = backend
            if self._is_rank0 and self._in_run:
                confirm_lease(self._reporter.run, self._reporter.attempt)
                evidence = {"checked_with": self._checked_with(), "trials": [asdict(t) for t in self._trials]}
                write_kernels(self._reporter.run, self.state()["kernels"] | evidence)
        if self._scope and self._is_rank0:
            self._reporter.record(KernelsChosen(choice=self._choice, tried=bool(self._trials)))
        ops.use(self._choice)
        if self._config.kernels.compile:
            compile_operators(self._choice)

    def state(self) -> dict[str, Any]:
        """Returns the choice for a checkpoint, which may be resumed without its run directory."""
        if not self._scope:
            return {}
        return {"kernels": self._scope | {"choice": self._choice, "provisional": self._provisional}}


def _binding_choice(record: dict[str, Any]) -> dict[str, str]:
    """Returns the part of an earlier choice that a run keeps: all but the provisional operators."""
    if not record:
        return {}
    provisional = provisional_operators(record)
    return {operator: backend for operator, backend in record["choice"].items() if operator not in provisional}


def _loads(operator: str, backend: str | None) -> bool:
    """Returns whether `backend` can be imported for `operator`."""
    try:
        return backend is not None and bool(load_backend(operator, backend))
    except Exception:  # The trial that follows says why.
        return False
