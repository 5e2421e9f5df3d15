"""A run that tunes a draft, from its checks to its export."""

import json
import shutil

import pytest
import torch

import k3train
from k3train.errors import EXIT_STOPPED, InputError
from k3train.launch.validate import check_run, idle_settings
from k3train.model.hf import mxfp4
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from tests.support.commands import exact, k3, k3_json, refusal
from tests.support.drafts import FROZEN_DRAFT
from tests.support.exports import export
from tests.support.numerics import read_folder
from tests.support.ranks import on_ranks
from tests.support.rehearsing import configured, measured_on_even_data, rehearsed
from tests.support.training import differing, quick, run_loop, saved_tensors, saved_weights

pytestmark = pytest.mark.xdist_group("draft_run")
SHORT = "train.micro_batch=2", "draft.unroll=2", "draft.pretrain_steps=2", "train.steps=5", "checkpoint.every_steps=2"


def short(run, data, *more):
    return quick(run, data, *SHORT, *more, recipe="tiny-draft")


def lines(run):
    return list(RunDir(run).metrics.entries())


@pytest.fixture(scope="module")
def tuned(text_data, tmp_path_factory):
    run = tmp_path_factory.mktemp("tuned")
    assert run_loop(short(run, text_data, "optim.qk_clip=0.001")) == 0
    return run


def test_a_run_pretrains_and_then_changes_only_the_draft(tuned, tmp_path):
    records = lines(tuned)
    assert ["mtp_loss" in line for line in records] == [True, True, False, False, False]
    assert [1 < line.get("accepted_length", 0) < 3 for line in records] == [False, False, True, True, True]
    assert [line["step"] for line in records if "val_accepted_length" in line] == [2, 5]
    assert records[2]["lr"] == records[0]["lr"] and records[1]["val_loss"] > 4 > records[4]["val_loss"]

    untuned = export(tuned / "checkpoints/step-00000002", tmp_path / "untuned")
    assert not (untuned / "draft").exists()
    weights = saved_weights(tuned)
    backbone = {name: tensor for name, tensor in weights.items() if not name.startswith("mtp.")}
    assert differing(k3train.load_model(untuned).state_dict(), backbone) == []
    assert weights["mtp.feature_proj.weight"][:, :64].any()


def test_a_resume_is_invisible_where_the_tuning_begins_and_within_it(tuned, text_data, tmp_path):
    config = short(tmp_path, text_data, "optim.qk_clip=0.001")
    assert [run_loop(config, stop_after) for stop_after in (2, 3, None)] == [EXIT_STOPPED, EXIT_STOPPED, 0]
    assert exact(lines(tmp_path)) == exact(lines(tuned))
    assert differing(saved_tensors(tmp_path), saved_tensors(tuned)) == []


def test_an_export_carries_the_draft_apart_from_the_released_layout(tuned, tmp_path):
    out = export(tuned, tmp_path / "out")
    weights = saved_weights(tuned)
    model = k3train.load_model(out)
    assert differing(model.state_dict(), weights) == [] and model.draft_tokens == 2
    index = json.loads((out / "model.safetensors.index.json").read_text())
    stored = read_folder(out)
    assert index["weight_map"].keys() == stored.keys() and not [name for name in stored if "mtp" in name]
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored.values())
    assert {file.name for file in out.glob("*.safetensors")} == set(index["weight_map"].values())
    bare = k3train.load_model(out, draft=False)
    assert bare.mtp is None

    k3train.save_model(model, tmp_path / "again")
    assert differing(k3train.load_model(tmp_path / "again").state_dict(), weights) == []
    k3train.save_model(bare, tmp_path / "again")
    assert k3train.load_model(tmp_path / "again").mtp is None

    packed = k3train.load_model(export(tuned, tmp_path / "packed", packed=True)).state_dict()
    stacks = [name for name in weights if name.startswith("mtp.") and ".experts." in name]
    assert len(stacks) == 3 and all(packed[n].equal(mxfp4.decode(*mxfp4.encode(weights[n]))) for n in stacks)


def test_the_frozen_draft_drafts_as_it_did():
    generator = k3train.Generator(k3train.load_model(FROZEN_DRAFT, qat=True))
    sequence = generator.add(list(b"import"), max_new_tokens=16)
    while len(generator):
        generator.step()
    assert (bytes(sequence.tokens), sequence.accepted_length) == (b" self.__________", 3.75)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "draft.json has format version 2"),
        ({"blocks": [1, 7]}, "draft.json is damaged, or is another model's"),
        ({"unroll": 0}, "draft.json is damaged"),
        ({"blocks": [3]}, "feature_proj.weight has shape"),
        (None, "weights.safetensors is missing"),
    ],
)
def test_a_damaged_draft_is_named_and_the_model_opens_without_it(change, message, tmp_path):
    folder = shutil.copytree(FROZEN_DRAFT, tmp_path / "copy")
    if change:
        (file := folder / "draft/draft.json").write_text(json.dumps(json.loads(file.read_text()) | change))
    else:
        (folder / "draft/weights.safetensors").unlink()
    with pytest.raises(InputError, match=message):
        k3train.load_model(folder)
    assert k3train.load_model(folder, draft=False).draft_tokens == 0


def test_another_run_takes_the_draft_only_if_it_tunes_it(tuned, text_data, tmp_path):
    config = k3train.load_config("tiny", [f"model.pretrained={tuned}"])
    assert (config.model.num_nextn_predict_layers, config.model.draft_blocks) == (1, ())
    for number, source in enumerate((tuned / "checkpoints/step-00000005", export(tuned, tmp_path / "out"))):
        settings = [f"run.dir={tmp_path}/{number}", f"model.pretrained={source}", f"data.sources=[{text_data}]"]
        still = ["optim.lr=0", "train.balancing=off", "train.steps=1", "train.eval_sequences=0", "draft.unroll=1"]
        check_run(config := k3train.load_config("tiny-draft", [*settings, *still, "mlflow.enabled=false"]))
        assert run_loop(config) == 0 and "accepted_length" in lines(config.run.dir)[0]
        assert differing(saved_weights(config.run.dir), saved_weights(tuned)) == []
    with pytest.raises(InputError, match=r"model.draft_blocks: \[1,2\] -> \[2\]"):
        check_run(k3train.load_config("tiny-draft", [*settings, f"run.dir={tmp_path}/new", "model.draft_blocks=2"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["draft.pretrain_steps=0"], "only its random weights"),
        (["data.seq_len=2"], "data.seq_len=2 cannot hold a chain of draft.unroll=2"),
        (["train.freeze=mtp"], "no weight of the MTP layer"),
        (["model.draft_blocks=[1]"], "end with the last of the model's 2 AttnRes blocks"),
        (["model.draft_blocks=[2,1,2]"], "must rise"),
        (["rl.tasks=[problems.jsonl]"], "cannot go with rl.tasks"),
    ],
)
def test_what_cannot_work_is_refused(settings, message, text_data, tmp_path):
    with pytest.raises(InputError, match=message):
        check_run(short(tmp_path, text_data, *settings))


def test_a_resume_cannot_thaw_the_model(tuned, text_data):
    with pytest.raises(InputError, match="with 2 steps before the draft's tuning"):
        check_run(short(tuned, text_data, "draft.pretrain_steps=9"), Intent.RESUME)
    with pytest.raises(InputError, match="cannot change the model"):
        check_run(short(tuned, text_data, "draft.tune=false"))
    assert "ends within the first draft.pretrain_steps" in idle_settings(short(tuned, text_data, "train.steps=2"))[0]


@pytest.mark.slow
def test_a_rehearsal_reads_what_real_ranks_do_and_the_plan_refuses():
    config = configured("dp=2 ep=2 tp=2 sharding=zero3 draft.tune=true draft.unroll=3 train.qat=true")
    kind = "k3train.posttrain.draft.train_module:DraftTrainModule"
    real = on_ranks(4, measured_on_even_data, config, kind)[0]
    (stage,) = rehearsed(config, trainer=kind)["stages"]
    assert stage["traffic"] == real["traffic"] and stage["peak_bytes"] == pytest.approx(real["peak_bytes"], rel=0.01)
    assert "add --rehearse" in refusal("plan", "tiny-draft")
    assert k3_json("plan", "tiny-draft", "parallel.pp=2", "--rehearse")["rehearsal"]["fits"]


def test_generate_reports_the_accepted_length(tuned):
    answer = k3_json("generate", tuned, "the", "--max-new-tokens", 6, "--dtype", "float64")
    generator = k3train.Generator(model := k3train.load_model(export(tuned, tuned / "out"), torch.float64, qat=True))
    sequence = generator.add(list(b"the"), max_new_tokens=6)
    while len(generator):
        generator.step()
    assert answer["tokens"] == k3train.generate(model, list(b"the"), 6, draft_tokens=0)[3:]
    assert answer["accepted_length"] == sequence.accepted_length >= 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_recipe_tunes_a_better_draft_and_the_commands_use_it(tmp_path):
    k3("train", "tiny-draft", f"run.dir={tmp_path / 'run'}", "mlflow.enabled=false")
    before, *_, after = (
        line["val_accepted_length"] for line in lines(tmp_path / "run") if "val_accepted_length" in line
    )
    assert after > before + 1
    k3("checkpoint", "export", tmp_path / "run", "--out", tmp_path / "out", "--format", "mxfp4")
    asking = "generate", tmp_path / "out", "def ", "--max-new-tokens", 40, "--dtype", "float64"
    drafted = k3(*asking)
    plain = k3(*asking, "--draft-tokens", 0)
    assert drafted.stdout == plain.stdout and "accepted length" in drafted.stderr and not plain.stderr
    shutil.rmtree(tmp_path / "out/draft")
    assert "needs a draft or an MTP layer" in refusal(*asking, "--draft-tokens", 2)
    assert k3_json("eval", tmp_path / "run", "--sequences", 8)["loss"] < 3
