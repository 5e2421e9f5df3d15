import numpy as np
import pytest
import torch

from k3train.kernels.registry import ops
from k3train.orchestrator.lm_module import LMTrainModule
from k3train.parallel.mesh import Mesh
from k3train.rundir import RunDir
from k3train.rundir.model_stats import read_model_stats
from tests.support.ranks import on_ranks
from tests.support.training import quick, run_loop

SIZES = ["model.num_hidden_layers=4", "model.attn_res_block_size=2", "train.steps=2", "optim.lr=0.2", "data.seq_len=32"]


def _train_without_callbacks(config):
    """Returns the metrics of two steps, and the shares that the model's own mixes had in the second."""
    module = LMTrainModule(config, Mesh(config.parallel, torch.device("cpu")))
    mixes = []
    mix = ops.mix_and_norm
    module.start()

    def spy(sources, query, weight, eps):
        keys = torch.stack(sources).detach().flatten(1, -2)
        mixes.append((keys @ query.detach() / (keys.square().mean(-1) + eps).sqrt()).softmax(0).mean(1).tolist())
        return mix(sources, query, weight, eps)

    first = module.train_step()
    ops.mix_and_norm = spy
    return [first, module.train_step()], mixes


def train(folder, data, *more):
    """Returns the metrics and the last model statistics of a run."""
    assert run_loop(quick(folder, data, *SIZES, *more)) == 0
    return list(RunDir(folder).metrics.entries()), read_model_stats(RunDir(folder))


@pytest.fixture(scope="module")
def alone(text_data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), text_data, "train.micro_batch=2")


def test_a_reading_is_what_the_model_did_and_changes_nothing(alone, text_data, tmp_path):
    lines, reading = alone
    config = quick(tmp_path, text_data, *SIZES, "train.micro_batch=2")
    ((plain, mixes),) = on_ranks(1, _train_without_callbacks, config)
    assert [(line["loss"], line["grad_norm"]) for line in lines] == [
        (line["loss"], line["grad_norm"]) for line in plain
    ]
    assert lines[1]["rank_memory_gib"] > 0 and (reading.step, reading.expert_layers) == (2, [1, 2, 3])
    load = np.array(reading.expert_load)
    assert (load.max(1) / load.mean(1)).max() == pytest.approx(lines[1]["expert_load"])
    assert [len(row) for row in reading.attn_res] == [1, 2, 2, 2, 2, 3, 3, 3, 3]
    assert np.concatenate(reading.attn_res[1:]) == pytest.approx(np.concatenate(mixes), abs=1e-4)
    assert max(abs(row[0] - 1 / len(row)) for row in reading.attn_res) > 0.01  # They have left their start.


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.pp=2 parallel.tp=2 parallel.ep=2 parallel.sharding=zero3",
        pytest.param("parallel.dp=2 parallel.cp=2 memory.residuals=recompute", marks=pytest.mark.slow),
    ],
)
def test_a_reading_does_not_depend_on_the_layout(alone, text_data, tmp_path, layout):
    rows = [] if "dp=2" in layout else ["train.micro_batch=2"]
    expected = alone[1]
    reading = train(tmp_path, text_data, *rows, *layout.split())[1]
    assert reading.expert_layers == expected.expert_layers
    assert np.sum(reading.expert_load, 1).tolist() == np.sum(expected.expert_load, 1).tolist()
    assert np.abs(np.subtract(reading.expert_load, expected.expert_load)).max() <= 2  # Rounding can flip a near tie.
    assert np.concatenate(reading.attn_res) == pytest.approx(np.concatenate(expected.attn_res), abs=5e-3)
