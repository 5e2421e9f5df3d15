"""A recomputation leaves alone a forward pass that runs beside it."""

from concurrent.futures import ThreadPoolExecutor

import torch

from k3train.config.memory import MemoryConfig
from k3train.parallel.activations.policies import MemoryPolicy
from k3train.parallel.activations.recompute import is_recomputing, once


def test_a_recomputation_is_private_to_its_thread():
    policy = MemoryPolicy(MemoryConfig(activations="recompute"))
    decisions = iter(["first", "second"])
    seen = []

    def look():
        return is_recomputing(), once(lambda: next(decisions))

    def layer(x):
        seen.append(look())
        if is_recomputing():
            with ThreadPoolExecutor(1) as other_thread:
                seen.append(other_thread.submit(look).result())
        return x.exp().exp()

    policy.run_stage(lambda x: policy.sublayer("kda", layer, x), torch.ones(2, requires_grad=True)).sum().backward()
    assert seen == [(False, "first"), (True, "first"), (False, "second")]
