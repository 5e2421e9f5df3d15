"""Rehearses (dry-runs on fake tensors) the first rank of one pipeline stage, which has the largest shards.

It needs a process of its own, since it patches torch.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from k3train.config import Config
from k3train.config.parallel_checks import world_size
from k3train.config.phases import PhaseSettings, phases_of
from k3train.errors import InputError
from k3train.kernels.registry import OPERATORS, ops
from k3train.parallel.mesh import Mesh
from k3train.planner.dry_run import stubs
from k3train.planner.dry_run.errors import explain
from k3train.planner.dry_run.fake_process_group import FakeCollectives, join_fake_group
from k3train.planner.dry_run.fake_tensors import FakeTensors, allow_resizing
from k3train.planner.dry_run.measuring import build_measured_module, run_measured_step
from k3train.planner.dry_run.measuring_mode import MeasuringMode
from k3train.planner.dry_run.min_microbatches import FIRST_AND_LAST, enough_micro_batches
from k3train.planner.dry_run.options import DryRunOptions, RehearsalFault
from k3train.planner.dry_run.routing import route_evenly
from k3train.planner.dry_run.shard_check import Shapes, plan_checkpoint
from k3train.planner.dry_run.traffic import Traffic


def phases_to_rehearse(config: Config) -> list[PhaseSettings]:
    """Returns the training phases to rehearse: of those with equal shapes, the one with the largest batch."""
    reached = [phase for phase in phases_of(config) if phase.first_step <= config.train.steps]
    by_shape = {(s.seq_len, s.micro_batch, s.qat): s for s in sorted(reached, key=lambda s: (s.global_batch, -s.index))}
    return sorted(by_shape.values(), key=lambda phase: phase.index)


class RankDryRun:
    """The rehearsal of the first rank of pipeline stage `index`. It patches its process for good."""

    def __init__(self, config: Config, options: DryRunOptions, index: int, progress: Callable[[str], None]) -> None:
        self._config = config
        self._options = options
        self._index = index
        self._progress = progress
        self._name = f"pipeline rank {index} of {config.parallel.pp}"
        self._fake_tensors = FakeTensors()
        self._collectives = FakeCollectives()
        self._meter = MeasuringMode(torch.device("cpu"), self._execute)

    def _execute(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (self._collectives if operator.namespace == "c10d" else self._fake_tensors)(operator, args, kwargs)

    @contextmanager
    def _doing(self, what: str, where: str = "") -> Iterator[None]:
        """Turns an exception during `what` into a `RehearsalFault` that says where it happened."""
        try:
            yield
        except (MemoryError, OSError) as error:
            raise InputError(
                f"this machine refused the rehearsal some memory ({error}). It maps, without using it, up to four "
                "times the job's largest tensor: raise ulimit -v, or rehearse on a compute node."
            ) from error
        except Exception as error:
            raise RehearsalFault(f"{self._name}{where}, {explain(error, what)}") from error

    def rehearse(self, shapes: Shapes) -> list[dict[str, Any]]:
        """Returns the measurements for each of the `phases_to_rehearse`. `shapes` are of the unsharded model."""
        config = self._config
        options = self._options
        ranks = world_size(self._config)
        gc.freeze()  # What has been imported need not be searched for garbage.
        join_fake_group(self._index * ranks // config.parallel.pp, ranks)
        allow_resizing()
        stubs.skip_like_blocks()
        if options.gpu:
            stubs.pass_for_a_gpu()
        if options.forms == "triton":
            stubs.use_triton_without_launches()
        else:
            ops.use(dict.fromkeys(OPERATORS, "torch"))
        with self._doing("while its groups are made"):
            mesh = Mesh(config.parallel, torch.device("cpu"))
        route_evenly(mesh.ep, config, options)
        with self._meter:
            with self._doing("while its model is built"):
                self._module = build_measured_module(config, mesh, self._meter, options.trainer)
            readings = [self._rehearse_phase(phase) for phase in phases_to_rehearse(config)]
        with self._doing("in the checkpoint"):
            checkpoint = plan_checkpoint(self._module, shapes)
        return [{"rank": mesh.world.rank, "stage": self._index} | reading | checkpoint for reading in readings]

    def _rehearse_phase(self, phase: PhaseSettings) -> dict[str, Any]:
        """Measures a shortened step of one training phase, and extrapolates its traffic to the whole step."""
        where = f" at {phase.seq_len} tokens" if self._config.stages else ""
        count = phase.global_batch // (self._module.mesh.dp.size * phase.micro_batch)
        with self._doing("in the step", where):
            few = enough_micro_batches(self._config.parallel, self._index, count)
            self._progress(f"{self._name}{where}: {few} of {count} micro-batches")
            # The peak is that of the second step, which has all that a first one makes and keeps.
            shorter = self._step(phase, min(FIRST_AND_LAST, count))
            longer = self._step(phase, few)
        if few < count:
            longer.extend(shorter, few - FIRST_AND_LAST, count - few)
        shape = {"data_stage": phase.index, "seq_len": phase.seq_len, "micro_batch": phase.micro_batch}
        counts = {"micro_batches": count, "rehearsed_micro_batches": few}
        return shape | counts | self._meter.reading() | {"transfers": dict(self._collectives.transfers)}

    def _step(self, phase: PhaseSettings, micro_batches: int) -> Traffic:
        """Runs a step of `micro_batches` on stub data, and returns its traffic."""
        count = micro_batches * phase.micro_batch
        share = self._options.media_share
        rows: Any = stubs.StubLoader(self._config, count, phase.seq_len, share)
        self._module.loader = rows
        self._module.step = max(phase.first_step - 1, self._config.steps_before_draft)
        self._collectives.transfers.clear()
        run_measured_step(self._module, self._meter)
        return self._meter.traffic
