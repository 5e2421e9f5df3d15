"""The released code's loss and gradients, from sharded ranks that each read only their part of the folder."""

import numpy as np
import pytest
import torch

from k3train import load_config
from k3train.data.batch import Batch, MediaSpan
from k3train.data.dataset import MediaItem
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.orchestrator.losses.next_token import NextTokenObjective
from k3train.parallel import vision_balance
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from tests.support.numerics import GOLDEN, assert_golden_gradients, golden
from tests.support.ranks import assemble, on_ranks, snapshot


def golden_batch(case, config):
    """Two rows, padded to a length that the layouts divide. The pixels are on the scale of bytes, but not rounded."""
    expected = golden(case)
    rows, length = expected["input_ids"].shape
    batch = Batch.empty(2, length + -length % 4)
    batch.ids[:rows, :length] = expected["input_ids"]
    batch.targets[:rows, : length - 1] = expected["labels"][:, 1:]
    if "grid_thws" in expected:
        places = np.flatnonzero(batch.ids[0] == config.model.media_placeholder_token_id)
        pixels = expected["pixel_values"]
        for grid in map(tuple, expected["grid_thws"].tolist()):
            item = MediaItem(grid, ((pixels[: np.prod(grid)] * 0.5 + 0.5) * 255).numpy())
            batch.media.append(MediaSpan(item, 0, places[0], 0, item.tokens))
            places = places[item.tokens :]
            pixels = pixels[np.prod(grid) :]
    return batch


def gradients(case, config):
    mesh = Mesh(config.parallel, torch.device("cpu"))
    batch = golden_batch(case, config)
    model = ParallelModel(config, mesh)
    weight = 1 / int((batch.targets >= 0).sum())
    each = 2 // mesh.dp.size
    fill_first_weights(model)
    sums = model.forward_backward(
        batch.rows(each * mesh.dp.rank, each * (mesh.dp.rank + 1)), 1, NextTokenObjective(weight)
    )
    return mesh.world.all_reduce(sums)[0].item() * weight, snapshot(model.weights, model.gradients())


@pytest.mark.parametrize("layout", ["tp=2", "dp=2 ep=2", "cp=2", "pp=2"])
@pytest.mark.parametrize("case", ["a", "b", "c"])
def test_golden_loss_and_gradients(case, layout):
    """In case c the second row is all padding: one data rank has no target and no image."""
    folder = GOLDEN / ("b/packed" if case == "b" else case)
    config = load_config("tiny", [f"model.pretrained={folder}", *(f"parallel.{s}" for s in layout.split())])
    losses, snapshots = zip(*on_ranks(2, gradients, case, config), strict=True)
    assert abs(losses[0] - golden(case)["loss"]) < 1e-5
    assert_golden_gradients(assemble(snapshots), golden(case), config.model)


def test_images_are_assigned_by_cost():
    costs = [9, 1, 1, 5, 4, 1, 3, 3]
    owners = vision_balance.assign_by_cost(costs, 3)
    assert [sum(c for c, owner in zip(costs, owners, strict=True) if owner == rank) for rank in range(3)] == [9, 9, 9]
