import json
import math
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from k3train import load_config
from k3train.cli.main import app
from k3train.config.parallel_checks import check_layout, world_size
from k3train.config.pipeline_split import stage_layers
from k3train.errors import InputError
from k3train.launch.slurm.submit import Submission
from k3train.planner.checkpoint_interval import Reliability, saving_plan
from k3train.planner.hardware import GIB, KINDS, kinds_named
from tests.support.commands import QUICK, k3

DEGREES = ("dp", "tp", "cp", "pp", "ep")


def run(words, status=0):
    result = CliRunner().invoke(app, ["plan", *words.split()], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.stdout


def plan(words, status=0):
    return json.loads(run(f"{words} --json", status))


def test_the_full_model_is_planned_without_torch_or_data():
    words = ["plan", "k3-pretrain", "--gpus", "1024", "--gpu", "h100", "--json"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "k3train", *words], capture_output=True, text=True)
    assert not {line.split()[-1] for line in done.stderr.splitlines()} & {"torch", "numpy", "mlflow", "zarr"}
    values = json.loads(done.stdout)
    assert (values["parameters"]["total"], values["parameters"]["active"]) == (2_779_484_476_000, 104_189_612_640)
    layouts = values["layouts"]
    assert len(layouts) == 5
    assert [layout["step_seconds"] for layout in layouts] == sorted(layout["step_seconds"] for layout in layouts)
    assert layouts[0]["step_seconds"] <= values["given"]["step_seconds"]
    assert (layouts[0]["schedule"], layouts[0]["virtual_stages"] > 1) == ("overlapped", True)
    for layout in layouts:
        assert layout["host_memory_gib"] * GIB <= 1e12
        config = load_config("k3-pretrain", ["data.sources=[x]", *layout["overrides"]])
        check_layout(config)
        assert world_size(config) == config.slurm.nodes * config.slurm.gpus_per_node == 1024
        assert [getattr(config.parallel, name) for name in DEGREES] == [layout[name] for name in DEGREES]
        assert 10 < layout["peak_memory_gib"] < 72
        assert 0.05 < layout["mfu"] < 0.65
        assert layout["checkpoint_bytes_per_node"] == pytest.approx(174e9, rel=0.005)
        for stage in layout["stages"]:
            assert sum(stage["peak_memory_gib_by_use"].values()) == pytest.approx(stage["peak_memory_gib"])
        assert layout["traffic"]["tp"]["network_bytes"] == 0 < layout["traffic"]["ep"]["network_bytes"]


@pytest.mark.parametrize("words", ["tiny --gpus 6", "small --gpus 16 --gpu gb200 --gpu-memory 0.09"])
def test_the_printed_command_submits_the_printed_layout(words, tmp_path):
    text = run(words)
    best = plan(words)["layouts"][0]
    _, _, recipe, *overrides = shlex.split(text.split("To run it:")[1].split("\n\n")[0].replace("\\\n", ""))
    config = Submission(load_config(recipe, [*overrides, f"run.dir={tmp_path}/run"])).config
    assert (config.train.device, world_size(config)) == (("cpu", 6) if recipe == "tiny" else ("cuda", 16))
    again = plan(f"{words} {' '.join(overrides)}")["given"]
    assert (again["peak_memory_gib"], again["step_seconds"]) == (best["peak_memory_gib"], best["step_seconds"])


def test_what_is_typed_stays_and_less_memory_costs_time():
    typed = "small --gpus 4 parallel.tp=2 parallel.sharding=zero2 memory.kda=keep"
    roomy = plan(typed)["layouts"]
    tight = plan(f"{typed} --gpu-memory {roomy[0]['peak_memory_gib'] / 2}")["layouts"]
    assert {(each["tp"], each["sharding"], each["memory"]["kda"]) for each in roomy + tight} == {(2, "zero2", "keep")}
    assert max(layout["peak_memory_gib"] for layout in tight) < roomy[0]["peak_memory_gib"] / 2
    assert tight[0]["step_seconds"] > roomy[0]["step_seconds"]


# The full model in a pipeline, where it has to offload its activations.
FULL = (
    "tiny model.preset=k3 data.seq_len=8192 train.global_batch=8192 train.dtype=bfloat16 train.device=cuda --gpus 1024 "
    "--top 1 parallel.cp=1 parallel.pp=16 parallel.virtual_stages=3 parallel.schedule=overlapped"
)


def test_activations_are_rounded_for_a_small_gain_only_if_the_config_rounds_them(tmp_path):
    (tmp_path / "rounding.yaml").write_text("extends: tiny\nmemory: {activations: fp8}\n")
    words = f"{FULL} parallel.tp=4 --host-memory 4000"
    exact = plan(words)["layouts"][0]
    rounding = plan(words.replace("tiny", str(tmp_path / "rounding.yaml")))["layouts"][0]
    assert (exact["rounds_activations"], rounding["rounds_activations"]) == (False, True)
    assert 1 < exact["step_seconds"] / rounding["step_seconds"] < 1.05
    assert rounding["memory"]["offload_window"] > 2


def test_the_search_stays_within_a_terabyte_of_a_node_if_it_can():
    def host_bytes(words):
        return plan(f"{FULL} parallel.tp=2 {words}")["layouts"][0]["host_memory_gib"] * GIB

    assert host_bytes("") <= 1e12 < host_bytes("--host-memory 4000")
    assert host_bytes("memory.activations=offload memory.elementwise=recompute") > 1e12


@pytest.mark.slow
def test_where_nothing_fits_it_gives_the_fewest_gpus_that_do():
    words = "small --gpu-memory 0.16"
    values = plan(f"{words} --gpus 1", 1)
    fewest = values["fewest_gpus"]
    assert (values["layouts"], values["given"]["fits"], fewest > 2) == ([], False, True)
    assert plan(f"{words} --gpus {fewest}")["layouts"]
    assert not any(plan(f"{words} --gpus {gpus}", 1)["layouts"] for gpus in range(2, fewest))
    assert f"The fewest GPUs on which one does are {fewest}" in run(f"{words} --gpus 1", 1)


def test_a_number_of_gpus_that_divides_nothing_gets_the_nearest_below():
    values = plan("tiny --gpus 11", 1)
    assert (values["fewest_gpus"], values["nearest_gpus"]) == (1, 8)
    assert "The nearest below that does is 8" in " ".join(run("tiny --gpus 11", 1).split())


def test_the_longest_phase_of_a_run_decides():
    phases = "stages=[{steps:\t1},{steps:\t1,seq_len:\t4096}]"
    result = CliRunner().invoke(app, ["plan", "small", phases, "--json"])
    both = json.loads(result.stdout)["given"]
    long = plan("small data.seq_len=4096")["given"]
    assert both["peak_memory_gib"] == long["peak_memory_gib"] > plan("small")["given"]["peak_memory_gib"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tiny --gpu h10", "not one of h100, h200, b200, gb200. Did you mean h100"),
        ("tiny parallel.tp=3 --gpus 3", "parallel.tp=3 does not divide"),
        ("tiny --gpus 3 --given", "train.global_batch=8 does not divide"),
        ("tiny parallel.tq=2", "Did you mean"),
    ],
)
def test_mistakes_are_named(words, message):
    with pytest.raises(InputError, match=message):
        run(words)


@pytest.mark.parametrize("flag", ["--gpus 0", "--gpu-memory 0", "--tflops nan", "--network-bandwidth inf"])
def test_figures_must_make_sense(flag):
    name, value = flag.split()
    result = CliRunner().invoke(app, ["plan", "tiny", name, value], catch_exceptions=False)
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"Invalid value for '{name}'" in result.stderr
    assert name == "--gpus" or "must be a number above 0" in result.stderr  # Typer words the limit of --gpus itself.


def test_the_best_interval_is_the_best():
    config = load_config("k3-pretrain", ["data.sources=[x]", "parallel.dp=256"])
    step = 2.0

    def saving(steps):
        every = config.replace(checkpoint={"every_steps": steps, "every_minutes": None})
        return saving_plan(every, KINDS["h100"], Reliability(storage_bandwidth=1e4), 100e9, step)

    best = saving(1)
    assert best["best_every_seconds"] == pytest.approx(math.sqrt(2 * 100 / 25.6 * 50_000 * 3600 / 16384), abs=step)
    assert best["goodput"] == pytest.approx(max(saving(n)["configured_goodput"] for n in range(50, 500, 50)), abs=1e-3)
    assert best["configured_goodput"] < 0.5 < best["goodput"] < 1 - 600 / 12_000


def test_links_follow_the_nvlink_domain():
    h100 = KINDS["h100"]
    gb200 = KINDS["gb200"]
    assert h100.network_share(8, 1) == gb200.network_share(64, 1, all_to_all=True) == 0
    assert h100.network_share(64, 1, all_to_all=True) == 56 / 63
    assert (h100.network_share(64, 2), h100.network_share(4, 8)) == (1 / 4, 1)


def test_gpus_are_known_by_slurms_names():
    names = [
        "gpu:h100:8",
        "gpu:nvidia_h200:8(S:0-1) ib",
        "H100|B200",
        "gb200-nvl72",
        "gpu:h100_nvl:4",
        "gh200",
        "gpu:8",
    ]
    assert list(map(kinds_named, names)) == [{"h100"}, {"h200"}, {"h100", "b200"}, {"gb200"}, set(), set(), set()]


def test_a_heavy_tower_takes_layers_from_the_first_stage():
    sizes = ["model.preset=tiny-vision", "parallel.pp=2", "data.seq_len=1024"]
    assert len(stage_layers(load_config("tiny", [*sizes, "model.vision.num_hidden_layers=8"]))[0]) < 3
    assert len(stage_layers(load_config("tiny", sizes[1:]))[0]) >= 4


@pytest.mark.slow
def test_a_rehearsal_is_shown_beside_the_plan():
    words = ["plan", "tiny-vision", *QUICK, "parallel.pp=2", "parallel.dp=2", "data.seq_len=1024", "--rehearse"]
    values = json.loads(k3(*words, "--json").stdout)
    assert values["rehearsal"]["peak_memory_gib"] == pytest.approx(values["given"]["peak_memory_gib"], rel=0.1)
    text = k3(*words).stdout
    assert "It fits: " in text and "pipeline bubble" in text
    assert 0 < values["rehearsal"]["mfu"] < 1 and f"an MFU of {values['rehearsal']['mfu']:.1%}" in text
    assert "It DOES NOT FIT" in k3(*words, "--gpu-memory", values["given"]["peak_memory_gib"], status=1).stdout


def test_the_bandwidth_that_the_full_models_uploads_need():
    config = load_config(
        "k3-pretrain", ["data.sources=[corpus]", "checkpoint.every_minutes=60", "checkpoint.every_steps=null"]
    )
    saving = saving_plan(config, KINDS["h100"], Reliability(), 2e10, 60.0)
    assert saving["upload_gbit_per_second"] == pytest.approx(8 * 22.2e12 / 3600 / 1e9, rel=0.01)
    assert saving["daily_upload_gbit_per_second"] == pytest.approx(saving["upload_gbit_per_second"] / 24)
