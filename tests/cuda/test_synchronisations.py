"""How often the host waits for the device in an ordinary step. After each wait the GPU idles until it has new work."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.cuda.comparing import AS_K3_PRETRAIN
from tests.simulated_cuda.streams import synchronisations
from tests.support.training import quick, run_loop

# For one dense layer, one of experts, and two micro-batches. Lower a count when the step comes to need fewer.
BUDGETS = {
    "train.dtype=bfloat16": 12,
    "train.dtype=bfloat16 parallel.tp=2 memory.activations=offload": 12,
    "train.dtype=bfloat16 parallel.cp=2 parallel.context_attention=latent": 12,
    "train.dtype=bfloat16 parallel.pp=2": 12,
    f"{AS_K3_PRETRAIN} train.global_batch=4": 14,  # One more for each layer of experts and micro-batch.
}


def _count_the_second_step(folder, trainer):
    """From its start to the third's, so that the loop's own waits count too. The first step is looked into."""
    train_step = trainer.train_step

    def counted():
        if trainer.step == 1:
            synchronisations.clear()
        if trainer.step == 2:
            Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(synchronisations))
        return train_step()

    trainer.train_step = counted


@pytest.mark.parametrize("settings", BUDGETS)
def test_a_step_waits_as_often_as_its_budget_says(settings, text_data, tmp_path):
    plain = ["train.device=cuda", "kernels.backend=torch", "train.steps=3", "train.eval_sequences=0"]
    config = quick(tmp_path / "run", text_data, *plain, *settings.split())
    assert run_loop(config, prepare=partial(_count_the_second_step, tmp_path)) == 0
    by_rank = [json.loads(file.read_text()) for file in tmp_path.glob("*.json")]
    by_line = max(by_rank, key=lambda counts: sum(counts.values()))
    assert sum(by_line.values()) == BUDGETS[settings], json.dumps(by_line, indent=0)
