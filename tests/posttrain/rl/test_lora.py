"""RL and distillation with LoRA, on the built-in sampler."""

import pytest

from k3train import Run, load_config
from k3train.errors import EXIT_STOPPED
from tests.support.lora import draw_b, save_base
from tests.support.policies import new_rl_module, talking
from tests.support.ranks import on_ranks
from tests.support.training import differing, run_loop, saved_tensors

LORA = "train.lora.rank=4"
BALANCED = "parallel.dp=2", "parallel.ep=2", "parallel.balanced_experts=true"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(load_config("tiny-rl").model, tmp_path_factory.mktemp("base"))


def _first_step(config, adapts):
    module = new_rl_module(config)
    if adapts:
        draw_b(module.model)
    metrics = module.train_step()
    module.close()
    return metrics


@pytest.mark.parametrize("layout", [(), pytest.param(BALANCED, marks=pytest.mark.slow)])
def test_the_student_samples_with_its_adapters_and_the_teacher_has_none(layout, base, tmp_path):
    settings = LORA, f"distill.teachers=[{base}]", "rl.max_new_tokens=6", *layout
    unchanged, adapted = (
        on_ranks(2 if layout else 1, _first_step, talking(tmp_path / f"{adapts}", base, *settings), adapts)[0]
        for adapts in (False, True)
    )
    assert abs(unchanged["teacher_gap"]) < 1e-6 and abs(adapted["teacher_gap"]) > 1e-3
    assert adapted["batch_hash"] != unchanged["batch_hash"]
    assert adapted["log_prob_gap"] < 1e-4


@pytest.mark.slow
def test_a_resume_is_bit_for_bit(terse, tmp_path):
    settings = LORA, "train.qat=true", "train.steps=3", *BALANCED
    unbroken, resumed = (talking(tmp_path / name, terse, *settings) for name in ("unbroken", "resumed"))
    assert run_loop(unbroken) == 0
    assert run_loop(resumed, stop_after=2) == EXIT_STOPPED
    assert run_loop(resumed) == 0
    assert all(line["grad_norm"] > 0 for line in Run(resumed.run.dir).metrics())
    assert not differing(saved_tensors(resumed.run.dir), saved_tensors(unbroken.run.dir))
