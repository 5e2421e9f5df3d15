"""A LoRA run's checkpoints hold only adapters, and all that reads one gets them together with the right base."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import k3train
from k3train.checkpoint.export import AdapterExport, Export
from k3train.checkpoint.reader import CheckpointReader
from k3train.checkpoint.store.base import base_path
from k3train.checkpoint.store.catalog import Catalog, choose
from k3train.checkpoint.store.export_record import ExportRecord
from k3train.checkpoint.store.holds import holders
from k3train.checkpoint.store.pretrained import load_run_config
from k3train.checkpoint.value_checksums import ValueChecksums
from k3train.checkpoint.weights import open_weights, weights_of
from k3train.config.lora_parameters import adapted_names, adapter_names, adapter_specs
from k3train.errors import InputError
from k3train.launch.branch.point import BranchPoint
from k3train.launch.branch.settings import branch_config, warn_of_settings
from k3train.launch.config_warnings import config_warnings_for
from k3train.launch.validate import check_run
from k3train.model.hf.load_save import filled_model
from k3train.model.shard import TensorShard
from k3train.rundir import RunDir
from k3train.rundir.experiment import Intent
from k3train.storage import locate
from k3train.workflows.checkpoints import prepare_export, verify_checkpoints
from tests.support.commands import exact, k3, k3_json, refusal
from tests.support.exports import export
from tests.support.harness_tasks import offline, task_folder  # noqa: F401
from tests.support.lora import save_base
from tests.support.training import (
    adopt,
    differing,
    prune_to_one,
    quick,
    resume,
    saved_steps,
    saved_tensors,
    saved_weights,
    start,
)

pytestmark = pytest.mark.xdist_group("adapters")
ROOT = Path(__file__).parents[2]
TRANSFORMERS = os.environ.get("PEER_TRANSFORMERS", ROOT / ".venv/transformers")  # With peft.
FROZEN = ROOT / "tests/frozen/v1"
LORA = ("train.lora.rank=3", "train.lora.alpha=6", "optim.warmup_steps=1", "train.steps=4", "checkpoint.every_steps=2")
IDS = torch.arange(24)[None] * 7 % 256


def lora(run, data, base, *more):
    return quick(run, data, *LORA, *([f"model.pretrained={base}"] if base else []), *more)


def metrics(run):
    return k3train.Run(run).metrics()


def validation_loss(run):
    return metrics(run)[-1]["val_loss"]


def unmerged(run):
    """The model as k3 generate builds it."""
    weights = weights_of(CheckpointReader(choose(str(run), None)))
    return filled_model(RunDir(run).config().model, weights.fill_unmerged, torch.float32, qat=False, lora=weights.lora)


@pytest.fixture(scope="module")
def base(text_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_base(quick(folder / "unused", text_data).model, folder / "mxfp4")


@pytest.fixture(scope="module")
def unbroken(text_data, base, tmp_path_factory):
    run = tmp_path_factory.mktemp("lora") / "run"
    assert start(lora(run, text_data, base)) == 0
    return run


@pytest.fixture
def stopped(text_data, base, tmp_path):
    """A run at step 2, and its own copy of the base."""
    own = shutil.copytree(base, tmp_path / "base")
    start(lora(tmp_path / "run", text_data, own), stop_after=2)
    return tmp_path / "run", own


def test_a_checksum_is_the_same_for_any_shards_and_sees_any_bit_and_any_swap():
    def checksum(tensor, *boxes):
        sums = ValueChecksums(["w"])
        for box in boxes or [(slice(0, None),) * 3]:
            sums.add("w", TensorShard(tensor[box], tuple(tensor.shape), tuple(part.start for part in box)))
        return sums.take("w")

    whole = torch.randn(4, 6, 8)
    everything = slice(0, None)
    boxes = [(slice(0, 1), everything, everything), (slice(1, 4), slice(0, 6), slice(0, 3))]
    assert checksum(whole, *boxes) is None
    assert checksum(whole, *boxes, (slice(1, 4), everything, slice(3, 8))) == checksum(whole)
    others = [whole.flip(dim) for dim in range(3)]
    for bit in range(32):
        others.append(whole.clone())
        others[-1].view(torch.int32)[2, 3, 4] ^= (1 << bit) - (1 << 32) * (bit == 31)
    assert len({checksum(tensor) for tensor in (whole, *others)}) == len(others) + 1


def test_a_checkpoint_has_only_the_adapters_with_their_state_and_names_its_base(unbroken, base):
    config = RunDir(unbroken).config()
    adapters = set(adapter_specs(config.model, config.lora))
    assert set(saved_weights(unbroken)) == adapters
    moments = [name.partition("/")[2] for name in saved_tensors(unbroken, "optimizer/") if "/" in name]
    assert sorted(moments) == sorted([*adapters] * 2)
    assert Catalog(str(unbroken), print).base() == {"path": base, "problem": None}
    assert [result.damage for result in verify_checkpoints(str(unbroken), None, print)] == [None, None]


def test_a_resume_is_bit_for_bit_and_follows_a_base_that_has_moved(stopped, unbroken, tmp_path):
    run, own = stopped
    moved = own.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=f"their base {own} is not there.*k3 resume {run} model.pretrained=PATH"):
        resume(run)
    assert "is not there" in Catalog(str(run), print).base()["problem"]
    assert "is not there" in next(verify_checkpoints(str(run), None, print)).damage
    prepare_export(str(run), None, "plain", str(moved), print)
    other = save_base(RunDir(run).config().model, tmp_path / "other", packed=False)
    with pytest.raises(InputError, match="is not a copy of that"):
        resume(run, f"model.pretrained={other}")
    with pytest.raises(InputError, match="is not a copy of"):
        prepare_export(str(run), None, "plain", other, print)

    assert resume(run, f"model.pretrained={moved}") == 0
    assert exact(metrics(run)) == exact(metrics(unbroken))
    assert not differing(saved_tensors(run), saved_tensors(unbroken))
    assert prepare_export(str(run), 2, "peft", None, print)[1].layout.config["base_model_name_or_path"] == str(moved)


def test_one_changed_bit_of_the_base_stops_all_that_reads_it_and_harms_no_checkpoint(stopped, tmp_path):
    run, own = stopped
    file = sorted(own.glob("model-*"))[1]
    content = bytearray(file.read_bytes())
    content[len(content) // 4] ^= 1  # Where the fingerprint does not look.
    file.write_bytes(content)
    assert "has changed, in layers.1." in resume(run)
    assert saved_steps(run) == [2] and len(metrics(run)) == 2
    assert "has changed, in layers.1." in next(verify_checkpoints(str(run), None, print)).damage
    for read in (lambda: export(run, tmp_path / "out"), lambda: unmerged(run)):
        with pytest.raises(InputError, match=r"has changed, in layers\.1\."):
            read()
    assert not (tmp_path / "out/config.json").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lora.rank=4", "train.lora.rank: 3 -> 4"),
        ("train.lora.alpha=7", "train.lora.alpha"),
        ("train.lora.targets=[attention]", "train.lora.targets"),
        ("train.lora.packed_base=false", "train.lora.packed_base"),
        ("train.lora.rank=null", "cannot remove train.lora"),
    ],
)
def test_other_adapters_are_refused_at_a_resume(unbroken, override, message):
    with pytest.raises(InputError, match=message):
        check_run(load_run_config(RunDir(unbroken), [override]), Intent.RESUME)


def test_a_merged_export_is_the_base_plus_the_adapters(unbroken, base, tmp_path):
    config = RunDir(unbroken).config()
    expected = k3train.load_model(base).state_dict()
    adapters = saved_weights(unbroken)
    for name in adapted_names(config.model, config.lora):
        a, b = (adapters[part] for part in adapter_names(name))
        assert b.any()
        expected[name] = expected[name] + 2 * b @ a
    job = Export(choose(str(unbroken), None), packed=False)
    job.write(locate(tmp_path / "out"))
    merged = k3train.load_model(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), expected, rtol=0, atol=1e-7)
    torch.testing.assert_close(unmerged(unbroken)(IDS), merged(IDS), rtol=0, atol=1e-5)
    assert not job.warnings and ExportRecord.read(locate(tmp_path / "out")).base == base

    name = "layers.1.self_attn.o_proj.weight"
    corner = TensorShard(torch.empty(5, 7), tuple(expected[name].shape), (3, 2))
    open_weights(str(unbroken), draft=False).fill({name: corner})
    torch.testing.assert_close(corner.data, expected[name][3:8, 2:9], rtol=0, atol=1e-7)


def test_an_export_in_mxfp4_says_how_much_of_the_update_is_lost(unbroken, base, tmp_path):
    job = Export(choose(str(unbroken), None), packed=True)
    job.write(locate(tmp_path / "out"))
    folders = (base, export(unbroken, tmp_path / "plain"), tmp_path / "out")
    before, exact_merge, rounded = (
        torch.cat([x.flatten() for name, x in k3train.load_model(folder).state_dict().items() if ".experts." in name])
        for folder in folders
    )
    error = ((rounded - exact_merge).norm() / (exact_merge - before).norm()).item()
    assert ExportRecord.read(locate(tmp_path / "out")).merge_errors["MXFP4"] == pytest.approx(error, rel=1e-3)
    assert f"update of the routed experts by {error:.0%} of its size" in job.warnings[-1] and error > 0.5


def test_an_adapter_has_pefts_names_for_the_releases_modules(unbroken, base, tmp_path):
    AdapterExport(choose(str(unbroken), None)).write(locate(tmp_path))
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (3, 6, base)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    stored = json.loads(Path(base, "model.safetensors.index.json").read_text())["weight_map"]
    modules = {name.rpartition(".")[0] for name in stored}
    targeted = {module for module in modules if module.endswith(tuple(f".{end}" for end in config["target_modules"]))}
    assert set(tensors) == {f"base_model.model.{module}.lora_{part}.weight" for module in targeted for part in "AB"}
    expert = "base_model.model.language_model.model.layers.1.block_sparse_moe.experts.5.w2.lora_B.weight"
    assert tensors[expert].equal(saved_weights(unbroken)["layers.1.block_sparse_moe.experts.w2_lora_B"][5])
    with pytest.raises(InputError, match="is an adapter in PEFT's layout"):
        open_weights(str(tmp_path), draft=False)
    with pytest.raises(InputError, match=r"trained without train\.lora"):
        AdapterExport(choose(str(FROZEN / "run"), None))


@pytest.mark.peers
@pytest.mark.parametrize("targets", ["[]", "[layers.1.*]"])
def test_peft_merges_an_adapter_as_we_do(text_data, tmp_path, targets):
    base = save_base(quick(tmp_path / "unused", text_data).model, tmp_path / "base", packed=False)
    assert start(lora(tmp_path / "run", text_data, base, f"train.lora.targets={targets}")) == 0
    AdapterExport(choose(str(tmp_path / "run"), None)).write(locate(tmp_path / "adapter"))
    merged = export(tmp_path / "run", tmp_path / "merged")
    command = [sys.executable, "-m", "tests.support.peft_merge", base, tmp_path / "adapter", tmp_path / "theirs"]
    environment = os.environ | {"PYTHONPATH": f"{TRANSFORMERS}:{ROOT}", "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, env=environment, check=True)
    ours = {name: tensor for file in merged.glob("*.safetensors") for name, tensor in load_file(file).items()}
    torch.testing.assert_close(load_file(tmp_path / "theirs"), ours, rtol=0, atol=1e-7)


def test_a_run_from_a_lora_run_continues_its_adapters_or_has_them_merged(unbroken, base, text_data, tmp_path):
    still = ("optim.lr=0", "train.steps=1", "optim.qk_clip=null", "train.balancing=off")
    continued = lora(tmp_path / "continued", text_data, unbroken, *still)
    assert base_path(continued) == base and start(continued) == 0
    assert not differing(saved_weights(tmp_path / "continued"), saved_weights(unbroken))
    assert validation_loss(tmp_path / "continued") == validation_loss(unbroken)
    assert start(quick(tmp_path / "full", text_data, f"model.pretrained={unbroken}", *still)) == 0
    assert validation_loss(tmp_path / "full") == pytest.approx(validation_loss(unbroken), rel=1e-6)
    with pytest.raises(InputError, match=r"train.lora.rank: 3 -> 5. Give the same settings, or start from a merged"):
        check_run(lora(tmp_path / "other", text_data, unbroken, "train.lora.rank=5"))
    rounded = quick(tmp_path / "other", text_data, f"model.pretrained={unbroken}", "train.qat=true")
    assert any("train.qat then rounds" in warning for warning in config_warnings_for(rounded))


@pytest.mark.slow
@pytest.mark.parametrize("more", [(), ("train.qat=true", "train.dtype=bfloat16")])
def test_a_base_from_the_seed_is_drawn_again_in_any_layout_and_under_any_seed(text_data, tmp_path, more):
    for name, stop_after in (("unbroken", None), ("run", 2)):
        start(lora(tmp_path / name, text_data, None, "parallel.pp=2", *more), stop_after=stop_after)
    assert resume(tmp_path / "run") == 0
    assert not differing(saved_tensors(tmp_path / "run"), saved_tensors(tmp_path / "unbroken"))
    layout = ("parallel.pp=1", "parallel.tp=2", "parallel.dp=2", "parallel.ep=2", "train.dtype=float32")
    assert resume(tmp_path / "run", *layout, "run.seed=9", "train.steps=5", "optim.lr=0") == 0
    assert validation_loss(tmp_path / "run") == pytest.approx(validation_loss(tmp_path / "unbroken"), rel=1e-3)
    assert not any(result.damage for result in verify_checkpoints(str(tmp_path / "run"), None, print))


@pytest.mark.slow
def test_a_base_that_is_a_checkpoint_stays_held_also_through_its_runs_rollback(text_data, tmp_path):
    parent = tmp_path / "parent"
    run = tmp_path / "run"
    start(quick(parent, text_data, "train.steps=6", "checkpoint.every_steps=1"), stop_after=2)
    start(lora(run, text_data, parent, f"checkpoint.remote={tmp_path / 'remote'}"), stop_after=2)
    assert resume(parent) == 0
    prune_to_one(parent)
    assert saved_steps(parent) == [2, 6] and holders(choose(str(parent), 2)) == [str(run)]
    k3("rollback", parent, "--to", 0)
    assert resume(parent, "optim.lr=0", "train.steps=2") == 0  # It saves another step 2.
    (moved,) = parent.glob("rolled-back-*/step-00000002")
    assert resume(run) == 0
    assert holders(choose(str(moved), None)) == [str(run)]

    k3("branch", run, "--step", 2, f"run.dir={tmp_path / 'branch'}")
    assert exact(metrics(tmp_path / "branch"))[-2:] == exact(metrics(run))[-2:]
    assert sorted(holders(choose(str(moved), None))) == [str(tmp_path / "branch"), str(run)]
    assert adopt(tmp_path / "remote", tmp_path / "adopted", "train.steps=5") == 0
    k3("rollback", tmp_path / "branch", "--to", 2)
    assert resume(tmp_path / "branch") == 0
    assert exact(metrics(tmp_path / "branch"))[-2:] == exact(metrics(run))[-2:]


@pytest.mark.slow
def test_the_commands_read_a_lora_run(unbroken, base, tmp_path):
    assert k3_json("eval", unbroken, "--sequences", 2)["loss"] == pytest.approx(validation_loss(unbroken), rel=1e-6)
    merged = export(unbroken, tmp_path / "merged")
    prompt = ("--prompt", "def ", "--temperature", 0, "--max-new-tokens", 4, "--tokenizer", "bytes")
    ours, theirs, before = (k3_json("generate", source, *prompt)["log_probs"] for source in (unbroken, merged, base))
    assert ours == pytest.approx(theirs, abs=1e-5) and ours != pytest.approx(before, abs=1e-3)
    assert f"Their base is {base}" in k3("checkpoint", "list", unbroken).stdout
    done = k3("checkpoint", "export", unbroken, "--out", tmp_path / "packed", "--format", "mxfp4")
    assert "to leave it out would be 100%" in done.stderr
    assert "names none" in refusal("checkpoint", "export", FROZEN / "run", "--out", tmp_path / "no", "--base", base)


@pytest.mark.slow
def test_an_evaluation_and_a_branch_are_told_where_the_base_has_moved(stopped, unbroken, tmp_path):
    run, own = stopped
    moved = f"model.pretrained={own.rename(tmp_path / 'moved')}"
    for command in (("eval", run), ("generate", run, "def"), ("branch", run, f"run.dir={tmp_path / 'branch'}")):
        assert f"their base {own} is not there" in refusal(*command)
    assert k3_json("eval", run, moved, "--sequences", 2)["step"] == 2
    k3("branch", run, f"run.dir={tmp_path / 'branch'}", moved)
    assert not differing(saved_tensors(tmp_path / "branch"), saved_tensors(unbroken))


@pytest.mark.slow
def test_a_branch_follows_the_base_that_its_parent_has_found_and_warns_of_nothing(stopped, tmp_path):
    run, own = stopped
    resume(run, stop_after=3)
    moved = str(own.rename(tmp_path / "moved"))
    assert resume(run, f"model.pretrained={moved}") == 0
    point = BranchPoint(str(run), 2, print)
    _, config = branch_config(point, [f"run.dir={tmp_path / 'branch'}"])
    warnings = []
    warn_of_settings(point, config, warnings.append)
    assert config.model.pretrained == moved and not warnings


@pytest.mark.slow
def test_benchmarks_score_a_lora_run_as_its_merged_export(unbroken, task_folder, tmp_path):  # noqa: F811
    tasks = ("--tasks", "prose", "--include-path", task_folder, "--limit", 2)
    merged = export(unbroken, tmp_path / "merged")
    ours, theirs = ([score["value"] for score in k3_json("eval", at, *tasks)["scores"]] for at in (unbroken, merged))
    assert ours and ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_a_lora_run_teaches_and_is_sampled_with_its_adapters(text_data, base, tmp_path):
    teacher = tmp_path / "teacher"
    assert start(lora(teacher, text_data, base, "train.qat=true")) == 0
    settings = [f"model.pretrained={teacher}", "rl.prompts=2", "rl.answers=2", "rl.tokenizer=bytes", "train.qat=true"]
    student = [*settings, *LORA, "train.steps=1", "train.eval_sequences=2", f"run.dir={tmp_path / 'student'}"]
    config = k3train.load_config("tiny-rl", [*student, f"distill.teachers=[{{path: {teacher}}}]"])
    assert start(config) == 0
    assert abs(metrics(tmp_path / "student")[0]["teacher_gap"]) < 1e-5  # The student begins as the teacher.
    assert k3_json("eval", tmp_path / "student", "--sequences", 2)["answers"]
    k3("lengths", "tiny-rl", *settings, "--out", tmp_path / "lengths.json", "--problems", 2)


def test_a_version_1_lora_run_goes_on_as_it_did_then(tmp_path):
    run = shutil.copytree(FROZEN / "lora/run", tmp_path / "run")
    moved = (f"model.pretrained={FROZEN / 'lora/base'}", f"data.sources=[{FROZEN / 'dataset'}]")
    assert resume(run, *moved, "train.steps=4") == 0
    expected = json.loads((FROZEN / "lora/continued.json").read_text())
    assert [line["loss"] for line in metrics(run)] == pytest.approx(expected, rel=1e-5)
