"""The cache of remote blocks. test_loader.py reads and writes whole datasets."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from k3train.data.zarr_io import BlockCache
from k3train.storage import locate

BLOCK = 1 << 18
DATA = random.Random(0).randbytes(8 * BLOCK)
SHARD = locate("shard")


def test_the_least_recently_used_block_is_evicted():
    fetched = []

    def fetch(_, start, length):
        fetched.append(start // BLOCK)
        return DATA[start : start + length]

    cache = BlockCache(2 * BLOCK)
    for block in (0, 1, 0, 2, 0, 1):
        cache.read(fetch, SHARD, block * BLOCK, 10)
    assert fetched == [0, 1, 2, 1]


@pytest.mark.parametrize("budget", [0, BLOCK - 1, 3 * BLOCK])
def test_threads_read_the_right_bytes_within_any_budget(budget):
    cache = BlockCache(budget)
    starts = random.Random(1).choices(range(len(DATA)), k=500)

    def read(start):
        return cache.read(lambda _, at, length: DATA[at : at + length], SHARD, start, 9000)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, starts)) == [DATA[start : start + 9000] for start in starts]
    assert cache.size <= budget
