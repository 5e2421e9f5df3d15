"""A loss from train.loss: its gradients against plain autograd, and in every layout."""

import pytest
import torch
import torch.nn.functional as F

from k3train import ZLoss
from k3train.config.parallel_checks import world_size
from k3train.errors import InputError
from k3train.kernels.reference import loss as reference_loss
from k3train.orchestrator.losses.custom import CustomLoss, build_custom_loss
from tests.support.layouts import TWO_LAYERS, beyond, configured
from tests.support.numerics import error
from tests.support.ranks import assemble, new_module, on_ranks, snapshot

PLUGINS = "tests.support.plugins"
CPU = torch.device("cpu")


def _step(config):
    module = new_module(config)
    module.start()
    metrics = module.forward_backward()
    return metrics, snapshot(module.model.weights, module.model.gradients())


def step(data, layout, *settings):
    """Returns the first step's metrics and its whole gradients."""
    config = configured(data, layout, *TWO_LAYERS, *settings)
    ranks = on_ranks(world_size(config), _step, config)
    return ranks[0][0], assemble(gradients for _, gradients in ranks)


@pytest.mark.parametrize("positions", [[0, 2, 3, 4, 7, 8, 10], []], ids=["three chunks", "no target"])
def test_z_loss_through_the_head_is_plain_autograds(positions, monkeypatch):
    monkeypatch.setattr(reference_loss, "_CHUNK_LOGITS", 4 * 3 * 13)
    torch.manual_seed(0)
    hidden = torch.randn(11, 6, requires_grad=True)
    head = torch.randn(13, 6, requires_grad=True)
    positions = torch.tensor(positions, dtype=torch.long)
    targets = torch.randint(13, positions.shape)
    weights = torch.rand(positions.shape)
    loss = CustomLoss("k3train:ZLoss", ZLoss(0.3), 13, CPU)
    total, values = loss.through_head(hidden, head, reference_loss.VocabShard(), positions, targets, weights)

    logits = (hidden @ head.T)[positions]
    cross_entropy = F.cross_entropy(logits, targets, reduction="none")
    z_loss = 0.3 * logits.exp().sum(1).log() ** 2
    expected = weights @ (cross_entropy + z_loss)
    torch.testing.assert_close(values, torch.stack([cross_entropy, cross_entropy + z_loss, z_loss]))
    torch.testing.assert_close(total, expected)
    leaves = hidden, head
    torch.testing.assert_close(torch.autograd.grad(2 * total, leaves), torch.autograd.grad(2 * expected, leaves))


def test_cross_entropy_as_a_custom_loss_is_the_default(mixed_data):
    expected, expected_gradients = step(mixed_data, "", "train.micro_batch=2")
    metrics, gradients = step(mixed_data, "", "train.micro_batch=2", f"train.loss={PLUGINS}:CrossEntropy")
    assert beyond(gradients, expected_gradients, 1e-5) == {}
    assert metrics.pop("batch_hash") == expected.pop("batch_hash")
    assert metrics == pytest.approx(expected | {"total_loss": expected["loss"]}, rel=1e-6)


@pytest.fixture(scope="module")
def one_rank(mixed_data):
    metrics, gradients = step(mixed_data, "", "train.micro_batch=4", f"train.loss={PLUGINS}:Smoothed")
    plain, plain_gradients = step(mixed_data, "", "train.micro_batch=4")
    assert metrics["loss"] == pytest.approx(plain["loss"], rel=1e-6)
    assert error(gradients["lm_head.weight"], plain_gradients["lm_head.weight"]) > 0.1
    return metrics, gradients


@pytest.mark.parametrize(
    ("layout", "memory"),
    [
        ("tp=2 pp=2 schedule=zero_bubble", "keep"),
        ("cp=2 dp=2 ep=2 sharding=zero3", "offload"),
        pytest.param("tp=4", "recompute", marks=pytest.mark.slow),
        pytest.param("tp=2 cp=2 dp=2 ep=4 context_attention=latent", "keep", marks=pytest.mark.slow),
    ],
)
def test_the_gradients_are_the_same_in_every_layout(layout, memory, one_rank, mixed_data):
    expected, expected_gradients = one_rank
    metrics, gradients = step(mixed_data, layout, f"train.loss={PLUGINS}:Smoothed", f"memory.activations={memory}")
    assert beyond(gradients, expected_gradients, 1e-4) == {}
    for key in ("loss", "mtp_loss", "total_loss", "accuracy"):
        assert metrics[key] == pytest.approx(expected[key], rel=1e-4), key


@pytest.mark.parametrize(
    ("name", "message"),
    [("Averaged", "one value for each token"), ("Detached", "no gradient"), ("TakesAName", "a metric 'loss'")],
)
def test_a_mistake_in_a_loss_shows_when_it_is_built(name, message):
    with pytest.raises(InputError, match=f"train.loss={PLUGINS}:{name} .*{message}"):
        build_custom_loss(configured("builtin:colours", "", f"train.loss={PLUGINS}:{name}"), CPU)
