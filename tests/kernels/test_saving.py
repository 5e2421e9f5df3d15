"""Every backend saves tensors only through autograd, and never changes them. Offloading and FP8 storage need both."""

from dataclasses import replace

import pytest
import torch

from k3train import load_config
from k3train.kernels.registry import OPERATORS, load_backend
from k3train.kernels.selection_inputs import make_case
from k3train.orchestrator.kernel_candidates import rank_sizes


def holds_a_tensor(value):
    if isinstance(value, list | tuple):
        return any(map(holds_a_tensor, value))
    if callable(value) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, torch.Tensor) or holds_a_tensor(list(vars(value).values()))


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_the_backward_pass_works_from_copies_and_changes_none(operator, backend, device):
    if backend == "triton":
        pytest.importorskip("triton")
    odd = {"kda_heads": 1, "heads": 1, "key_width": 7, "value_width": 5}
    case = make_case(operator, replace(rank_sizes(load_config("tiny")).within(12), **odd), device)
    functions = load_backend(operator, backend)
    packed = []
    contexts = []

    def recording_contexts(function):
        def call(*arguments):
            result = function(*arguments)
            nodes = [y.grad_fn for y in (result if isinstance(result, tuple) else [result]) if y is not None]
            while nodes:
                node = nodes.pop()
                if node:
                    contexts.append(list(getattr(node, "__dict__", {}).values()))
                    nodes += [parent for parent, _ in node.next_functions]
            return result

        return call

    def pack(x):
        packed.append([x.detach().clone(memory_format=torch.contiguous_format) for _ in range(2)])
        return packed[-1][0]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        actual = case.run({name: recording_contexts(function) for name, function in functions.items()})
    assert not holds_a_tensor(contexts)
    assert all(torch.equal(used, spare) for used, spare in packed)
    torch.testing.assert_close(actual, case.run(functions))
