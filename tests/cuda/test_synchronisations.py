"""How often the host waits for the device in an ordinary step. After each wait the GPU idles until it has new work."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from k3train import load_config
from k3train.kernels.registry import OPERATORS, load_backend
from k3train.kernels.selection_inputs import make_case
from k3train.orchestrator.kernel_candidates import rank_sizes
from tests.simulated_cuda.streams import synchronisations
from tests.support.cuda_runs import ZERO3_WITH_HOST_STATE
from tests.support.ranks import on_ranks
from tests.support.training import quick, run_loop

# For one dense layer, one of experts, and two micro-batches. Lower a count when the step comes to need fewer.
BUDGETS = {
    "train.dtype=bfloat16": 12,
    "train.dtype=bfloat16 parallel.tp=2 memory.activations=offload": 12,
    "train.dtype=bfloat16 parallel.cp=2 parallel.context_attention=latent": 12,
    "train.dtype=bfloat16 parallel.pp=2": 12,
    f"{ZERO3_WITH_HOST_STATE} train.global_batch=4": 14,  # One more for each layer of experts and micro-batch.
}


def _count_the_second_step(folder, module):
    """From its start to the third's, so that the loop's own waits count too. The first step is looked into."""
    forward_backward = module.forward_backward

    def counted():
        if module.step == 1:
            synchronisations.clear()
        if module.step == 2:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(synchronisations))
        return forward_backward()

    module.forward_backward = counted


def _waits_in_a_step(tmp_path, data, settings, recipe="tiny"):
    """By line of code, on the rank that has the most."""
    plain = ["train.device=cuda", "kernels.backend=torch", "train.steps=3", "train.eval_sequences=0"]
    config = quick(tmp_path / "run", data, *plain, *settings, recipe=recipe)
    assert run_loop(config, prepare=partial(_count_the_second_step, tmp_path)) == 0
    by_rank = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    return max(by_rank, key=lambda counts: sum(counts.values()))


@pytest.mark.parametrize("settings", BUDGETS)
def test_a_step_waits_as_often_as_its_budget_says(settings, text_data, tmp_path):
    by_line = _waits_in_a_step(tmp_path, text_data, settings.split())
    assert sum(by_line.values()) == BUDGETS[settings], json.dumps(by_line, indent=0)


def test_a_step_with_pictures_and_the_mtp_layer_waits_as_often_as_its_budget_says(mixed_data, tmp_path):
    settings = ["train.dtype=bfloat16", "model.num_nextn_predict_layers=1"]
    by_line = _waits_in_a_step(tmp_path, mixed_data, settings, recipe="tiny-vision")
    assert sum(by_line.values()) == 18, json.dumps(by_line, indent=0)  # Three more for each micro-batch.


def _waits_of_the_triton_forms():
    """At the sizes of context parallelism, which also calls the forms that take a state or a block of keys."""
    sizes = rank_sizes(load_config("tiny", ["data.seq_len=16", "parallel.cp=2", "parallel.context_attention=latent"]))
    cases = {operator: make_case(operator, sizes, torch.device("cuda")) for operator in OPERATORS}
    synchronisations.clear()
    for operator, case in cases.items():
        case.run(load_backend(operator, "triton"))
    return dict(synchronisations)


def test_no_triton_form_adds_a_wait():
    assert on_ranks(1, _waits_of_the_triton_forms) == [{}]
