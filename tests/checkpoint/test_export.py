"""Exports: from the Hugging Face format, through a run, and back."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from k3train import load_config, load_model
from k3train.config.parameters import parameter_specs
from k3train.launch.validate import check_run
from k3train.model.hf import mxfp4
from k3train.model.hf.names import storage_dtype
from k3train.rundir import RunDir
from tests.support.commands import k3, k3_json, refusal
from tests.support.corpora import all_tokens, prepare, write_jsonl
from tests.support.exports import export
from tests.support.numerics import GOLDEN, read_folder
from tests.support.training import differing, quick, run_loop, saved_weights


@pytest.fixture(scope="module")
def trained(mixed_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    layout = ["parallel.tp=2", "parallel.pp=2", "parallel.ep=2", "model.num_nextn_predict_layers=1"]
    assert run_loop(quick(folder, mixed_data, "train.steps=3", *layout, recipe="tiny-vision")) == 0
    return folder


def without_mtp(run):
    return {name: tensor for name, tensor in saved_weights(run).items() if not name.startswith("mtp.")}


def test_an_export_holds_the_runs_weights_and_tokenizer(trained, tmp_path):
    k3("checkpoint", "export", trained, "--out", tmp_path / "out")
    assert differing(load_model(tmp_path / "out").state_dict(), without_mtp(trained)) == []
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert (
        index["weight_map"].keys() == read_folder(tmp_path / "out").keys()
        and len(set(index["weight_map"].values())) == 5
    )
    assert (tmp_path / "out/tokenizer.json").is_file()
    alone = shutil.copytree(trained / "checkpoints/step-00000003", tmp_path / "best")
    assert differing(read_folder(export(alone, tmp_path / "again")), read_folder(tmp_path / "out")) == []
    (tmp_path / "out/config.json").unlink()
    with pytest.raises(ValueError, match=r"already holds"):
        export(trained, tmp_path / "out")
    assert "no checkpoint of step 9, only of 3" in refusal("checkpoint", "export", trained, "--out", "x", "--step", 9)


def test_an_mxfp4_export_rounds_each_tensor_as_the_release_does(trained, tmp_path):
    model = load_model(export(trained, tmp_path, packed=True))
    specs = parameter_specs(model.config)
    expected = {
        name: mxfp4.decode(*mxfp4.encode(t))
        if specs[name].is_expert_stack
        else t.to(storage_dtype(specs[name], torch.bfloat16)).float()
        for name, t in without_mtp(trained).items()
    }
    assert differing(model.state_dict(), expected) == []


@pytest.mark.slow
def test_eval_gives_the_loss_of_the_exported_model(trained, tmp_path):
    dataset = prepare(write_jsonl(tmp_path / "a.jsonl", ["the quick brown fox", "jumps over it"]), tmp_path / "data")
    ids = torch.tensor([all_tokens(dataset)])
    model = load_model(export(trained, tmp_path / "out"))
    targets = ids[0, 1:].masked_fill(ids[0, :-1] == 253, -100)
    expected = F.cross_entropy(model(ids, cu_seqlens=[0, 20, 34])[0, :-1], targets).item()
    result = k3_json("eval", trained, "--data", dataset.folder, "data.seq_len=64", "parallel.dp=2")
    assert (result["step"], result["loss"], result["tokens"]) == (3, pytest.approx(expected, rel=1e-5), 32)
    assert k3_json("eval", tmp_path / "out", dataset.folder)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_starts_from_a_release_and_outlives_its_folder(tmp_path):
    release = shutil.copytree(GOLDEN / "b/packed", tmp_path / "release")
    (release / "tiktoken.model").write_text("theirs")
    data = prepare(write_jsonl(tmp_path / "a.jsonl", ["abc" * 99]), tmp_path / "data").folder
    settings = [f"run.dir={tmp_path}/run", f"data.sources=[{data}]", f"model.pretrained={release}", "train.steps=2"]
    # The byte tokenizer's end id is outside this model's vocabulary, so the only one is among the held-out tokens.
    frozen = ["optim.lr=0", "train.balancing=off", "train.eval_sequences=0", "model.num_nextn_predict_layers=1"]
    config = load_config("tiny", [*settings, *frozen, "parallel.dp=2", "train.global_batch=2"])
    assert run_loop(config, stop_after=1) == 75
    shutil.rmtree(release)
    assert run_loop(RunDir(tmp_path / "run").config()) == 0
    out = export(tmp_path / "run", tmp_path / "out")
    assert differing(read_folder(out), read_folder(GOLDEN / "b")) == []
    assert (out / "tiktoken.model").read_text() == "theirs" and not (out / "tokenizer.json").exists()


def test_a_pretrained_folder_is_checked_before_the_queue(trained, tmp_path):
    folder = export(trained, tmp_path / "out")
    config = load_config("tiny", [f"model.pretrained={folder}", f"run.dir={tmp_path}/run"])
    check_run(config)
    with pytest.raises(ValueError, match=r"changes the model of model.pretrained.*model.hidden_size: 64 -> 32"):
        check_run(config.replace(model={"hidden_size": 32}))
    (folder / "tokenizer.json").write_text((folder / "tokenizer.json").read_text().replace('"a": 97', '"aa": 97'))
    with pytest.raises(ValueError, match="tokenizer bytes, which is not that of"):
        check_run(config)
    (folder / "model-00002-of-000005.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks model-00002"):
        check_run(config)


@pytest.mark.peers
@pytest.mark.parametrize("packed", [False, True])
def test_mlx_lm_gives_our_logits(packed, tmp_path):
    run_loop(load_config("tiny", [f"run.dir={tmp_path}/run", "train.micro_batch=8", "train.steps=40"]))
    out = export(tmp_path / "run", tmp_path / "out", packed)
    ids = list(b"def main():\n    return self._value + 1\n")
    script = (
        "import json, sys, mlx.core as mx, mlx_lm\n"
        "model, tokenizer = mlx_lm.load(sys.argv[1])\n"
        "model.set_dtype(mx.float32)\n"
        "ids = tokenizer.encode(sys.argv[2])\n"
        "print(json.dumps([ids, model(mx.array([ids])).tolist()]))"
    )
    python = Path(__file__).parents[2] / ".venv/peers/bin/python"
    done = subprocess.run([python, "-c", script, out, bytes(ids).decode()], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    their_ids, logits = json.loads(done.stdout.splitlines()[-1])
    assert their_ids == ids
    assert (torch.tensor(logits) - load_model(out)(torch.tensor([ids]))).abs().max() < 1e-4
