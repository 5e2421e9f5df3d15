"""The public `kda` function on the PyTorch backend, against the token-by-token recurrence in float64."""

import pytest
import torch
import torch.nn.functional as F

from k3train.errors import InputError
from k3train.kernels import kda
from tests.support.numerics import error, recurrent_kda


def inputs(length, decay, rows=2, heads=3, keys=8, values=12):
    """Returns q, k, v, log_decay, beta and an initial state. `decay` is the range of log_decay."""
    torch.manual_seed(length)
    q, k = (F.normalize(torch.randn(rows, length, heads, keys), dim=-1) for _ in range(2))
    low, high = decay
    tensors = (
        q,
        k,
        torch.randn(rows, length, heads, values),
        low + (high - low) * torch.rand_like(k),
        torch.rand(k.shape[:3]),
    )
    return [x.requires_grad_() for x in (*tensors, torch.randn(rows, heads, keys, values))]


def assert_matches(actual, expected, leaves, scale=1.0):
    """Compares the outputs, and the gradients of `leaves` for random output gradients of size `scale`."""
    weights = [torch.randn_like(x) * scale for x in actual]
    gradients = [
        torch.autograd.grad(ys, leaves, [w.to(y.dtype) for w, y in zip(weights, ys, strict=True)])
        for ys in (actual, expected)
    ]
    for ours, theirs in zip([*actual, *gradients[0]], [*expected, *gradients[1]], strict=True):
        assert error(ours, theirs) < 1e-4


@pytest.mark.parametrize("length", [1, 16, 37, 290])
@pytest.mark.parametrize(
    "decay", [(-5, -5), (-5, 0), (-1e-3, 0), (-30, 0)], ids=["strongest", "any", "slow", "unbounded"]
)
def test_output_state_and_gradients_match_the_recurrence(length, decay):
    leaves = inputs(length, decay)
    *tensors, state = leaves
    assert_matches(kda(*tensors, initial_state=state), recurrent_kda(*tensors, state=state), leaves)


def test_large_gradients_stay_finite_at_the_strongest_decay():
    *tensors, _ = inputs(48, (-5, -5))
    assert_matches(kda(*tensors), recurrent_kda(*tensors), tensors, scale=1e9)


@pytest.mark.parametrize("decay", [(-5, -5), (-1e-2, 0)])
def test_documents_restart_the_state(decay):
    leaves = inputs(50, decay)
    *tensors, state = leaves
    edges = [0, 1, 2, 15, 16, 17, 32, 49, 50, 70, 100]
    starts = torch.zeros(100, dtype=torch.bool)
    starts[[edge for edge in edges if edge % 50]] = True
    actual = kda(*tensors, initial_state=state, cu_seqlens=torch.tensor(edges))
    assert_matches(actual, recurrent_kda(*tensors, starts=starts.view(2, 50), state=state), leaves)


@pytest.mark.parametrize("decay", [(-5, -5), (-1e-2, 0)])
def test_documents_that_span_blocks_and_end_on_their_edges(decay):
    leaves = inputs(530, decay, heads=1)
    *tensors, state = leaves
    starts = torch.zeros(1060, dtype=torch.bool)
    edges = [100, 256, 257, 530 + 300, 530 + 511, 530 + 512]
    starts[edges] = True
    actual = kda(*tensors, initial_state=state, cu_seqlens=[0, *edges, 1060])
    assert_matches(actual, recurrent_kda(*tensors, starts=starts.view(2, 530), state=state), leaves)


@pytest.mark.parametrize(("rows", "length"), [(2, 0), (0, 5)])
def test_no_tokens_pass_the_state_through(rows, length):
    *tensors, entering = inputs(length, (-5, 0), rows)
    output, state = kda(*tensors, initial_state=entering)
    assert output.shape == tensors[2].shape and torch.equal(state, entering)
    assert torch.equal(torch.autograd.grad(state, entering, entering)[0], entering)


def test_strided_and_bfloat16_inputs():
    *tensors, _ = inputs(20, (-5, 0))
    strided = [x.detach().transpose(1, 2).contiguous().transpose(1, 2).bfloat16() for x in tensors]
    output, state = kda(*strided)
    assert (output.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert error(output, recurrent_kda(*strided)[0]) < 1e-2


def test_wrong_arguments_are_named():
    *tensors, _ = inputs(4, (-1, 0))
    with pytest.raises(ValueError, match="cu_seqlens must rise"):
        kda(*tensors, cu_seqlens=[0, 3])
    with pytest.raises(ValueError, match="backend='fast'"):
        kda(*tensors, backend="fast")
    with pytest.raises(ValueError, match=r"\[B, T, H\]"):
        kda(*tensors[:4], tensors[0])


@pytest.mark.parametrize("shape", [(1, 3, 8, 12), (2, 3, 12, 8), (3, 8, 12)])
def test_a_state_of_another_shape_is_refused(shape):
    q, k, v, log_decay = (torch.zeros(2, 5, 3, width) for width in (8, 8, 12, 8))
    with pytest.raises(InputError, match=r"initial_state .* \[2, 3, 8, 12\]"):
        kda(q, k, v, log_decay, torch.zeros(2, 5, 3), initial_state=torch.zeros(shape), backend="triton")
