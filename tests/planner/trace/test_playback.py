"""Small traces whose times were worked out by hand."""

from dataclasses import replace

import pytest

from k3train.planner.hardware import KINDS, Hardware, Rates
from k3train.planner.trace import pricing
from k3train.planner.trace.copy_backlog import add_copy_backlog
from k3train.planner.trace.events import Collective, HostCopy, HostWait, Kernel, Origin, RankTrace, Section, Wait, Work
from k3train.planner.trace.playback import play

HERE = Origin("here", "forward")
NEAR = 1  # A rank in the same node as rank 0.
FAR = 8
H100 = KINDS["h100"]


class UnitHardware(Hardware):
    """Everything moves a byte a second, without latency, and kernels run at half speed beside a collective."""

    @property
    def rates(self):
        no_latency = dict.fromkeys(("kernel_gap", "ring_latency", "hop_latency", "exchange_latency"), 0)
        return Rates(*[1.0] * 9, speed_beside_collective=0.5, **no_latency)


UNIT = UnitHardware("unit", 1, 1, 1, 1)


def kernel(seconds, stream=0):
    return Kernel(stream, "kernel", HERE, Work("memory", seconds))


def exchange(stream, seconds, peer=FAR, axis="ep"):
    return Collective(stream, "all_to_all", HERE, axis, ((peer, seconds),), ((peer, seconds),))


def played(*events):
    time = play(RankTrace(0, 0, [Section("only"), *events]), UNIT)["only"]
    assert time.seconds == pytest.approx(sum(time.kernels.values()) + time.slowdown + sum(time.waits.values()))
    return time


def test_an_exchange_is_hidden_only_by_the_kernels_queued_before_its_wait():
    sending = exchange(1, 10)
    exposed = played(sending, Wait(0, 1, 1), kernel(3))
    assert (exposed.seconds, exposed.slowdown, exposed.waits) == (13, 0, {sending: 10})
    hidden = played(sending, kernel(3), Wait(0, 1, 1))
    assert (hidden.seconds, hidden.slowdown, hidden.waits) == (10, 3, {sending: 4})
    # 5 of the kernel's 8 seconds are done when the exchange ends.
    assert played(sending, kernel(8), Wait(0, 1, 1)).seconds == 13


def test_a_collective_starts_after_the_kernels_before_it():
    assert played(kernel(4), Wait(1, 0, 2), exchange(1, 10), Wait(0, 1, 2)).seconds == 14


def test_collectives_share_the_network_card_but_not_with_nvlink():
    short = exchange(1, 2)
    long = exchange(2, 6, axis="dp")
    assert played(short, long, Wait(0, 1, 1), Wait(0, 2, 1)).waits == {short: 4, long: 4}
    assert played(exchange(1, 2, NEAR), long, Wait(0, 1, 1), Wait(0, 2, 1)).seconds == 6


def test_one_group_runs_its_collectives_in_turn():
    assert played(exchange(1, 2, NEAR), exchange(1, 6), Wait(0, 1, 2)).seconds == 8


def test_a_wait_is_charged_to_the_first_cause():
    copy = HostCopy(1, HERE, 5, to_host=False)
    sending = exchange(2, 2)
    assert played(copy, Wait(2, 1, 1), sending, Wait(0, 2, 2)).waits == {copy: 5, sending: 2}


def test_pcie_has_two_directions_and_slows_no_kernel():
    out = HostCopy(1, HERE, 5, to_host=True)
    assert played(out, HostCopy(2, HERE, 5, to_host=False), kernel(5)).seconds == 5
    assert played(out, out._replace(stream=2)).seconds == 10


def test_kernels_of_two_streams_share_the_cores():
    assert played(kernel(2), kernel(3, stream=1), Wait(0, 1, 1)).seconds == 5


def test_a_host_that_waits_issues_nothing():
    copy = HostCopy(1, HERE, 5, to_host=True)
    assert played(copy, kernel(4)).seconds == 5
    assert played(copy, HostWait(1, 1), kernel(4)).seconds == 9


def test_a_send_to_another_stage_loads_the_card_and_its_wait_is_left_out():
    send = Collective(1, "send_receive", HERE, "pp", sent=((FAR, 3),))
    events = [Section("a"), send, Wait(0, 1, 1), Section("b"), exchange(2, 3), Wait(0, 2, 1)]
    times = play(RankTrace(0, 0, events), UNIT)
    assert (times["a"].seconds, times["a"].sends, times["b"].seconds) == (0, [6], 6)


def test_a_trace_that_cannot_end_is_refused():
    with pytest.raises(ValueError, match="never finishes"):
        played(Wait(0, 1, 1))


@pytest.mark.parametrize(("copied", "seconds"), [(4, 5), (8, 8)])
def test_a_recurring_slot_is_no_faster_than_its_copies(copied, seconds):
    trace = RankTrace(0, 0, [Section("slot"), HostCopy(1, HERE, copied, to_host=True), kernel(5), Section(None)])
    times = play(trace, UNIT)
    assert times["slot"].seconds == 5
    add_copy_backlog(times, trace, {"slot": "slot"}, 1)
    assert (times["slot"].seconds, sum(times["slot"].waits.values())) == (seconds, seconds - 5)


def test_copies_of_a_forward_pass_may_last_through_the_backward_pass():
    copy = HostCopy(1, HERE, 10, to_host=True)
    trace = RankTrace(0, 0, [Section("f"), copy, kernel(3), Section("b"), kernel(6), Section(None)])
    times = play(trace, UNIT)
    add_copy_backlog(times, trace, {"f": "b", "b": "f"}, 1)
    assert (times["f"].seconds, times["b"].seconds) == (4, 6)


def test_links_follow_from_the_ranks():
    def sent(hardware=H100, **sizes):
        found = pricing.link_bytes(Collective(1, "any", HERE, "dp", **sizes), 8, hardware)
        return found["network", "out"], found["nvlink", "out"]

    assert sent(sent=((7, 1), (9, 10), (15, 100), (16, 1000))) == (1001, 110)
    assert sent(KINDS["gb200"], sent=((7, 1), (64, 10))) == (10, 1)
    assert sent(ring=(8, 9), ring_bytes=100) == (0, 100)
    assert sent(ring=tuple(range(0, 64, 8)), ring_bytes=100) == (100, 0)
    assert sent(ring=tuple(range(0, 64, 2)), ring_bytes=100) == (25, 75)


@pytest.mark.parametrize(
    ("work", "seconds"),
    [
        (Work("matmul", 0, 643 * 10**12), 1),
        (Work("matmul", 2 * 2680 * 10**9, 643 * 10**12), 2),
        (Work("matmul", 0, 643 * 10**12, "float8"), 0.68),
        (Work("matmul", 0, 50 * 10**12, "float32"), 1),
        (Work("grouped_matmul", 0, 600 * 10**12, "float8"), 0.68),
        (Work("attention", 0, 470 * 10**12), 1),
        (Work("attention_backward", 0, 430 * 10**12), 1),
        (Work("kda", 2680 * 10**9), 2.9),
    ],
)
def test_a_kernel_on_an_h100(work, seconds):
    assert pricing.kernel_seconds(work, H100.rates) == pytest.approx(seconds + 2e-6, rel=1e-9)


def test_rates_scale_with_the_data_sheet():
    rates = replace(H100, tflops=2 * 989, network_bandwidth=100).rates
    assert (rates.grouped_matmul, rates.network) == (1200e12, 86e9)
    assert (rates.nvlink, rates.memory, rates.host, rates.speed_beside_collective) == (300e9, 2680e9, 25.6e9, 0.92)


def test_two_streams_may_wait_for_each_other_thousands_of_times():
    back_and_forth = [wait for turn in range(1, 3001) for wait in (Wait(2, 1, turn), Wait(1, 2, turn))]
    time = play(RankTrace(0, 0, [Section("only"), kernel(3, stream=1), *back_and_forth, Wait(0, 1, 3001)]), UNIT)
    assert time["only"].seconds == 3
