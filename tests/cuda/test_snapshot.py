"""A checkpoint's snapshot is pinned for as long as it lives."""

import gc

import numpy as np
import torch

from k3train.checkpoint.shards import Snapshot
from tests.simulated_cuda import driver
from tests.support.ranks import on_ranks


def take_and_free():
    tensors = {"weight": torch.ones(1024, device="cuda")}
    snapshot = Snapshot(tensors)
    snapshot.take(tensors)
    snapshot.seal()
    address = np.frombuffer(snapshot.bytes, np.uint8).ctypes.data
    assert not driver.pin(address, 1), "it was not pinned"
    del snapshot
    gc.collect()
    assert not driver.unpin(address), "it is still pinned"


def test_a_freed_snapshot_is_unregistered():
    on_ranks(1, take_and_free)
