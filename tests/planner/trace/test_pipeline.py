"""The pipeline's schedule, run on slots with given times, against the known lengths of its bubble."""

import pytest

from k3train.config.parallel import ParallelConfig
from k3train.planner.dry_run.tracing import schedule_slots
from k3train.planner.trace.events import PassPoint
from k3train.planner.trace.pipeline import finishing_time
from k3train.planner.trace.playback import SectionTime
from k3train.planner.trace.slots import kind_of, sample_of

SECONDS = {"forward": 1, "backward": 2, "backward_inputs": 1, "backward_weights": 1}


def schedule(name, pp, virtual, count):
    parallel = ParallelConfig(pp=pp, virtual_stages=virtual, schedule=name)
    return [schedule_slots(parallel, rank, count) for rank in range(pp)]


def step(name, pp, virtual, count, send=0.0, slowness=None):
    """Each pass waits for its input when it begins, and the passes of a pair run one after the other."""
    slots = schedule(name, pp, virtual, count)
    first_inputs = {("forward", 0), ("backward", pp * virtual - 1), ("backward_inputs", pp * virtual - 1)}
    times = [{} for _ in slots]
    for rank, own in enumerate(slots):
        for kind in {kind_of(slot, count) for slot in own}:
            time = times[rank][kind] = SectionTime(sends=[send] * len(kind))
            for one in kind:
                if one.kind != "backward_weights" and one[:2] not in first_inputs:
                    time.points[PassPoint(one.kind, "waits")] = time.seconds
                time.seconds += SECONDS[one.kind] * (slowness or {}).get(rank, 1)
                time.points[PassPoint(one.kind, "ends")] = time.seconds
    return finishing_time(slots, times, count)


@pytest.mark.parametrize(
    ("name", "virtual", "bubble"),
    [("1f1b", 1, 3 * 3), ("zero_bubble", 1, 3 * 1), ("overlapped", 1, 3 * 3), ("overlapped", 2, 3 * 3)],
)
def test_even_stages_give_the_textbook_bubble(name, virtual, bubble):
    assert step(name, 4, virtual, 16) == 16 * virtual * 3 + bubble


def test_a_receive_that_is_posted_early_holds_up_the_sends_behind_it():
    """torch's interleaved order does that while the pipeline fills, so its bubble is longer than the textbook's 9."""
    few, many = (step("1f1b", 4, 2, count) - count * 2 * 3 for count in (8, 32))
    assert few == many > 9


def test_one_micro_batch_pays_for_every_send():
    assert step("1f1b", 4, 1, 1, send=0.25) == 4 * 3 + 6 * 0.25


def test_the_slowest_stage_sets_the_pace():
    assert step("1f1b", 4, 1, 16, slowness={3: 2}) == 16 * 6 + 3 * 3


@pytest.mark.parametrize("name", ["1f1b", "zero_bubble", "overlapped"])
def test_a_few_micro_batches_make_a_slot_of_every_kind(name):
    for slots in schedule(name, 8, 3, 64):
        sample = sample_of(slots, 64)
        assert set(sample.timed.values()) == {kind_of(slot, 64) for slot in slots if slot.passes}
        assert {action.micro for passes in sample.timed for action in passes} <= set(sample.micro_batches)
        assert len(sample.micro_batches) <= 16
