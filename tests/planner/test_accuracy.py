import pytest

from k3train.parallel.pipeline.schedule import training_order
from k3train.planner.activation_model.pipeline_order import orders
from tests.support.planner_accuracy import QUICK, SHORT, SLOW, errors


@pytest.mark.parametrize(
    "overrides",
    [*QUICK[::2], *(pytest.param(layout, marks=pytest.mark.slow) for layout in [*QUICK[1::2], *SLOW])],
    ids=lambda overrides: overrides.removeprefix(SHORT).strip(),
)
def test_the_plan_is_what_real_ranks_measure(overrides):
    memory, traffic = errors(overrides)
    assert memory == pytest.approx(dict.fromkeys(memory, 0), abs=0.10)
    assert traffic == pytest.approx(dict.fromkeys(traffic, 0), abs=0.02)


@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble"])
@pytest.mark.parametrize(("ranks", "virtual", "count"), [(2, 1, 1), (3, 1, 9), (4, 2, 3), (4, 3, 12), (4, 2, 10)])
def test_the_planned_order_of_work_is_the_real_one(schedule, ranks, virtual, count):
    for rank, planned in enumerate(orders(schedule, ranks, virtual, count)):
        real = training_order(schedule, rank, ranks, virtual, count)
        assert sorted(planned) == sorted(real)
        assert [a for a in planned if "receive" not in a.kind] == [a for a in real if "receive" not in a.kind]
