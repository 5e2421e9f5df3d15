"""The matmuls of training give autograd's gradients, summed in float32, and do no work twice."""

import collections

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from k3train import load_config
from k3train.config.memory import MemoryConfig
from k3train.kernels.matmul_hook import matmul_hook
from k3train.model.injection import Matmuls
from k3train.model.layers import Linear
from k3train.parallel.activations.policies import MemoryPolicy, apply_memory_policy
from k3train.parallel.matmuls import TrainingMatmuls, apply_training_matmuls
from k3train.parallel.weight_gradients import add_to_gradient_rows
from tests.support.numerics import error, new_model
from tests.support.ranks import new_module, on_ranks

COUNTS = torch.tensor([4, 0, 6])


def multiply(matmuls, x, weights):
    return matmuls.grouped(x, weights, COUNTS) if weights[0].ndim == 3 else matmuls.linear(x, weights)


def operands(grouped, dtype=torch.float32):
    torch.manual_seed(0)
    experts = [len(COUNTS)] if grouped else []
    x = torch.randn(*([10] if grouped else [2, 5]), 16, dtype=dtype, requires_grad=True)
    return x, [nn.Parameter(torch.randn(*experts, width, 16, dtype=dtype)) for width in (8, 24, 8)]


def run_both_passes(matmuls, x, weights):
    sum(y.sin().sum() for y in multiply(matmuls, x, weights)).backward()


class Calls(TorchDispatchMode):
    """Counts operators by name."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator._opname] += 1
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("frozen", [[], [0], [2], [1, 2, 3]])
def test_gradients_are_autograds_over_two_micro_batches(grouped, frozen):
    gradients = []
    for matmuls in (Matmuls(), TrainingMatmuls(1)):
        x, weights = operands(grouped)
        leaves = [x, *weights]
        for index in frozen:
            leaves[index].requires_grad_(False)
        for scale in (1, 2):
            run_both_passes(matmuls, x * scale, weights)
        gradients.append([leaf.grad for leaf in leaves])
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("grouped", [False, True])
def test_a_small_term_is_not_lost_in_a_large_sum(grouped):
    x, weights = operands(grouped, torch.bfloat16)
    for weight in weights:
        weight.grad_dtype = torch.float32
    run_both_passes(TrainingMatmuls(1), x, weights)
    term = weights[0].grad.clone()
    total = weights[0].grad.fill_(4096)
    run_both_passes(TrainingMatmuls(1), x, weights)
    assert weights[0].grad is total
    assert error(total - 4096, term) < 1e-3


def test_deferred_gradients_wait_but_those_of_borrowed_experts_do_not():
    queue = []
    matmuls = TrainingMatmuls(1, queue.append)
    x, weights = operands(grouped=True)
    borrowed = [weight.detach().requires_grad_() for weight in weights]
    announced = []
    with matmul_hook(announced.append):
        run_both_passes(matmuls, x, borrowed)
    assert announced == queue == []
    run_both_passes(matmuls, x, weights)
    assert [weight.grad for weight in weights] == [None] * 3
    for work in queue:
        with torch.no_grad():
            work()
    torch.testing.assert_close([weight.grad for weight in weights], [copy.grad for copy in borrowed])


def test_returned_gradients_are_added_to_their_rows():
    stack = nn.Parameter(torch.zeros(3, 2, 2, dtype=torch.bfloat16))
    stack.grad_dtype = torch.float32
    values = torch.tensor([1024, 5, 1], dtype=torch.bfloat16)[:, None, None].expand(3, 2, 2)
    add_to_gradient_rows(stack, [], values[:0])
    assert stack.grad is None
    add_to_gradient_rows(stack, [2, 0, 2], values)
    assert stack.grad[:, 1, 1].tolist() == [5, 0, 1025]


@pytest.mark.parametrize(("policy", "repeated"), [("keep", 0), ("fp8_offload", 0), ("recompute", 2)])
def test_the_experts_last_matmul_is_never_repeated(policy, repeated):
    model = new_model()
    apply_training_matmuls(model, 1, None)
    layer = model.layers["1"].block_sparse_moe
    memory = MemoryPolicy(MemoryConfig(experts=policy, elementwise="recompute"))
    apply_memory_policy(layer, memory)
    output = memory.run_stage(layer, torch.randn(1, 8, 64, requires_grad=True))
    with Calls() as calls:
        output.sum().backward()
    assert calls.counts["_grouped_mm"] == 2 * 3 + repeated


def test_the_announced_work_is_the_layers_and_does_not_depend_on_the_data():
    model = new_model("model.preset=tiny-vision", "model.num_hidden_layers=4")
    apply_training_matmuls(model, 1, None)
    config = model.config
    experts = 3 * config.num_experts_per_token * config.moe_intermediate_size * config.routed_expert_hidden_size
    dense = sum(module.weight.numel() for module in model.layers.modules() if isinstance(module, Linear))
    ids = torch.tensor([[1, 2, 3, config.media_placeholder_token_id]])
    sequences = []
    for media in ({}, {"pixel_values": torch.randn(4, 3, 14, 14), "grid_thws": [[1, 2, 2]]}):
        sequences.append([])
        with matmul_hook(sequences[-1].append):
            model(ids[:, -4 if media else -2 :], **media).sum().backward()
    assert sequences[0] == sequences[1]
    assert sum(sequences[0]) == 3 * (dense + (4 - config.first_k_dense_replace) * experts)


def weights_with_16_bit_gradients(config):
    module = new_module(config)
    module.start()
    found = set()

    def look(name, layer, *_):
        for weight_name, weight in layer.named_parameters(name, recurse=False):
            if weight.grad_dtype != torch.float32:
                found.add(weight_name)

    for name, layer in module.model.modules(nn.Module):
        layer.register_forward_hook(lambda *arguments, name=name: look(name, *arguments))
    module.train_step()
    return found


def test_in_a_bfloat16_run_only_the_embedding_and_the_head_have_bfloat16_gradients():
    config = load_config("tiny", ["model.num_hidden_layers=2", "train.dtype=bfloat16", "train.global_batch=2"])
    assert on_ranks(1, weights_with_16_bit_gradients, config) == [{"embed_tokens.weight", "lm_head.weight"}]
