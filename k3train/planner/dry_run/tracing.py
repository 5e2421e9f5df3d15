"""Records the trace of the first GPU of one pipeline rank. It needs a process of its own, since it patches torch."""

from __future__ import annotations

import gc
import itertools
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from k3train.config import Config
from k3train.config.parallel import ParallelConfig
from k3train.parallel import parallelize
from k3train.parallel.pipeline import overlapped
from k3train.parallel.pipeline.actions import PipelineAction
from k3train.parallel.pipeline.executor import PipelineExecutor
from k3train.parallel.pipeline.overlapped import HalfSlot
from k3train.parallel.pipeline.overlapped_executor import OverlappedExecutor
from k3train.parallel.pipeline.schedule import training_order
from k3train.planner.activation_model.rank_memory import micro_batches
from k3train.planner.costs.dispatch import BORROWED
from k3train.planner.dry_run.options import DryRunOptions
from k3train.planner.dry_run.rank import doing, join_as_rank, load_stub_rows
from k3train.planner.dry_run.recording_mode import RecordingMode
from k3train.planner.fit import distinct_phases
from k3train.planner.trace.events import SETUP, UPDATE, PassPoint, RankTrace, Section
from k3train.planner.trace.slots import Slot, SlotKind, sample_of, slot_of_halves, slots_of_order

Actions = tuple[PipelineAction, ...]


def trace_rank(config: Config, options: DryRunOptions, index: int, progress: Callable[[str], None]) -> RankTrace:
    """Runs a step with only the micro-batches that make a slot of every kind, and returns its events.

    It is a step of the training phase with the largest micro-batch. Routing is typical, not the worst case.
    """
    name = f"pipeline rank {index} of {config.parallel.pp}"
    phase = distinct_phases(config)[0]
    count = micro_batches(config, phase)
    slots = schedule_slots(config.parallel, index, count)
    sample = sample_of(slots, count)
    progress(f"{name}: tracing {len(sample.micro_batches)} of {count} micro-batches")
    mode = RecordingMode()
    mode.install()
    typical = replace(options, borrowed=BORROWED if options.borrowed is None else options.borrowed)
    mesh = join_as_rank(config, typical, index, mode.launch)
    numbers = {micro: number for number, micro in enumerate(sample.micro_batches)}
    _run_only(numbers, (index, config.parallel.pp, config.parallel.virtual_stages, count))
    labels = {_kept(passes, numbers): kind for passes, kind in sample.timed.items()}
    _mark_slots([kept for slot in slots if (kept := _kept(slot.passes, numbers))], labels, mode)
    with mode, doing(name, "in the traced step"):
        module = pkgutil.resolve_name(options.trainer)(config, mesh)
        load_stub_rows(module, phase, len(sample.micro_batches), options.media_share)
        gc.disable()
        mode.streams.add(Section(SETUP))
        mode.recording = True
        module.train_step()
    return RankTrace(index, mesh.world.rank, mode.streams.events, slots)


def schedule_slots(parallel: ParallelConfig, rank: int, micro_batches: int) -> list[Slot]:
    """Returns the slots of pipeline rank `rank` in a whole step."""
    place = rank, parallel.pp, parallel.virtual_stages, micro_batches
    if parallel.schedule == "overlapped":
        return [slot_of_halves(halves) for halves in overlapped.overlapped_slots(*place)]
    return slots_of_order(training_order(parallel.schedule, *place))


def _kept(actions: Iterable[PipelineAction | None], numbers: Mapping[int, int]) -> Actions:
    """Returns the actions whose micro-batches are among `numbers`, with their new numbers."""
    return tuple(one._replace(micro=numbers[one.micro]) for one in actions if one and one.micro in numbers)


def _run_only(numbers: Mapping[int, int], place: tuple[int, int, int, int]) -> None:
    """Leaves in the schedules only the micro-batches of `numbers`. `place` has their arguments for the whole step."""

    def kept_half(half: HalfSlot) -> HalfSlot:
        return HalfSlot(next(iter(_kept([half.compute], numbers)), None), _kept(half.transfers, numbers))

    def kept_slots(*_: int) -> list[overlapped.Slot]:
        halved = (overlapped.Slot(*map(kept_half, slot)) for slot in overlapped.overlapped_slots(*place))
        return [slot for slot in halved if slot.forward.actions or slot.backward.actions]

    def kept_order(schedule: str, *_: int) -> list[PipelineAction]:
        return list(_kept(training_order(schedule, *place), numbers))

    parallelize.overlapped_slots = kept_slots  # type: ignore[assignment]
    parallelize.training_order = kept_order  # type: ignore[assignment]


def _mark_slots(passes_by_slot: Sequence[Actions], labels: Mapping[Actions, SlotKind], mode: RecordingMode) -> None:
    """Makes the executors mark their slots and passes. Only the slots with `labels` are recorded, and those before."""
    recorded = {*labels, *(before for before, passes in itertools.pairwise(passes_by_slot) if passes in labels)}
    execute = PipelineExecutor.execute
    run_slot = OverlappedExecutor.run_slot
    run_schedule = parallelize.ParallelModel._run_schedule

    def begin_slot(passes: Actions) -> None:
        mode.streams.add(Section(labels.get(passes)))
        mode.recording = passes in recorded

    def marking_execute(executor: PipelineExecutor, action: PipelineAction) -> None:
        is_pass = not action.kind.startswith(("send", "receive"))
        if is_pass and not isinstance(executor, OverlappedExecutor):
            begin_slot((action,))
        execute(executor, action)
        if is_pass:
            mode.streams.add(PassPoint(action.kind, "ends"))

    def marking_run_slot(executor: OverlappedExecutor, slot: overlapped.Slot) -> None:
        begin_slot(tuple(half.compute for half in slot if half.compute))
        run_slot(executor, slot)

    def marking_run_schedule(*arguments: Any) -> None:
        run_schedule(*arguments)
        mode.streams.add(Section(UPDATE))
        mode.recording = True

    for owner, name, replacement in (
        (PipelineExecutor, "execute", marking_execute),
        (OverlappedExecutor, "run_slot", marking_run_slot),
        (parallelize.ParallelModel, "_run_schedule", marking_run_schedule),
    ):
        setattr(owner, name, replacement)
