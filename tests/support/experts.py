"""One MoE layer under expert parallelism, beside the same layer in one process."""

import torch

from k3train.config.memory import MemoryConfig
from k3train.config.parallel import ParallelConfig
from k3train.parallel.activations.policies import MemoryPolicy, apply_memory_policy
from k3train.parallel.expert.dispatch import ExpertParallel
from k3train.parallel.mesh import Mesh
from tests.support.numerics import error, new_model


def expert_mesh(ranks_per_node=None):
    ranks = torch.distributed.get_world_size()
    return Mesh(ParallelConfig(dp=ranks, ep=ranks, ranks_per_node=ranks_per_node), torch.device("cpu"))


class TwoLayers:
    """`whole` has all the experts, and `split` this rank's. Every token chooses the `favoured` experts."""

    def __init__(self, mesh, *settings, balanced=False, favoured=(), memory=None, **dispatcher):
        self.mesh = mesh
        model = "model.initializer_range=0.2", "model.num_hidden_layers=2", *settings
        self.whole, self.split = (new_model(*model).layers["1"].block_sparse_moe for _ in range(2))
        for layer in (self.whole, self.split):
            layer.gate.e_score_correction_bias[list(favoured)] = 10
        for name, stack in list(self.split.experts.named_parameters()):
            own = stack.detach().chunk(mesh.ep.size)[mesh.ep.rank]
            setattr(self.split.experts, name, torch.nn.Parameter(own.clone()))
        dispatcher = {"nodes": (mesh.ep_across_nodes, mesh.ep_in_node)} | dispatcher
        self.split.dispatch = ExpertParallel(mesh.ep, len(self.whole.experts.w1), balanced=balanced, **dispatcher)
        self.policy = MemoryPolicy(MemoryConfig(**memory or {}))
        apply_memory_policy(self.split, self.policy)

    def forward(self, tokens):
        """Runs `split`. `tokens` has each rank's number of them."""
        torch.manual_seed(0)
        self.x, self.d_y = torch.randn(2, sum(tokens), 64)
        self.own = slice(sum(tokens[: self.mesh.ep.rank]), sum(tokens[: self.mesh.ep.rank + 1]))
        self.own_x = self.x[self.own].clone().requires_grad_()
        self.output = self.policy.run_stage(self.split, self.own_x)

    def backward(self):
        self.output.backward(self.d_y[self.own])

    def assert_equal(self, tolerance=1e-5):
        group = self.mesh.ep
        x = self.x.clone().requires_grad_()
        expected = self.whole(x)
        expected.backward(self.d_y)
        if len(self.output):
            assert error(self.output, expected[self.own]) < tolerance
            assert error(self.own_x.grad, x.grad[self.own]) < tolerance
        for (name, ours), theirs in zip(self.split.named_parameters(), self.whole.parameters(), strict=True):
            if ours.requires_grad:
                is_stack = name.startswith("experts.")
                gradient = group.stack(ours.grad).flatten(0, 1) if is_stack else group.all_reduce(ours.grad)
                assert error(gradient, theirs.grad) < tolerance, name
