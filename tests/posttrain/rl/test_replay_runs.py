"""Runs through a stand-in engine that replay its experts, with images and episodes of several turns."""

import json

import numpy as np
import pytest
from PIL import Image

from k3train import Run
from k3train.errors import EXIT_STOPPED, InputError
from k3train.posttrain.checks import check_tasks
from k3train.posttrain.notes import Notes
from tests.support.engines import serving
from tests.support.policies import save_terse_model, talk, talking
from tests.support.training import run_loop

pytestmark = pytest.mark.slow


def _problems(folder):
    random = np.random.default_rng(0)
    records = []
    for number in range(8):  # They differ only in their images, which the engine's prefix cache has to tell apart.
        Image.fromarray(random.integers(0, 256, (56, 84, 3), np.uint8)).save(folder / f"{number}.png")
        records.append(json.dumps({"question": "What?", "image": f"{number}.png", "answer": "a"}))
    (folder / "problems.jsonl").write_text("\n".join(records))
    return folder / "problems.jsonl"


def test_the_trainer_computes_what_the_engine_did_and_resumes_in_another_layout(tmp_path):
    model = save_terse_model(tmp_path / "model", "model.preset=tiny-vision", "model.vision.num_hidden_layers=1")
    tasks = f"rl.tasks=[{talk('domain: talk')}, {{path: {_problems(tmp_path)}, domain: images}}]"
    slowly = {"STAND_IN_STEP_SECONDS": "0.01"}
    with serving(model, "--enable-return-routed-experts", key=None, environment=slowly) as server:
        settings = [tasks, f"rl.engine.urls={server.url}", "rl.engine.replay_experts=true", "rl.prompts=4"]
        settings += ["train.steps=5", "train.eval_sequences=2", "data.holdout=0.25"]
        config = talking(tmp_path / "run", model, *settings, "parallel.tp=2", "parallel.pp=2")
        check_tasks(config, None, Notes())
        assert run_loop(config, stop_after=3) == EXIT_STOPPED
        assert run_loop(talking(tmp_path / "run", model, *settings, "parallel.cp=2", "parallel.ep=2")) == 0
    lines = Run(config.run.dir).metrics()
    assert [line["replayed_tokens"] for line in lines[:3]] == [1, 1, 1] and len(lines) == 5
    assert lines[0]["expert_mismatch"] < 1e-3 and max(line["expert_mismatch"] for line in lines) > 1e-3
    assert any("reward/images" in line for line in lines[:3]) and any(line["paused"] for line in lines[:3])
    assert lines[0]["log_prob_gap"] < 1e-4 and not any(line["failed"] for line in lines)


def test_an_engine_that_reports_no_experts_is_refused_before_the_queue(tmp_path, terse):
    with serving(terse, key=None) as server:
        config = talking(tmp_path / "run", terse, f"rl.engine.urls={server.url}", "rl.engine.replay_experts=true")
        with pytest.raises(InputError, match="Start it with --enable-return-routed-experts"):
            check_tasks(config, None, Notes())
