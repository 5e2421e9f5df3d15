"""What checkpoints cost as a job grows, by counting."""

import json
import os
import sys
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from k3train.checkpoint import coordination
from k3train.checkpoint.dcp import plan_reads
from k3train.checkpoint.index import CheckpointIndex, RankShardSpec, build_index, shards_to_save
from k3train.checkpoint.shards import Snapshot, shard_size
from k3train.model.shard import TensorShard
from k3train.orchestrator.trainer import Trainer
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.lease import Lease
from k3train.rundir.reporter import RankReporter
from tests.support.commands import events
from tests.support.counting import lines_run
from tests.support.ranks import on_ranks
from tests.support.training import quick, run_loop


def rows_of(rank, ranks, tensors):
    """`tensors` sharded by rows, one that every rank has, and one with too few rows to go round."""
    rows = 1024 // ranks
    shards = {
        f"w{n}": TensorShard(torch.empty(rows, 8, device="meta"), (1024, 8), (rank * rows, 0)) for n in range(tensors)
    }
    few = TensorShard(torch.empty(int(rank < 3), device="meta"), (3,), (min(rank, 3),))
    return shards | {"whole": TensorShard.whole(torch.empty(5, device="meta"), primary=rank == 1), "few": few}


def specs(ranks, tensors):
    return [RankShardSpec.of(shards_to_save(rows_of(rank, ranks, tensors))) for rank in range(ranks)]


def test_the_index_costs_tensors_plus_ranks_and_a_reader_only_what_it_reads():
    def costs(ranks, tensors):
        everyone = specs(ranks, tensors)
        own = rows_of(5, ranks, tensors)
        index = CheckpointIndex(json.loads(build_index(everyone)))
        assert Counter(rank for rank, _ in plan_reads(index, own)) == {1: 1, 5: tensors}
        assert len(everyone[5].slices) == 1 and len({spec.digest for spec in everyone}) == 3
        return lines_run(lambda: build_index(everyone)), lines_run(lambda: plan_reads(index, own))

    small, planning = costs(16, 4)
    many_ranks, planning_among_many = costs(256, 4)
    assert many_ranks <= 16 * small and planning_among_many == planning
    assert costs(256, 32)[0] - many_ranks == costs(16, 32)[0] - small


def test_a_hole_in_a_tensor_is_found_before_any_save():
    with pytest.raises(AssertionError, match="do not tile w0"):
        build_index(specs(16, 2)[:-1])


def test_a_shards_size_is_known_without_its_memory():
    tensors = {"a": torch.empty(600, 1000), "b": torch.empty(3, dtype=torch.long)}
    assert shard_size({name: tensor.to("meta") for name, tensor in tensors.items()}) == len(Snapshot(tensors).bytes)


def _watched_loop(config, attempt):
    """What this rank opens or lists in the run directory, by step; and the bytes that it leaves for rank 0."""
    touched = Counter()
    posted = []
    loop = None

    def watch(event, arguments):
        if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(config.run.dir):
            touched[loop.module.step if loop else 0, os.path.basename(arguments[0])] += 1

    def post(self, receipt, real=coordination.StoreGather.post):
        posted.append(len(json.dumps(receipt)))
        real(self, receipt)

    def forbidden(*_, **__):
        raise AssertionError("this sends every rank's object to every rank, or through the GPUs")

    sys.addaudithook(watch)
    coordination.StoreGather.post = post
    coordination._RANKS_PER_KEY = 3
    dist.all_gather_object = dist.gather_object = forbidden
    reporter = RankReporter(RunDir(config.run.dir), attempt)
    reporter.node = "aabb"[dist.get_rank()]
    os.environ["NODE"] = reporter.node
    loop = Trainer(config, Mesh(config.parallel, torch.device("cpu")), reporter)
    assert loop.fit() == 0
    return touched, posted


@pytest.mark.slow
def test_only_rank_0_polls_the_run_directory_or_reads_what_grows_with_the_ranks(text_data, tmp_path):
    run = RunDir(tmp_path / "run")
    settings = ["parallel.dp=4", "train.global_batch=4", f"checkpoint.remote={tmp_path}/remote"]
    run_loop(quick(run, text_data, "train.steps=1"))
    local = [f"checkpoint.local_dir={tmp_path}/$NODE", "checkpoint.local_every_steps=1"]
    lease = Lease(run, lambda _: True, None, 0)
    results = on_ranks(4, _watched_loop, quick(run, text_data, *settings, *local, "train.steps=6"), lease.number)
    lease.release("finished", None)
    assert events(run.path, "resume") and events(run.path, "checkpoint", tier="remote", step=6)
    assert [results[0][0][step, "requests"] for step in range(2, 6)] == [1] * 4
    for rank, (touched, posted) in enumerate(results):
        assert len(posted) >= 7 and max(posted) < 120
        if rank:
            assert not [name for step, name in touched if 1 < step < 6]
            assert not {name for _, name in touched} & {"manifest.json", "index.json", "state.json", "requests"}
