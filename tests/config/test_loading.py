from pathlib import Path

import pytest

from k3train import load_config
from k3train.config import recipes
from k3train.config.serialize import as_yaml, describe
from k3train.config.slurm import time_limit_minutes
from tests.support.numerics import GOLDEN

TEXT = (
    "extends: tiny\nslurm:\n  time: 12:00:00\n  account: 0123\n"
    "optim:\n  lr: 1e-4\ntrain:\n  steps: 2e3\n  balancing: off\n"
)
TYPED = ["slurm.time=12:00:00", "slurm.account=0123", "optim.lr=1e-4", "train.steps=2e3", "train.balancing=off"]


@pytest.fixture
def from_text(tmp_path):
    def load(text, *overrides):
        (tmp_path / "tiny.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "tiny.yaml", overrides)

    return load


def test_values_mean_what_was_typed(from_text):
    config = from_text(TEXT)
    assert (time_limit_minutes(config.slurm.time), config.slurm.account) == (720, "0123")
    assert (config.optim.lr, config.train.steps, config.train.balancing) == (1e-4, 2000, "off")
    assert load_config("tiny", TYPED) == config


@pytest.mark.parametrize(
    "saved",
    [TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n"), f"---\n# mine\n\n{TEXT.rstrip()}"],
)
def test_a_file_as_editors_save_it(saved, from_text):
    assert from_text(saved) == load_config("tiny", TYPED)


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("1:30", 2), ("2-0", 2880), ("1-2:03", 1563), ("0-0:0:1", 1)]
)
def test_slurm_time(text, minutes):
    assert time_limit_minutes(text) == minutes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  stpes: 3", r"tiny.yaml:3: unknown key train.stpes. Did you mean train.steps\?"),
        ("trian:\n  steps: 3", r"Did you mean train.steps\?"),
        ("train:\n  lr: 3", r"Did you mean optim.lr\?"),
        ("optim:\n  learning_rate: 3", r"Did you mean optim.lr\?"),
        ("train:\n  steps: 3\n  steps: 4", "tiny.yaml:4: train.steps is repeated; it is also at .*:3"),
        ("train: {steps: 3}\ntrain: {dtype: float32}", "train is repeated"),
        ("train.steps: 3\ntrain:\n  steps: 4", "train.steps is repeated"),
        ("train:\n  steps: -1", "tiny.yaml:3: train.steps='-1' should be greater than 0"),
        ("train:\n  steps: 2.5", "train.steps='2.5' should be a valid integer"),
        ("train:\n  dtype: bf16", "train.dtype='bf16' should be 'float32' or 'bfloat16'"),
        ("optim:\n  lr: nan", "optim.lr='nan'"),
        ("slurm:\n  time: 12h", "slurm.time='12h' must be a time"),
        ("slurm:\n  options: {time: 5}", "use slurm.time"),
        ('slurm:\n  partition: "a\\nrm -r"', "slurm.partition=.* one line"),
        ("train:\n\tsteps: 3", "tiny.yaml:3: not valid YAML.*spaces, not tabs"),
        ("train: 3", "train is a section"),
        ("run:\n  name: !!python/object/apply:os.getcwd []", "run.name has the tag"),
        ("run:\n  dir: s3://bucket/run", "run.dir=.*not a URL"),
        ("run:\n  name: ${nothing.here}", "run.name: .*nothing.here"),
        ("model:\n  preset: smal", r"Did you mean small\?"),
        ("model:\n  num_experts_per_token: 8", "must be less than model.num_experts=8"),
        ("data:\n  sources: []", "data.sources needs at least one"),
        ("data:\n  sources: [{path: a, wieght: 2}]", r"Did you mean data.sources.weight\?"),
        ("stages: &a [*a]", "too large or too deep"),
    ],
)
def test_a_mistake_is_named(text, message, from_text):
    with pytest.raises(ValueError, match=message):
        from_text(f"extends: tiny\n{text}\n")


def test_extends_is_relative_to_its_file_and_cannot_loop(tmp_path, from_text):
    (tmp_path / "base.yaml").write_text("extends: demo\noptim: {lr: 0.5}\n")
    config = from_text("extends: base.yaml\ntrain: {steps: 7}", "train.steps=8", "train.steps=9")
    assert (config.optim.lr, config.train.steps, config.model.preset) == (0.5, 9, "demo")
    with pytest.raises(ValueError, match="circle"):
        from_text("extends: tiny.yaml")


def test_lists_and_their_items():
    config = load_config("tiny", ["data.sources=[a,{path: s3://b/c/, weight: 2}]", "data.sources.0.weight=3"])
    assert [(s.path, s.weight) for s in config.data.sources] == [(str(Path("a").absolute()), 3), ("s3://b/c", 2)]
    assert load_config("tiny", ["data.sources=a"]) == load_config("tiny", ["data.sources=[a]"])
    as_list = load_config("tiny", ["slurm.options=[--mem 4G, --exclusive]"])
    assert as_list == load_config("tiny", ["slurm.options.mem=4G", "slurm.options.exclusive=true"])


def test_interpolation_leaves_shell_text_alone_and_survives_saving(from_text, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    shell = "export X=${HOME:-/} Y='$(a)'"
    config = load_config(
        "tiny", ["run.name=a\\${b}", "run.dir=${oc.env:SCRATCH}/${model.preset}", f"slurm.setup={shell}"]
    )
    assert (config.run.name, config.run.dir, config.slurm.setup) == ("a${b}", "/scratch/tiny", (shell,))
    assert from_text(as_yaml(config)) == config


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_loads_and_survives_saving(recipe, from_text):
    config = load_config(recipe, ["data.sources=[x]"])
    assert from_text(as_yaml(config)) == config


def test_another_model_replaces_the_saved_sizes(from_text):
    saved = as_yaml(load_config("tiny"))
    assert from_text(saved, "model.preset=demo").model == load_config("demo").model
    assert from_text(saved, f"model.pretrained={GOLDEN / 'b'}").model.num_experts == 12
    assert from_text(saved, "model.num_hidden_layers=5").model.mla_layers == (3, 4)


def test_phases_set_the_length_unless_it_is_given():
    stages = "stages=[{steps: 3}, {steps: 4, seq_len: 256}]"
    assert load_config("tiny", [stages]).train.steps == 7
    assert load_config("tiny", [stages, "train.steps=5", "stages.0.seq_len=16"]).train.steps == 5


def test_secrets_are_not_saved_or_repeated():
    assert "hunter2" not in as_yaml(load_config("tiny", ["mlflow.uri=postgresql://me:hunter2@db/x?password=hunter2"]))
    with pytest.raises(ValueError, match="sets AWS_SECRET_ACCESS_KEY") as refusal:
        load_config("tiny", ["slurm.setup=export AWS_SECRET_ACCESS_KEY=hunter2"])
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(ValueError, match="sets URI"):
        load_config("tiny", ["slurm.setup=export URI=http://me:hunter2@host"])
    assert load_config("tiny", ["slurm.setup=export TOKENIZERS_PARALLELISM=0 HF_TOKEN=$(cat ~/t)"]).slurm.setup


def test_changes_are_described_as_they_would_be_typed():
    sources = [[{"path": "/web", "weight": None}], [{"path": "/web", "weight": 2.0}]]
    assert describe({"data.sources": sources, "train.tokens": [5, None], "train.qat": [False, True]}) == (
        "data.sources: [/web] -> [{path: /web, weight: 2.0}], train.tokens: 5 -> null, train.qat: false -> true"
    )
