"""Which rank is named when a GPU stops. Real ranks under `LocalWorkers`, with stand-ins for CUDA's events."""

import ctypes
import threading
import time
from dataclasses import dataclass

import pytest
import torch

from k3train.launch.agent import gpu_state, workers
from k3train.launch.common.faults import classify
from k3train.launch.common.stack_dump import StackDump
from k3train.parallel import stream_marks
from k3train.parallel.comm_timer import CommTimer, waits
from k3train.rundir.events import StepSkipped
from tests.support.workers import wait_until, workers_of

GPU = torch.device("cuda", 3)


@dataclass
class Gpu:
    """A stream that has passed its first `passed` events. Marks 0, 2, 4... begin a wait, and the others end one."""

    passed: int = 0
    recorded: int = 0
    queries: int = 0
    made: int = 0

    def install(self, patch):
        gpu = self
        thread = threading.local()

        class Event:
            def __init__(self):
                gpu.made += 1

            def record(self, stream):
                self.number = gpu.recorded
                gpu.recorded += 1

            def query(self):
                assert thread.device == GPU
                gpu.queries += 1
                return gpu.has_passed(self.number)

        patch(torch.cuda, "Event", Event)
        patch(torch.cuda, "current_stream", lambda device: None)
        patch(torch.cuda, "set_device", lambda device: setattr(thread, "device", device))

    def has_passed(self, number):
        return number < self.passed


class Advancing(Gpu):
    """It has passed one more wait each time that it is looked at."""

    def has_passed(self, number):
        if number < self.passed:
            return True
        self.passed += 2
        return False


class Broken(Gpu):
    def has_passed(self, number):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nFor debugging consider passing...")


class Blocking(Gpu):
    def has_passed(self, number):
        time.sleep(1000)


class BlockingWithTheGil(Gpu):
    """As torch's query does."""

    def has_passed(self, number):
        ctypes.PyDLL(None).sleep(1000)


def dump_of(gpus, tmp_path, monkeypatch, hang_timeout=0.2):
    """Every host has enqueued the same five waits, and is blocked on the same line."""

    def task(reporter):
        gpus[reporter.rank].install(setattr)
        waits.mark_streams(GPU)
        for _ in range(5):
            with waits, waits:
                pass
        time.sleep(0.1)
        reporter.set_deadline("main", "step 3", 1000)
        reporter.record(StepSkipped(step=1))  # Any event tells the test that the work is queued.
        time.sleep(1000)

    monkeypatch.setattr(gpu_state, "_SECOND_LOOK_SECONDS", 0.01)
    if any(type(gpu) is Blocking for gpu in gpus):
        monkeypatch.setattr(gpu_state, "_ANSWER_SECONDS", 1.0)
    if any(type(gpu) is BlockingWithTheGil for gpu in gpus):
        monkeypatch.setattr(workers, "_RECORD_SECONDS", 2.0)
    with workers_of(task, len(gpus), tmp_path, f"resilience.hang_timeout_seconds={hang_timeout}") as node:
        wait_until(node, lambda: len(node.events) == len(gpus))
        stacks, progress, faults = node.workers.dump_stacks(1, str(tmp_path / "flight"))
    assert all("in task" in stack.text for stack in stacks)
    return StackDump.of(0, 1, True, stacks, progress), faults


@pytest.mark.parametrize(
    ("gpus", "suspects"),
    [
        ([Gpu(5), Gpu(4), Gpu(5)], [1]),
        ([Gpu(7), Gpu(5), Gpu(4)], [2]),
        ([Gpu(5), Gpu(10), Gpu(5)], [1]),
        ([Gpu(5), Gpu(5), Gpu(5)], []),
        ([Gpu(5), Advancing(2), Gpu(5)], []),
        ([Gpu(5), Blocking(), Gpu(5)], [1]),
        ([Gpu(5), BlockingWithTheGil(), Gpu(4)], [2]),
    ],
    ids=["stuck", "a chain waits", "stuck past its marks", "all wait", "busy", "blocks", "blocks behind a stuck one"],
)
def test_the_gpu_that_the_others_wait_for_is_named(gpus, suspects, tmp_path, monkeypatch):
    dump, faults = dump_of(gpus, tmp_path, monkeypatch)
    assert dump.suspects == suspects and not faults
    stuck = [rank for stack in dump.stacks if stack.state == " with a stuck GPU, in step 3" for rank in stack.ranks]
    assert stuck == [rank for rank, gpu in enumerate(gpus) if gpu.passed == 4]


def test_a_gpu_in_a_long_kernel_is_not_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_state, "_LONGEST_WORK_SECONDS", 300.0)
    dump, _ = dump_of([Gpu(5), Gpu(4)], tmp_path, monkeypatch, hang_timeout=600)
    assert dump.suspects == []


def test_the_error_of_a_gpu_that_hangs_is_its_fault(tmp_path, monkeypatch):
    dump, (fault,) = dump_of([Gpu(5), Broken()], tmp_path, monkeypatch)
    assert dump.suspects == [1] and classify(fault) == "gpu"
    assert str(fault).startswith("rank 1 on a hung in step 3") and str(fault).endswith("ECC error encountered")


def test_marks_ask_the_gpu_nothing_and_are_bounded(monkeypatch):
    gpu = Gpu()
    gpu.install(monkeypatch.setattr)
    monkeypatch.setattr(stream_marks, "_KEPT_MARKS", 8)
    own = CommTimer()
    own.mark_streams(GPU)
    with own.ignored():
        for _ in range(50):
            with own:
                pass
    assert (gpu.recorded, gpu.made, gpu.queries) == (100, 8, 0)

    torch.cuda.set_device(GPU)
    assert own.stream_marks.position() is None
    gpu.passed = 96
    assert not own.stream_marks.position().waiting
    with own:
        gpu.passed = 101
        assert own.stream_marks.position().waiting
