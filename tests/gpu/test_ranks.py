"""Ranks that share one GPU, over real NCCL. Every layout is the same run as one rank, with pictures and the MTP layer.

The layouts in float32 use the PyTorch forms, so that a failure there is the layout's or NCCL's, and not a kernel's.
"""

import numpy as np
import pytest
import torch

import k3train
from tests.support.commands import k3
from tests.support.numerics import error
from tests.support.training import saved_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="this needs a GPU")

SETTINGS = [
    # Wide initial weights leave no term of the model too small to show a mistake.
    "model.initializer_range=0.1",
    "model.num_hidden_layers=4",
    "model.attn_res_block_size=2",
    "model.num_nextn_predict_layers=1",
    "data.seq_len=32",
    "train.global_batch=4",
    "train.eval_sequences=4",
    "train.steps=2",
    "optim.schedule=constant",
    "optim.warmup_steps=0",
    "kernels.backend=torch",
    "mlflow.enabled=false",
    # A hang ends the run with its diagnosis, well within the part's limit.
    "resilience.max_restarts_without_progress=0",
    "resilience.start_timeout_seconds=180",
    "resilience.hang_timeout_seconds=90",
]
PRECISIONS = {"float32": [], "bfloat16": ["train.dtype=bfloat16", "kernels.backend=triton"]}
# Against one rank in float32. They are those of the same comparison on a CPU.
TOLERANCES = {
    "float32": {"loss": 1e-4, "val_loss": 1e-4, "grad_norm": 1e-4},
    "bfloat16": {"loss": 0.02, "val_loss": 0.02, "grad_norm": 0.1},
}
TWO_RANKS = [
    "dp=2",
    "tp=2",
    "dp=2 ep=2",
    "cp=2 context_attention=ulysses",
    "cp=2 context_attention=latent",
    "pp=2",
    "dp=2 ep=2 schedule=overlapped",
    "bfloat16 dp=2 ep=2",
    "bfloat16 cp=2 context_attention=latent",
]
FOUR_RANKS = [
    "pp=2 virtual_stages=2 schedule=overlapped tp=2 ep=2 balanced_experts=true sharding=zero1",
    "dp=2 tp=2 ep=4 balanced_experts=true",
    "pp=2 virtual_stages=2 schedule=zero_bubble dp=2 ep=2 sharding=zero3",
    "bfloat16 tp=2 cp=2 ep=2 context_attention=ulysses",
    "dp=4 replicas=2 ep=2",
    "dp=4 ep=4 sharding=zero1",
    "tp=4",
    "cp=4 context_attention=ulysses",
    "cp=4 context_attention=latent",
    "pp=4",
]


def train(run, data, device, *settings):
    places = [f"run.dir={run}", f"data.sources=[{data}]", f"train.device={device.type}"]
    k3("train", "tiny-vision", *SETTINGS, *places, *settings, env={"K3_SHARE_GPU": "1"})
    return run


@pytest.fixture(scope="session")
def one_rank(mixed_data, device, tmp_path_factory):
    return train(tmp_path_factory.mktemp("one-rank") / "run", mixed_data, device, "train.micro_batch=4")


def largest_difference(run, reference, key):
    """Of a metric over the steps that have it, as a share of the reference's."""
    ours, expected = ([line[key] for line in k3train.Run(f).metrics() if key in line] for f in (run, reference))
    return float(np.abs(np.divide(ours, expected) - 1).max())


def assert_same_optimizer_state(run, reference):
    """Its moments hold each tensor's gradients. The second gradient also carries the first update's rounding."""
    ours, theirs = (saved_tensors(folder, "optimizer/") for folder in (run, reference))
    assert ours.keys() == theirs.keys()
    errors = {name: error(ours[name], tensor) for name, tensor in theirs.items()}
    assert {name: value for name, value in errors.items() if not value < 1e-3} == {}


@pytest.fixture
def check(one_rank, mixed_data, device, tmp_path, record_property):
    def check_layout(layout):
        dtype = "bfloat16" if layout.startswith("bfloat16 ") else "float32"
        settings = [f"parallel.{setting}" for setting in layout.removeprefix("bfloat16 ").split()]
        run = train(tmp_path / "run", mixed_data, device, *settings, *PRECISIONS[dtype])
        hashes, expected = ([line["batch_hash"] for line in k3train.Run(f).metrics()] for f in (run, one_rank))
        assert hashes == expected
        for key, tolerance in TOLERANCES[dtype].items():
            difference = largest_difference(run, one_rank, key)
            record_property(key, difference)
            assert difference < tolerance, key
        if dtype == "float32":
            assert_same_optimizer_state(run, one_rank)

    return check_layout


@pytest.mark.parametrize("layout", TWO_RANKS)
def test_two_ranks(layout, check):
    check(layout)


@pytest.mark.parametrize("layout", FOUR_RANKS)
def test_four_ranks(layout, check):
    check(layout)
