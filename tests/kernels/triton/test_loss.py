"""The fused vocabulary loss against a cross-entropy taken token by token in float64."""

import pytest
import torch

pytest.importorskip("triton")

from k3train.kernels.reference.loss import VocabShard
from k3train.kernels.triton import loss
from tests.support.compiling import assert_fit
from tests.support.numerics import error


@pytest.fixture(autouse=True)
def several_chunks_and_blocks(request, monkeypatch):
    if not request.node.get_closest_marker("compiles"):
        monkeypatch.setattr(loss, "_CHUNK_ROWS", 4)
        monkeypatch.setattr(loss, "_COLUMNS", 64)


def inputs(device, vocabulary, width, scale=1.0, dtype=torch.float32):
    """Eleven tokens. All but the head are strided."""
    torch.manual_seed(0)
    hidden = (torch.randn(width, 11) * scale / width**0.5).to(device, dtype).T.requires_grad_()
    head = torch.randn(vocabulary, width).to(device, dtype).requires_grad_()
    targets = torch.randint(vocabulary, (22,)).to(device)[::2]
    targets[:5] = torch.tensor([0, vocabulary - 1, -100, vocabulary // 2, vocabulary // 2 - 1])
    weights = torch.rand(22).to(device)[::2].mul_(targets >= 0)
    return hidden, head, targets, weights


def reference(hidden, head, targets, weights):
    """Each token's loss, and the gradients of three times their weighted sum."""
    hidden, head = (x.detach().double().requires_grad_() for x in (hidden, head))
    pairs = zip(hidden, targets.tolist(), strict=True)
    losses = torch.stack([-(head @ x).log_softmax(0)[max(target, 0)] * (target >= 0) for x, target in pairs])
    return losses, *torch.autograd.grad(3 * losses @ weights.double(), (hidden, head))


@pytest.mark.parametrize(
    ("vocabulary", "width", "scale", "dtype", "tolerance"),
    [
        (256, 64, 1, torch.float32, 1e-4),
        (3, 5, 1, torch.float32, 1e-4),
        (131, 7, 100, torch.float32, 1e-4),
        (131, 64, 1, torch.bfloat16, 2e-2),
    ],
    ids=["tiny", "narrow", "huge_logits", "bf16"],
)
def test_losses_and_gradients(vocabulary, width, scale, dtype, tolerance, device):
    hidden, head, _, weights = arguments = inputs(device, vocabulary, width, scale, dtype)
    expected = reference(*arguments)
    total, losses = loss.linear_cross_entropy(*arguments, VocabShard())
    assert error(total, expected[0] @ weights.double()) < tolerance
    for actual, wanted in zip((losses, *torch.autograd.grad(3 * total, (hidden, head))), expected, strict=True):
        assert error(actual, wanted) < tolerance
    with torch.no_grad():
        assert torch.equal(loss.linear_cross_entropy(*arguments, VocabShard())[1], losses)


def test_a_vocabulary_in_two_shards(device):
    hidden, head, targets, weights = arguments = inputs(device, 150, 8)

    def run(first, gather):
        return loss.linear_cross_entropy(hidden, head[first : first + 75], targets, weights, VocabShard(first, gather))

    def summaries_of(first):
        """Returns what the shard would send to the other one, chunk by chunk."""
        sent = []

        def record(x):
            sent.append(x)
            return x[None]

        run(first, record)
        return sent

    from_low = summaries_of(0)
    from_high = summaries_of(75)
    low, losses = run(0, lambda x: torch.stack([x, from_high.pop(0)]))
    high, _ = run(75, lambda x: torch.stack([x, from_low.pop(0)]))
    ours = losses, *torch.autograd.grad(3 * (low + high), (hidden, head))
    for actual, wanted in zip(ours, reference(*arguments), strict=True):
        assert error(actual, wanted) < 1e-4


def test_no_tokens(device):
    hidden, head, targets, weights = inputs(device, 9, 8)
    total, losses = loss.linear_cross_entropy(hidden[:0], head, targets[:0], weights[:0], VocabShard())
    assert total == 0 and losses.shape == (0,) and not torch.autograd.grad(total, head)[0].any()


@pytest.mark.compiles
def test_compiles_for_the_whole_vocabulary():
    with torch.device("meta"):
        hidden, head = (torch.empty(rows, 7168, dtype=torch.bfloat16, requires_grad=True) for rows in (8191, 163840))
        targets = torch.empty(8191, dtype=torch.long)
        weights = torch.empty(8191)
    assert_fit(lambda: loss.linear_cross_entropy(hidden, head, targets, weights, VocabShard())[0].backward())
