"""The adapter for DeepEP, on a stand-in. The library itself needs GPUs."""

import sys

import pytest
import torch

from k3train import load_config
from k3train.config import deepep_checks
from k3train.errors import InputError
from k3train.launch.validate import check_run
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.connections import connect
from k3train.parallel.mesh import Mesh
from tests.support import deep_ep
from tests.support.ranks import on_ranks
from tests.support.rehearsing import configured

FITTING = "train.dtype=bfloat16 model.routed_expert_hidden_size=256"


def with_and_without(config):
    """Returns DeepEP's calls. Within one node it adds in the order of the all-to-alls, so no bit may differ."""
    sys.modules["deep_ep"] = deep_ep
    mesh = Mesh(config.parallel, torch.device("cpu"))
    gradients = []
    for dispatcher in ("all_to_all", "deepep"):
        connect(config.replace(parallel={"dispatcher": dispatcher}), mesh)
        module = LMTrainModule(config, mesh)
        module.start()
        module.train_step()
        gradients.append({name: gradient.clone() for name, gradient in module.model.gradients().items()})
        module.close()
    assert gradients[0].keys() == gradients[1].keys()
    assert [name for name, gradient in gradients[0].items() if not gradient.equal(gradients[1][name])] == []
    return mesh.deepep.buffer.calls


FORWARD = ["dispatch", "combine"]


@pytest.mark.parametrize(
    ("layout", "calls"),
    [
        ("tp=2 balanced_experts=true", [*FORWARD, "cached dispatch", "cached dispatch", "combine"]),
        pytest.param("dp=2 memory.dispatch=keep", [*FORWARD, "cached dispatch", "combine"], marks=pytest.mark.slow),
        pytest.param("cp=2 memory.residuals=recompute", FORWARD * 2, marks=pytest.mark.slow),
        pytest.param("dp=2 schedule=overlapped train.micro_batch=1 train.global_batch=8", [], marks=pytest.mark.slow),
    ],
)
def test_it_gives_the_gradients_of_the_all_to_alls(layout, calls, text_data):
    sizes = f"model.num_hidden_layers=2 model.num_experts_per_token=3 train.global_batch=2 data.sources=[{text_data}]"
    for made in on_ranks(2, with_and_without, configured(f"{FITTING} {sizes} ep=2 {layout}")):
        assert made and made[: len(calls)] == calls


@pytest.fixture
def installed(monkeypatch):
    versions = {"deep_ep": "2.1.0+dd758ca", "nvidia-nccl-cu13": "2.30.4"}
    monkeypatch.setattr(deepep_checks, "installed_version", versions.get)
    return versions


def flagship(*overrides):
    return load_config("k3-pretrain", ["data.sources=[unused]", "parallel.dispatcher=deepep", *overrides])


@pytest.mark.parametrize(
    ("setting", "versions", "reason"),
    [
        ("parallel.ep=1", {}, "parallel.ep=2 or more"),
        ("train.dtype=float32", {}, "train.dtype=bfloat16"),
        ("train.device=cpu", {}, "train.device=cuda"),
        ("model.routed_expert_hidden_size=3200", {}, "no multiple of 256"),
        ("model.num_experts_per_token=40", {}, "more than 32"),
        ("parallel.ep=4 parallel.balanced_experts=true", {}, "there are 4, 1792 and 448"),
        ("parallel.ep=28", {}, "does not lie evenly on nodes of 8"),
        ("", {"deep_ep": None}, "needs deep_ep 2.1 or later, and finds none"),
        ("", {"deep_ep": "1.2.1+9af0e0d"}, "finds 1.2.1"),
        ("", {"nvidia-nccl-cu13": "2.29.7"}, "needs NCCL 2.30.4 or later, and finds 2.29.7"),
    ],
)
def test_what_it_cannot_do_is_named(setting, versions, reason, installed):
    deepep_checks.check_deepep(flagship())
    installed.update(versions)
    with pytest.raises(InputError, match=reason):
        deepep_checks.check_deepep(flagship(*setting.split()))


def test_it_is_refused_before_the_queue(tmp_path):
    config = configured(f"dp=2 ep=2 dispatcher=deepep run.dir={tmp_path}/run")
    with pytest.raises(InputError, match=r"parallel.dispatcher=deepep cannot be used: it needs train.device=cuda"):
        check_run(config)
