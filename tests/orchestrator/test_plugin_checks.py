"""Mistakes in train.callbacks and train.loss fail before the queue."""

import pytest

from k3train import load_config
from k3train.errors import InputError
from k3train.orchestrator.plugin_checks import check_train_plugins

MODULE = """
import k3train
print("importing")

class Every(k3train.Callback):
    def __init__(self, steps: int):
        raise AssertionError("a constructor may need a GPU, so the check does not call it")

class Plain:
    pass
"""


@pytest.fixture(autouse=True)
def in_a_folder_with_modules(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "broken.py").write_text("x = 1\ny = x / 0\n")
    (tmp_path / "fatal.py").write_text("import os\nos._exit(7)\n")
    monkeypatch.chdir(tmp_path)


def check(*settings):
    check_train_plugins(load_config("tiny", settings))


def test_sound_plugins_pass():
    check("train.callbacks=[{class: mine:Every, options: {steps: 5}}]", "train.loss=k3train:ZLoss")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.callbacks=mine:Evry", "has no Evry. Did you mean Every"),
        ("train.callbacks=mine:Every", "mine:Every needs train.callbacks.0.options.steps"),
        ("train.callbacks=[{class: mine:Every, options: {steps: many}}]", "options.steps: .*valid integer"),
        ("train.callbacks=mine:Plain", "not a subclass of k3train.Callback"),
        ("train.callbacks=absent:Every", "there is no module absent"),
        ("train.callbacks=broken:Every", r"ZeroDivisionError.*broken\.py:2"),
        ("train.callbacks=fatal:Every", "ended its process with status 7"),
        ("train.loss=k3train:Loss", "must also define __call__"),
        ("train.loss={class: k3train:ZLoss, options: {weight: -1}}", "train.loss.options.weight: .*greater than"),
        ("train.loss={class: k3train:ZLoss, options: {wieght: 1}}", "Did you mean weight"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        check(setting)
