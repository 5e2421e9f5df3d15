"""A run that starts from another run."""

import os
import shutil

import pytest
import torch

from k3train import load_config
from k3train.checkpoint.export import Export
from k3train.checkpoint.store.catalog import choose
from k3train.checkpoint.store.remote import Remote
from k3train.data.chat.system_prompts import style_in_folder
from k3train.data.manifest import TokenizerInfo
from k3train.launch.validate import check_pretrained, check_run
from k3train.model.shard import TensorShard
from k3train.orchestrator.init_weights import fill_from
from k3train.orchestrator.pretrained_source import read_pretrained
from k3train.rundir import RunDir
from k3train.storage import locate
from tests.support.training import differing, quick, run_loop, saved_weights

STILL = ["optim.lr=0", "train.balancing=off"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    settings = ["model.num_nextn_predict_layers=1", "train.qat=true", "data.seq_len=192", "parallel.tp=2"]
    assert run_loop(quick(folder, "builtin:riddles", "train.steps=2", "checkpoint.every_steps=1", *settings)) == 0
    return folder


@pytest.fixture
def first(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "first")


def second(folder, origin, data, *overrides):
    small = ["data.seq_len=32", "train.global_batch=2", "train.eval_sequences=0", "train.steps=2"]
    settings = [f"run.dir={folder}", f"model.pretrained={origin}", f"data.sources=[{data}]", *small]
    return load_config("tiny", [*settings, *overrides])


def test_a_run_starts_from_a_run_in_another_layout_and_outlives_it(first, trained, text_data, tmp_path):
    arguments = tmp_path / "second", first, text_data, *STILL, "parallel.dp=2", "parallel.ep=2"
    config = second(*arguments)
    assert config.model.pretrained == f"{first}/checkpoints/step-00000002" and config.model.num_hidden_layers == 2
    check_run(config)
    assert run_loop(config, stop_after=1) == 75
    shutil.rmtree(first)
    assert second(*arguments) == config == RunDir(tmp_path / "second").config()
    check_run(config)
    assert run_loop(config) == 0
    weights = saved_weights(tmp_path / "second")
    assert differing(weights, saved_weights(trained)) == [] and "mtp.input_proj.weight" in weights
    Export(choose(str(tmp_path / "second"), None), packed=False).write(out := locate(tmp_path / "out"))
    assert (
        style_in_folder(out) == read_pretrained(str(trained)).style is not None and (out / "tokenizer.json").is_file()
    )


def test_only_an_added_part_may_be_missing(trained):
    origin = read_pretrained(str(trained / "checkpoints/step-00000002"))
    whole = saved_weights(trained)["lm_head.weight"]
    assert origin.qat and origin.tokenizer_name() == str(trained / "model-files")
    rows = TensorShard(torch.empty(7, 64, dtype=torch.bfloat16), (256, 64), (100, 0))
    assert fill_from(origin.path, {"lm_head.weight": rows, "vision.text_proj.weight": rows}) == {"lm_head.weight"}
    assert torch.equal(rows.data, whole[100:107].bfloat16())
    with pytest.raises(ValueError, match=r"lacks model/layers\.9"):
        fill_from(origin.path, {"layers.9.mlp.up_proj.weight": rows})


def test_teachers_are_pinned_where_they_exist(first):
    config = load_config("tiny", ["rl.tasks=[a.jsonl]", f"distill.teachers=[{first}, {{path: /no/run, domain: b}}]"])
    assert [t.path for t in config.distill.teachers] == [f"{first}/checkpoints/step-00000002", "/no/run"]


def test_what_cannot_be_started_from_is_refused(first, text_data, tmp_path):
    def refused(message, origin=first, folder=tmp_path / "second", *overrides):
        with pytest.raises(ValueError, match=message):
            check_run(second(folder, origin, text_data, *overrides))

    newest = first / "checkpoints/step-00000002"
    config = second(tmp_path / "second", first, text_data)
    refused("cannot start from itself", first, first)
    refused("cannot start from itself", newest, first)
    refused("cannot start from itself", first, tmp_path / "second", f"checkpoint.remote={first}")
    refused(r"hidden_size: 64 -> 32", first, tmp_path / "second", "model.hidden_size=32")
    with pytest.raises(ValueError, match="tokenizer other, which is not that of"):
        check_pretrained(config, TokenizerInfo("other", "other", 256, 0, None))

    shard = max(newest.glob("*.safetensors"))
    content = shard.read_bytes()
    half = len(content) // 8
    shard.write_bytes(content[:half] + bytes(byte ^ 1 for byte in content[half:]))
    assert "step-00000002 is damaged" in run_loop(config)
    shard.write_bytes(content[:-1])
    refused(f"is damaged: it lacks all or part of {shard.name}")
    (newest / "state.json").write_text("{}")
    refused(r"is damaged: .*state\.json does not match")
    shutil.rmtree(newest)
    with pytest.raises(ValueError, match=r"step-00000002 is not there\. If its run has pruned it"):
        check_run(config)
    shutil.rmtree(first / "checkpoints")
    refused("first has no checkpoint yet")


@pytest.mark.xdist_group("s3")
@pytest.mark.slow
def test_a_run_starts_from_the_remote_tier_of_another(s3, first, text_data, tmp_path):
    run = RunDir(first)
    Remote(run, s3).catch_up(run.config().checkpoint)
    config = second(tmp_path / "second", s3, text_data, *STILL)
    assert config.model.pretrained == f"{s3}/checkpoints/step-00000002"
    check_run(config)
    assert run_loop(config, environment={"AWS_ENDPOINT_URL": os.environ["AWS_ENDPOINT_URL"]}) == 0
    assert differing(saved_weights(tmp_path / "second"), saved_weights(first)) == []
    assert (tmp_path / "second/model-files/chat_style.json").is_file()
