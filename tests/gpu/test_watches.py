"""The stream's waits, and checksums, on a GPU."""

import time

import pytest
import torch

from k3train.orchestrator.callbacks.checksums import Checksums, digest
from k3train.parallel.comm_timer import waits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")


def test_a_wait_for_another_stream_is_measured_though_the_host_goes_on(device):
    other = torch.cuda.Stream()
    began = time.perf_counter()
    with waits.measured(device):
        with torch.cuda.stream(other):
            torch.cuda._sleep(1_000_000_000)
        with waits:
            torch.cuda.current_stream().wait_stream(other)
        assert not other.query()
        torch.cuda.synchronize()
    assert 0.2 < waits.seconds < time.perf_counter() - began


def test_checksums_are_those_of_the_cpu(device):
    tensors = {str(size): torch.randn(size) for size in (0, 5, 60_000, 3_000_001)}
    ours = Checksums({name: tensor.to(device) for name, tensor in tensors.items()}, device).take()
    theirs = Checksums(tensors, torch.device("cpu")).take()
    assert torch.equal(ours.cpu(), theirs) and digest(ours).item() == digest(theirs).item()
