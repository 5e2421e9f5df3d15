"""The settings that name a plugin, from a file or an override to a saved run and its resume."""

import json
from pathlib import Path

import pytest

from k3train import load_config
from k3train.config.loader import from_dict, load_saved
from k3train.config.serialize import as_dict, as_message, as_written, as_yaml, changes_since, describe, differences
from k3train.rundir import RunDir
from tests.support.commands import k3

FILE = """\
extends: tiny
train:
  callbacks:
    - mod:First
    - {class: mod:Second, options: {every: 5, token: CANARY-callback}}
  loss:
    options: {weight: CANARY-loss}
    class: mod:Loss
monitoring:
  sinks: [tensorboard, {class: wandb, options: {key: "${oc.env:K3_KEY}", project: CANARY-sink}}]
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "plugins.yaml").write_text(FILE)
    return tmp_path / "plugins.yaml"


@pytest.fixture
def run(file, tmp_path):
    run = RunDir(tmp_path / "run")
    run.create()
    run.save_config(load_config(file, [f"run.dir={run.path}"]))
    return run


def plugin(name, **options):
    return {"class": name, "options": options}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["train.callbacks=[mod:Cls]"], [plugin("mod:Cls")]),
        (["train.callbacks=mod:Cls"], [plugin("mod:Cls")]),
        (["train.callbacks=[a.b:One,c:Two]"], [plugin("a.b:One"), plugin("c:Two")]),
        (["train.callbacks=[{class: mod:Cls, options: {every: 5}}]"], [plugin("mod:Cls", every="5")]),
        (["train.callbacks=[a:A]", "train.callbacks={class: mod:Cls}"], [plugin("mod:Cls")]),
        (["train.callbacks=[mod:Cls]", "train.callbacks.0.options.every=7"], [plugin("mod:Cls", every="7")]),
        (["train.callbacks=mod:Cls", "train.callbacks.0.options.every=7"], [plugin("mod:Cls", every="7")]),
        (["train.callbacks=mod:Cls", "train.callbacks.options.every=7"], [plugin("mod:Cls", every="7")]),
        (["train.callbacks=[mod:Cls]", "train.callbacks=null"], []),
    ],
)
def test_callbacks_from_the_command_line(overrides, expected):
    assert as_written(load_config("tiny", overrides))["train"]["callbacks"] == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], plugin("mod:Loss", weight="CANARY-loss")),
        (["train.loss=k3train:ZLoss", "train.loss.options.weight=1e-4"], plugin("k3train:ZLoss", weight="1e-4")),
        (["train.loss.options.power=2"], plugin("mod:Loss", weight="CANARY-loss", power="2")),
        (["train.loss.class=moved:Loss"], plugin("moved:Loss", weight="CANARY-loss")),
        (["train.loss=other:Loss"], plugin("other:Loss")),
        (["train.loss={class: other:Loss, options: {power: 2}}"], plugin("other:Loss", power="2")),
        (["train.loss=null"], None),
    ],
)
def test_a_loss_is_replaced_whole_or_changed_in_part(overrides, expected, file):
    assert as_written(load_config(file, overrides))["train"]["loss"] == expected


def test_a_file_changes_the_plugins_of_the_file_that_it_extends(file, tmp_path):
    text = "extends: plugins.yaml\ntrain.callbacks.1.options.every: 7\ntrain:\n  loss:\n    class: other:Loss\n"
    (tmp_path / "child.yaml").write_text(text)
    config = load_config(tmp_path / "child.yaml", ["monitoring.sinks=[tensorboard,wandb]"])
    assert config.train.callbacks[1].options == {"every": "7", "token": "CANARY-callback"}
    assert config.train.loss.options == {}
    assert list(config.plugin_classes.values()) == ["mod:First", "mod:Second", "other:Loss", "tensorboard", "wandb"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.loss.clas=a:B", r"unknown key train.loss.clas. Did you mean train.loss.class\?"),
        ("train.loss.class_name=a:B", r"Did you mean train.loss.class\?"),
        ("train.callbacks=[{cls: a:B}]", r"Did you mean train.callbacks.0.class\?"),
        ("train.callbacks=[{class: a:B, every: CANARY}]", r"Did you mean train.callbacks.0.options.every\?"),
        ("train.loss.options.weight=CANARY", "train.loss.class is missing"),
        ("monitoring.sinks=[{class: a:B, options: CANARY}]", "monitoring.sinks.0.options should be a valid dict"),
        ("train.callbacks.0.options.every=CANARY", "the list has 0 items"),
        ("train.callback=a:B", r"Did you mean train.callbacks\?"),
    ],
)
def test_a_mistake_is_named_and_no_option_is_quoted(override, message):
    with pytest.raises(ValueError, match=message) as refusal:
        load_config("tiny", [override])
    assert "CANARY" not in str(refusal.value)


def test_options_are_saved_privately_and_read_back(file, run):
    config = load_config(file, [f"run.dir={run.path}"])
    public = run.config_file.read_text()
    assert "CANARY" not in public + json.dumps(as_dict(config))
    assert "class: mod:Loss" in public and "key: ${oc.env:K3_KEY}" in public
    assert run.config() == config == from_dict(as_message(config))


def test_k3_config_prints_a_file_that_gives_the_same_plugins(file, tmp_path):
    (tmp_path / "shown.yaml").write_text(k3("config", file).stdout)
    assert "class: mod:Second" in (tmp_path / "shown.yaml").read_text()
    assert as_yaml(load_config(tmp_path / "shown.yaml")) == as_yaml(load_config(file))


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("train.callbacks.1.options.token=CANARY-new", "train.callbacks"),
        ("train.loss.options.weight=CANARY-new", "train.loss"),
        ("train.loss={class: mod:Loss, options: {power: CANARY-new}}", "train.loss"),
        ("train.loss=null", "train.loss"),
        ("monitoring.sinks=[]", "monitoring.sinks"),
    ],
)
def test_a_change_at_a_resume_is_reported_and_can_be_given_again(override, key, run):
    changed = load_saved(run.config_file, [override])
    changes = changes_since(as_dict(run.config()), as_dict(changed))
    assert list(changes) == [key]
    assert "CANARY" not in f"{changes}{describe(changes)}"
    # A resume hands its changes to the run's own copy of k3train in this way.
    written = differences(as_written(run.config()), as_written(changed))
    assert load_saved(run.config_file, [f"{key}={json.dumps(written[key][1])}"]) == changed


def test_a_run_from_before_these_keys_resumes_with_no_change():
    run = Path(__file__).parents[1] / "frozen/v1/run"
    saved = json.loads((run / "attempts/0001/config.json").read_text())
    assert "monitoring" not in saved and "callbacks" not in saved["train"]
    resumed = load_saved(run / "config.yaml", [f"run.dir={saved['run']['dir']}"])
    assert changes_since(saved, as_dict(resumed)) == {}
