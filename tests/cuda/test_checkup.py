"""The checks of links that k3 doctor --cluster runs, which is the first job on a new cluster."""

import torch.distributed as dist

from k3train import load_config
from k3train.orchestrator.cluster_check import links
from k3train.orchestrator.cluster_check.group import CheckGroup
from k3train.orchestrator.distributed import choose_device
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from k3train.workflows.cluster_check.job import cluster_check_config
from tests.support.commands import events
from tests.support.ranks import on_ranks


def _check_links(config):
    """The team makes process groups of its own, and leaves the one that `on_ranks` ends with."""
    store = dist.group.WORLD.get_group_store()
    rank = dist.get_rank()
    ranks = dist.get_world_size()
    dist.destroy_process_group()
    links._VALUES["cuda"] = 1 << 12
    links.check_links(
        CheckGroup(config, choose_device(config, rank), store, RankReporter(RunDir(config.run.dir), 1), rank, ranks)
    )
    dist.init_process_group("gloo", store=dist.PrefixStore("end", store), rank=rank, world_size=ranks)


def test_every_link_passes(tmp_path):
    config = cluster_check_config(
        load_config("tiny", [f"run.dir={tmp_path}/run", "train.device=cuda"]), keep_time=False
    )
    RunDir(config.run.dir).create()
    on_ranks(4, _check_links, config)
    checks = {event["name"]: event for event in events(config.run.dir, "checkup")}
    assert [check["status"] for check in checks.values()] == ["passed"] * 6
    assert "pinned memory" in checks["device to host"]["detail"]
