"""The examples of docs/extending.md, run as a user would."""

import re
from pathlib import Path

import pytest

import k3train
from tests.support.commands import QUICK, k3, refusal

PAGE = Path(__file__).parents[1] / "docs" / "extending.md"
SETTINGS = [*QUICK, "mlflow.enabled=false"]


@pytest.fixture
def folder(tmp_path):
    """A folder with each file that the page shows."""
    files = re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), flags=re.DOTALL)
    assert len(files) == 4
    for name, text in files:
        (tmp_path / name).write_text(text)
    return tmp_path


def test_the_callback_the_loss_and_the_sink_train_and_resume(folder, text_data):
    settings = [*SETTINGS, f"data.sources=[{text_data}]", "run.dir=run", "parallel.tp=2", "optim.schedule=constant"]
    sink = re.search(r"`(monitoring.sinks=.*)`", PAGE.read_text())[1]
    k3("train", "my-run.yaml", *settings, "train.steps=2", "train.loss=my_losses:ZLoss", sink, cwd=folder)
    k3("resume", "run", "train.steps=4", cwd=folder)
    records = k3train.Run(folder / "run").metrics()
    assert [record["steps_over_limit"] for record in records] == [1, 2, 3, 4]
    for record in records:
        assert 0.1 < record["attention_grad_norm"] < record["grad_norm"]
        assert record["total_loss"] == pytest.approx(record["loss"] + record["z_loss"])
        assert record["z_loss"] > 0
    rows = (folder / "run/metrics.csv").read_text().splitlines()
    for record in records:
        assert f"0,{record['step']},custom/z_loss,{record['z_loss']}" in rows
        assert f"0,{record['step']},custom/attention_grad_norm,{record['attention_grad_norm']}" in rows


def test_a_wrong_option_is_refused_before_anything_is_written(folder):
    said = refusal("train", "my-run.yaml", "run.dir=run", "train.callbacks.0.options.limt=2", cwd=folder)
    assert "Did you mean limit" in said
    assert not (folder / "run").exists()


@pytest.mark.parametrize("recipe", [["tiny-rl"], ["tiny-draft", "draft.pretrain_steps=0"]], ids=["rl", "draft"])
def test_a_loss_that_would_have_no_effect_is_refused(recipe):
    with pytest.raises(ValueError, match=r"train\.loss .* no effect"):
        k3train.load_config(recipe[0], [*recipe[1:], "train.loss=k3train:ZLoss"])
