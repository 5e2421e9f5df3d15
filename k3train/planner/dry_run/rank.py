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
from k3train.planner.dry_run.routing import route_evenly, with_planned_nodes
from k3train.planner.dry_run.shard_check import Shapes, plan_checkpoint
from k3train.planner.dry_run.traffic import Traffic


def phases_to_rehearse(config: Config) -> list[PhaseSettings]:
    """Returns the training phases to rehearse: of those with equal shapes, the one with the largest batch."""
    reached = [phase for phase in phases_of(config) if phase.first_step <= config.train.steps]
    by_shape = {(s.seq_len, s.micro_batch, s.qat): s for s in sorted(reached, key=lambda s: (s.global_batch, -s.index))}
    return sorted(by_shape.values(), key=lambda phase: phase.index)


@contextmanager
def doing(who: str, what: str) -> Iterator[None]:
    """Turns an exception during `what` into a `RehearsalFault` that says where it happened."""
    try:
        yield
    except (MemoryError, OSError) as error:
        raise InputError(
            f"this machine refused the rehearsal some memory ({error}). It maps, without using it, up to four "
            "times the job's largest tensor: raise ulimit -v, or rehearse on a compute node."
        ) from error
    except Exception as error:
        raise RehearsalFault(f"{who}, {explain(error, what)}") from error


def join_as_rank(config: Config, options: DryRunOptions, index: int, on_launch: stubs.OnLaunch | None = None) -> Mesh:
    """Makes this process the first rank of pipeline stage `index` in a fake job, and returns its groups."""
    ranks = world_size(config)
    gc.freeze()  # What has been imported need not be searched for garbage.
    join_fake_group(index * ranks // config.parallel.pp, ranks)
    allow_resizing()
    if options.gpu:
        stubs.pass_for_a_gpu()
    if options.forms == "triton":
        stubs.use_triton_without_launches(on_launch)
    else:
        ops.use(dict.fromkeys(OPERATORS, "torch"))
    with doing(f"pipeline rank {index} of {config.parallel.pp}", "while its groups are made"):
        mesh = Mesh(with_planned_nodes(config, options.gpu).parallel, torch.device("cpu"))
    route_evenly(options)
    return mesh


def load_stub_rows(module: Any, phase: PhaseSettings, micro_batches: int, media_share: float) -> None:
    """Makes the next step of `module` one of `phase`, on `micro_batches` of stub data."""
    config = module.config
    module.loader = stubs.StubLoader(config, micro_batches * phase.micro_batch, phase.seq_len, media_share)
    module.step = max(phase.first_step - 1, config.steps_before_draft)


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

    def rehearse(self, shapes: Shapes) -> list[dict[str, Any]]:
        """Returns the measurements for each of the `phases_to_rehearse`. `shapes` are of the unsharded model."""
        config = self._config
        options = self._options
        stubs.skip_like_blocks()
        mesh = join_as_rank(config, options, self._index)
        with self._meter:
            with doing(self._name, "while its model is built"):
                self._module = build_measured_module(config, mesh, self._meter, options.trainer)
            readings = [self._rehearse_phase(phase) for phase in phases_to_rehearse(config)]
        with doing(self._name, "in the checkpoint"):
            checkpoint = plan_checkpoint(self._module, shapes)
        return [{"rank": mesh.world.rank, "stage": self._index} | reading | checkpoint for reading in readings]

    def _rehearse_phase(self, phase: PhaseSettings) -> dict[str, Any]:
        """Measures a shortened step of one training phase, and extrapolates its traffic to the whole step."""
        where = f" at {phase.seq_len} tokens" if self._config.stages else ""
        count = phase.global_batch // (self._module.mesh.dp.size * phase.micro_batch)
        with doing(self._name + where, "in the step"):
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
        load_stub_rows(self._module, phase, micro_batches, self._options.media_share)
        self._collectives.transfers.clear()
        run_measured_step(self._module, self._meter)
        return self._meter.traffic
