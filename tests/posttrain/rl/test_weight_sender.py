"""New weights reach the engines from any layout, and the probe tells whether they did."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

from k3train import load_config
from k3train.data.sources import BYTES
from k3train.errors import K3Error
from k3train.model.hf.writer import HFLayout
from k3train.orchestrator.init_weights import fill_first_weights
from k3train.parallel.mesh import Mesh
from k3train.parallel.parallelize import ParallelModel
from k3train.posttrain.engines.client import EngineClient
from k3train.posttrain.engines.weight_folders import WeightFolders
from k3train.posttrain.rl.weight_sender import WeightSender
from k3train.rundir import RunDir
from k3train.rundir.reporter import RankReporter
from k3train.storage import locate
from tests.support.engines import KEY, random_export, serving
from tests.support.lora import draw_b, save_base
from tests.support.ranks import assemble, on_ranks, snapshot
from tests.support.services import small_disk, wait_for

slow = pytest.mark.slow
WIDE = "model.initializer_range=0.1"
BFLOAT16 = "train.dtype=bfloat16"
QAT = "train.qat=true"


def config_for(run, *overrides, urls=("http://127.0.0.1:9",)):
    return load_config("tiny-rl", [f"run.dir={run}", f"rl.engine.urls={list(urls)}", *overrides])


def faulty(name):
    return f"--middleware=tests.support.engine_faults.{name}"


@contextlib.contextmanager
def open_sender(config):
    model = ParallelModel(config, Mesh(config.parallel, torch.device("cpu")))
    fill_first_weights(model)
    client = EngineClient(KEY, config.rl.engine.timeout_seconds)
    with contextlib.closing(client):
        yield model, WeightSender(model, client, RankReporter(RunDir(config.run.dir), 1), lambda: None)


@torch.no_grad()
def nudge(model, size):
    """Moves every trained weight by `size`, as a step of that learning rate might."""
    for name, shard in model.weights.items():
        if name not in model.frozen:
            shard.data.add_((shard.data * 1e4).sin().sign(), alpha=size)


def send_updates(config, size=1e-3, updates=2):
    """Returns the outcome of each update: the failures and the probe's gap, or the error's message."""
    outcomes = []
    with open_sender(config) as (model, sender):
        draw_b(model, 0.05)
        for step in range(updates):
            try:
                failures = sender.send(config.rl.engine.urls, f"step-{step}")
            except K3Error as error:
                return [*outcomes, str(error)]
            outcomes.append((failures, sender.take_metrics().get("engine_probe_gap")))
            nudge(model, size)
    return outcomes


def tensors_of(folder):
    """The tensors of a folder, by name. None may be there twice, and the index must list each."""
    files = {file.name: safetensors.torch.load_file(file) for file in Path(folder).glob("*.safetensors")}
    places = [(name, file) for file, tensors in files.items() for name in tensors]
    index = json.loads(Path(folder, "model.safetensors.index.json").read_text())
    assert sorted(places) == sorted(index["weight_map"].items())
    return {name: files[file][name] for name, file in places}


def _write_two_versions(config):
    with open_sender(config) as (model, sender):
        sender.send([], "step-0")
        nudge(model, 1e-2)
        sender.send([], "step-1")
    return snapshot(model.weights | model.biases)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (3, f"parallel.dp=3 {QAT} train.freeze=[self_attn]"),
        pytest.param(4, f"parallel.tp=2 parallel.pp=2 parallel.ep=2 {BFLOAT16}", marks=slow),
        pytest.param(4, f"parallel.dp=4 parallel.replicas=2 {QAT} train.freeze=[experts]", marks=slow),
        pytest.param(4, "parallel.tp=2 parallel.cp=2 parallel.ep=2 model.num_nextn_predict_layers=1", marks=slow),
        # Each rank has some rows of every expert.
        pytest.param(4, f"parallel.dp=4 model.num_experts=6 {QAT} model.vision.num_hidden_layers=1", marks=slow),
    ],
)
def test_the_ranks_write_what_an_export_would(tmp_path, ranks, settings):
    config = config_for(tmp_path / "run", *settings.split())
    state = assemble(on_ranks(ranks, _write_two_versions, config))
    layout = HFLayout(config.model.without_mtp, getattr(torch, config.train.dtype), packed=config.train.qat)
    layout.write(locate(tmp_path / "export"), lambda name, rows: state[name][rows])
    folder = tmp_path / "run/engine-weights/step-1"
    found = tensors_of(folder)
    expected = tensors_of(tmp_path / "export")
    assert found.keys() == expected.keys()
    assert [name for name, x in expected.items() if x.dtype != found[name].dtype or not x.equal(found[name])] == []
    assert (folder / "config.json").read_text() == (tmp_path / "export/config.json").read_text()
    writers = {file.name.split("-")[3].removesuffix(".safetensors") for file in folder.glob("*.safetensors")}
    assert len(writers) == ranks


def _write_with_frozen_experts(config):
    root = Path(config.run.dir, "engine-weights")
    for name, files in [("older", ["config.json"]), ("crashed", ["model-00000-rank-00000.safetensors"])]:
        (root / name).mkdir(parents=True)
        for file in files:
            (root / name / file).touch()
    with open_sender(config) as (_, sender):
        inodes = []
        for version in ("step-0", "step-1"):
            sender.send([], version)
            inodes.append({file.name: file.stat().st_ino for file in (root / version).iterdir()})
            # A hard link keeps the inodes from being used again.
            shutil.copytree(root / version, root.parent / version, copy_function=lambda a, b: Path(b).hardlink_to(a))
            wait_for(lambda version=version: [each.name for each in root.iterdir()] == [version], "the removal", 20)
        shutil.rmtree(root / "step-1")
        lost = sender.send(["a replica"], "step-2")
        sender.send([], "step-2")
        assert tensors_of(root / "step-2").keys() == tensors_of(root.parent / "step-0").keys()
        sender.close()
    return [name for name, inode in inodes[1].items() if inodes[0][name] == inode], lost


def test_frozen_tensors_are_written_once_and_old_folders_are_removed(tmp_path):
    config = config_for(tmp_path, "train.freeze=[experts]")
    ((linked, lost),) = on_ranks(1, _write_with_frozen_experts, config)
    assert sorted(linked) == ["model-00001-rank-00000-frozen.safetensors", "model.safetensors.index.json"]
    assert "could not write" in lost["a replica"]
    assert not (tmp_path / "engine-weights").exists()


def _prepare(config):
    with open_sender(config) as (_, sender):
        sender.prepare(BYTES)
        sender.send([], "step-0")
        sender.close()


def test_engines_start_on_the_pretrained_folder_if_it_is_as_served_and_else_on_one_from_the_ranks(tmp_path):
    model = random_export(tmp_path / "model")
    settings = [f"model.pretrained={model}", "rl.tokenizer=bytes", f"rl.engine.weights_dir={tmp_path}/scratch"]
    assert WeightFolders(config_for(tmp_path / "run", *settings), tmp_path / "run").start_folder() == model
    config = config_for(tmp_path / "run", *settings, QAT, "rl.engine.replicas=1", urls=())
    folders = WeightFolders(config, tmp_path / "run")
    assert folders.start_folder() is None
    assert folders.root != WeightFolders(config, tmp_path / "another/run").root
    on_ranks(1, _prepare, config)
    assert list(folders.root.iterdir()) == [folders.start_folder()]
    assert any(name.endswith("_packed") for name in tensors_of(folders.start_folder()))
    assert (folders.start_folder() / "preprocessor_config.json").is_file()
    folders.remove_all()
    assert list((tmp_path / "scratch").iterdir()) == []


def test_an_update_leaves_a_paused_replica_serving_and_names_one_that_dies(tmp_path):
    model = random_export(tmp_path / "model", 1)
    with serving(model, wait=False) as sound, serving(model, faulty("dies_in_later_loads")) as dying:
        sound.wait_until_ready()
        sound.post("/pause")
        config = config_for(tmp_path / "run", WIDE, "parallel.tp=2", urls=[sound.url, dying.url])
        (first, first_gap), (second, second_gap) = on_ranks(2, send_updates, config)[0]
        assert (first, list(second)) == ({}, [dying.url])
        assert 0 < max(first_gap, second_gap) < 1e-4
        assert sound.get("/weight_info").json() == {"weight_version": "step-1"}
        assert sound.get("/is_paused").json() == {"is_paused": False}


@slow
def test_replicas_that_freeze_or_hang_in_an_update_are_given_up(tmp_path):
    model = random_export(tmp_path / "model")
    with (
        serving(model, faulty("freezes_in_later_loads")) as frozen,
        serving(model, faulty("hangs_in_later_loads")) as hung,
        serving(model) as sound,
    ):
        config = config_for(tmp_path / "run", "rl.engine.timeout_seconds=5", urls=[frozen.url, hung.url, sound.url])
        _, (failures, _) = on_ranks(1, send_updates, config)[0]
        assert hung.get("/weight_info").json() != {"weight_version": "step-1"}
    assert failures.keys() == {frozen.url, hung.url}
    assert "no reply to /health within 5 s" in failures[frozen.url]
    assert "still loading" in failures[hung.url]


def _send_to_a_full_disk(config):
    with open_sender(config) as (_, sender):
        failures = sender.send(config.rl.engine.urls, "step-0")
        if dist.get_rank() == 0:
            Path(config.rl.engine.weights_dir, "ballast").write_bytes(b"")
        dist.barrier()
        return failures, sender.send(config.rl.engine.urls, "step-0")


@slow
@pytest.mark.parametrize("settings", [[], ["train.lora.rank=8"]])
def test_a_full_disk_fails_the_update_and_not_the_ranks(tmp_path, settings):
    disk = tmp_path / "disk"
    with small_disk(disk, 64) as full, serving(random_export(tmp_path / "model"), "--enable-lora") as server, full():
        settings = [*settings, "parallel.dp=2", f"rl.engine.weights_dir={disk}"]
        failed, repeated = on_ranks(2, _send_to_a_full_disk, config_for(tmp_path, *settings, urls=[server.url]))[0]
    assert "No space left on device" in failed[server.url]
    assert repeated == {}


@slow
@pytest.mark.parametrize(
    ("ranks", "settings"), [(2, "parallel.pp=2"), (4, f"parallel.tp=2 parallel.dp=2 parallel.ep=2 {QAT} {BFLOAT16}")]
)
def test_under_lora_an_engine_is_sent_only_the_adapters(tmp_path, ranks, settings):
    base = save_base(config_for(tmp_path, WIDE).model, tmp_path / "base", packed=QAT in settings)
    with serving(base, "--enable-lora") as server:
        lora = [f"model.pretrained={base}", "rl.tokenizer=bytes", "train.lora.rank=8", *settings.split()]
        config = config_for(tmp_path / "run", *lora, urls=[server.url])
        (first, _), (second, gap) = on_ranks(ranks, send_updates, config)[0]
        assert first == second == {}
        assert QAT in settings or gap < 1e-4
        assert [model["id"] for model in server.get("/v1/models").json()["data"]] == [base, "step-1"]
    files = sorted(file.name for file in (tmp_path / "run/engine-weights/step-1").iterdir())
    assert files == ["adapter_config.json", "adapter_model.safetensors"]


PRECISIONS = ["train.dtype=float32", *(pytest.param(each, marks=slow) for each in (BFLOAT16, QAT))]


def probed(tmp_path, precision, *flags, overrides=(), size=1e-3, updates=2):
    """Returns the stand-in's URL, and the outcomes of updates of it. It starts on other weights."""
    with serving(
        random_export(tmp_path / "model", 1, packed=QAT in precision),
        *flags,
        "--dtype=bfloat16" if BFLOAT16 in precision else "--dtype=auto",
    ) as server:
        config = config_for(tmp_path / "run", *precision.split(), *overrides, urls=[server.url])
        return server.url, on_ranks(1, send_updates, config, size, updates)[0]


@slow
@pytest.mark.parametrize(("precision", "size"), [(BFLOAT16, 1e-8), (QAT, 1e-9), (QAT, 1e-7)])
def test_the_probe_passes_rounding_and_updates_that_rounding_hides(tmp_path, precision, size):
    _, outcomes = probed(tmp_path, precision, overrides=[WIDE], size=size, updates=8)
    assert [outcome[0] for outcome in outcomes] == [{}] * 8, outcomes


@slow
def test_the_probe_catches_wrong_weights_even_of_an_untrained_model(tmp_path):
    url, (message,) = probed(tmp_path, f"{BFLOAT16} {QAT}", faulty("ignores_all_loads"))
    assert f"the engine at {url} does not compute what the trainer does" in message
    assert "tokens differ by 0." in message


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_probe_catches_an_update_that_did_not_arrive_though_it_is_within_the_bound(tmp_path, precision):
    size = 5e-7 if "float32" in precision else 2e-5  # In float32 and under QAT, only several of these show.
    url, (*passed, message) = probed(tmp_path, precision, faulty("ignores_later_loads"), size=size, updates=8)
    assert passed[0][0] == {}
    assert f"the engine at {url} has not taken the new weights" in message


@slow
def test_log_probabilities_from_before_temperature_are_refused_unless_that_is_1(tmp_path):
    raw = "--logprobs-mode=raw_logprobs"
    _, outcomes = probed(tmp_path, BFLOAT16, raw, overrides=[WIDE])
    assert [outcome[0] for outcome in outcomes] == [{}, {}]
    url, (message,) = probed(tmp_path, BFLOAT16, raw, overrides=[WIDE, "rl.temperature=0.99"])
    assert url in message
    assert "--logprobs-mode processed_logprobs" in message


@slow
def test_probe_tolerance_replaces_the_bound(tmp_path):
    _, (message,) = probed(tmp_path, BFLOAT16, overrides=["rl.engine.probe_tolerance=1e-7"])
    assert "the bound is 1e-07" in message
