"""Whatever a run uses of its groups has been used once before its model is built."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from k3train.config.parallel_checks import world_size
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.connections import connect
from k3train.parallel.mesh import Mesh
from k3train.planner.dry_run.measuring_mode import named
from k3train.posttrain.rl.train_module import RLTrainModule
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from tests.support.policies import save_terse_model, talking
from tests.support.ranks import on_ranks
from tests.support.rehearsing import configured

CPU = torch.device("cpu")


class Uses(TorchDispatchMode):
    """Collects each operation's group and kind, and the peer of a send or a receive."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        if operator.namespace == "c10d":
            arguments = named(operator, args, kwargs or {})
            group = dist.ProcessGroup.unbox(arguments["process_group"])
            if group.size() > 1:
                self.seen.add((group.group_name, operator._opname, arguments.get("dst", arguments.get("src"))))
        return operator(*args, **(kwargs or {}))


def connected_and_used(config):
    mesh = Mesh(config.parallel, CPU)
    with Uses() as connected:
        connect(config, mesh)
    module = (
        RLTrainModule(config, mesh, RankReporter(RunDir(config.run.dir), 1))
        if config.rl.tasks
        else LMTrainModule(config, mesh)
    )
    module.start()
    with Uses() as used:
        module.train_step()
    module.close()
    return {"connected": connected.seen, "used": used.seen}


@pytest.mark.parametrize(
    "layout",
    [
        "dp=2 tp=2 ep=2 replicas=2 model.num_nextn_predict_layers=1",
        "pp=3 virtual_stages=2 model.num_hidden_layers=6 train.global_batch=3",
        pytest.param("cp=2 pp=2 ep=2 balanced_experts=true", marks=pytest.mark.slow),
        pytest.param("dp=2 tp=2 ep=4 ranks_per_node=2 balanced_experts=true", marks=pytest.mark.slow),
        pytest.param("cp=2 dp=2 context_attention=latent sharding=zero3", marks=pytest.mark.slow),
    ],
)
def test_a_step_uses_only_what_was_connected(layout, text_data):
    config = configured(f"model.num_hidden_layers=2 train.global_batch=2 data.sources=[{text_data}] {layout}")
    for rank in on_ranks(world_size(config), connected_and_used, config):
        assert len(rank["used"]) > 3
        assert rank["used"] - rank["connected"] == set()


@pytest.mark.slow
def test_a_step_of_rl_uses_only_what_was_connected(tmp_path):
    (tmp_path / "model").mkdir()
    config = talking(tmp_path / "run", save_terse_model(tmp_path / "model"), "parallel.dp=3", "rl.max_new_tokens=4")
    RunDir(config.run.dir).create()
    for rank in on_ranks(3, connected_and_used, config):
        assert any(kind == "_allgather_base_" for _, kind, _ in rank["used"])
        assert rank["used"] - rank["connected"] == set()
