import json
import subprocess
import sys
import time

import pytest

from k3train.checkpoint.store.tiers import INDEX, STATE, Tier, file_entry
from k3train.cli.render.compare import comparison_text
from k3train.rundir.parent import Parent, write_parent
from k3train.rundir.rollbacks import Rollback, RollbackHistory
from k3train.rundir.scores import Evaluation, Score, write_evaluation
from k3train.storage import locate
from k3train.workflows.compare.comparison import CompareOptions, Comparison
from k3train.workflows.compare.plot import render
from k3train.workflows.compare.results import training_flops
from tests.support.commands import k3, refusal
from tests.support.written_runs import FakeRun

WIDTHS = (32, 64, 128, 256, 512)
PLAIN = "model.attn_res=false"


def write_run(folder, *settings, gain=1.0, last_step=2, state="finished", **metrics):
    """Writes a run whose validation loss is that of a known law, at `gain` times its compute."""
    fake = FakeRun(folder, "train.steps=2", *settings)
    loss = 1.5 + 2 * (gain * training_flops(fake.config, 2) / 1e9) ** -0.3
    fake.start().steps(1, last_step, tokens_seen=1000, **{"val_loss": loss} | metrics).end(state)
    return fake


def write_ladder(folder, *settings, name="w", widths=WIDTHS, gain=1.0):
    for width in widths:
        write_run(folder / f"{name}{width}", f"model.hidden_size={width}", *settings, gain=gain)
    return folder


def write_state(fake, state):
    """Gives a run a checkpoint of step 2 that holds only `state`."""
    checkpoint = Tier.shared(fake.run).at(2)
    content = json.dumps(state).encode()
    (checkpoint.folder / STATE).write_bytes(content)
    checkpoint.commit(dict.fromkeys((STATE, INDEX), file_entry(len(content), content)), 1)


def compared(*paths, **options):
    return Comparison([str(path) for path in paths], CompareOptions(**options)).as_json()


@pytest.fixture
def two_ladders(tmp_path):
    write_ladder(tmp_path, PLAIN, name="plain")
    return write_ladder(tmp_path, gain=2.5)


def test_the_table_has_the_settings_that_differ_and_the_results(tmp_path):
    done = write_run(tmp_path / "b", "optim.lr=1e-3", val_loss=2.5)
    write_run(tmp_path / "a", "optim.lr=2e-3", "mlflow.notes=x", last_step=1, state="stopped", val_loss=None)
    write_evaluation(done.run, Evaluation(1, 0, time.time(), [Score("piqa", "acc", 0.75)]))
    (write_run(tmp_path / "c").run.config_file).write_text("train: [")
    header, first, second, *notes = filter(None, comparison_text(compared(tmp_path)).splitlines())
    assert header.split() == [
        "run",
        "optim.lr",
        "state",
        "step",
        "active",
        "tokens",
        "FLOPs",
        "tokens/s",
        "loss",
        "val_loss",
        "piqa/acc",
    ]
    assert first.split()[:4] == ["a", "0.002", "diverged", "1/2"]
    assert second.split()[:4] == ["b", "0.001", "finished", "2"] and second.endswith("2.5000  0.7500 at 1")
    assert "c is left out, since it cannot be read" in notes[0] and "a has diverged" in notes[1] and not notes[2:]


def test_a_value_that_may_be_secret_is_not_shown(tmp_path):
    for name in ("one", "two"):
        write_run(tmp_path / name, "train.loss=my:Loss", f"train.loss.options.key=s3cr3t-{name}")
    assert [run["settings"] for run in compared(tmp_path)["runs"]] == [{"train.loss": f"<private {n}>"} for n in (1, 2)]


def test_a_setting_with_two_values_at_each_size_makes_two_ladders(two_ladders):
    (found,) = compared(two_ladders)["multipliers"]
    assert (found["ladder"], found["baseline"]) == ("model.attn_res=true", PLAIN)
    assert [each["value"] for each in (found, *found["ends"])] == pytest.approx([2.5] * 3, rel=1e-3)
    assert compared(two_ladders, baseline="true")["multipliers"][0]["value"] == pytest.approx(0.4, rel=1e-3)
    with pytest.raises(ValueError, match="matches 2"):
        compared(two_ladders, baseline="attn_res")


def test_each_folder_is_a_ladder_whose_rate_may_follow_the_size(tmp_path):
    write_ladder(tmp_path / "old")
    for width in WIDTHS:
        write_run(tmp_path / f"new/{width}", f"model.hidden_size={width}", f"optim.lr={1 / width}", gain=1.5)
    (found,) = compared(tmp_path / "old", tmp_path / "new")["multipliers"]
    assert (found["ladder"], found["value"]) == ("new", pytest.approx(1.5, rel=1e-3))


def test_the_best_value_at_each_size_is_fitted_on_request(tmp_path):
    write_ladder(tmp_path, "optim.lr=1", name="high", widths=WIDTHS[:2])
    write_ladder(tmp_path, "optim.lr=1", name="high", widths=WIDTHS[2:], gain=0.5)
    write_ladder(tmp_path, name="low", widths=WIDTHS[:2], gain=0.5)
    write_ladder(tmp_path, name="low", widths=WIDTHS[2:])
    (ladder,) = compared(tmp_path, best=["optim.lr"])["ladders"]
    assert [point["runs"] for point in ladder["points"]] == [["high32"], ["high64"], ["low128"], ["low256"], ["low512"]]
    assert (
        ladder["fit"]["exponent"]["value"] == pytest.approx(0.3, rel=1e-3) and "best of up to 2" in ladder["notes"][0]
    )


def test_unfinished_and_diverged_runs_are_left_out_of_the_fit(tmp_path):
    write_ladder(tmp_path, widths=WIDTHS[:2])
    write_run(tmp_path / "short", "model.hidden_size=128", last_step=1, state="stopped")
    risen = FakeRun(tmp_path / "risen", "model.hidden_size=256", "train.steps=2", "train.eval_every_steps=1")
    risen.start().steps(1, 1, val_loss=2.0).steps(2, 2, val_loss=3.0).end("finished")
    (ladder,) = compared(tmp_path)["ladders"]
    assert ladder["fit"] is None
    assert ladder["notes"] == [
        "left out (diverged: its val_loss rose from 2 to 3): risen",
        "left out (not finished): short",
        "no fit: it takes 3 finished runs of different compute, and has 2",
    ]


def test_a_validation_that_a_rollback_has_undone_is_not_shown(tmp_path):
    fake = FakeRun(tmp_path / "run", "train.steps=9", "train.eval_every_steps=2")
    fake.start().steps(1, 2, val_loss=3.0).steps(3, 4, val_loss=9.0).rollback(2).steps(3, 3).end("stopped")
    RollbackHistory((Rollback("1", fake.now, 2, None, False, "", False),)).write(locate(fake.run.path))
    (run,) = compared(tmp_path)["runs"]
    assert (run["val_loss"], run["val_step"], run["diverged"]) == (3.0, 2, None)


@pytest.mark.parametrize(
    ("setting", "aspect"),
    [
        ("data.validation=[builtin:riddles]", "the validation data"),
        ("data.sources=[builtin:riddles]", "the validation data"),
        ("data.seq_len=32", "the sequence length"),
        ("train.eval_sequences=9", "the number of sequences"),
    ],
)
def test_losses_on_other_tokens_give_no_multiplier(tmp_path, setting, aspect):
    folders = write_ladder(tmp_path / "a", widths=WIDTHS[:3]), write_ladder(tmp_path / "b", setting, widths=WIDTHS[:3])
    found = compared(*folders)
    assert aspect in found["notes"][0] and aspect in found["multipliers"][0]["reason"]
    assert found["multipliers"][0]["value"] is None
    assert compared(*folders, assume_comparable=True)["multipliers"][0]["value"] == pytest.approx(1, rel=0.1)


def test_one_dataset_s_loss_is_comparable_between_mixtures(tmp_path):
    for weight in (1, 3):
        sources = f"data.sources=[{{path: /data/web, weight: {weight}}}, /data/code]"
        write_run(tmp_path / str(weight), sources, **{"val_loss/code": 2.0})
    assert "/data/web (weight 3)" in compared(tmp_path)["notes"][0]
    assert compared(tmp_path, metric="val_loss/code")["notes"] == []
    with pytest.raises(ValueError, match="these runs: val_loss, val_loss/code"):
        compared(tmp_path, metric="val_loss/maths")


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        ({"tokenizer": {"name": "other", "fingerprint": "2"}}, "the tokenizer is bytes in a, and other in b"),
        ({"fingerprints": {"builtin:python-stdlib": "2"}}, "other contents under that name in b"),
    ],
)
def test_the_checkpoints_tell_of_another_tokenizer_or_changed_data(tmp_path, saved, note):
    usual = {"tokenizer": {"name": "bytes", "fingerprint": "1"}, "fingerprints": {"builtin:python-stdlib": "1"}}
    for name, state in (("a", usual), ("b", usual | saved)):
        write_state(write_run(tmp_path / name), state)
    assert note in compared(tmp_path)["notes"][0]


def test_the_compute_is_that_of_the_batches_that_the_steps_had(tmp_path):
    before = write_run(tmp_path / "before", "train.global_batch=2", "data.seq_len=32").config
    after = write_run(tmp_path / "changed")
    phases = [{"first_step": 1, "global_batch": 2, "seq_len": 32}, {"first_step": 2, "global_batch": 8, "seq_len": 64}]
    write_state(after, {"step": 2, "data": phases, "tokenizer": None, "fingerprints": {}})
    (run,) = compared(tmp_path / "changed")["runs"]
    assert run["flops"] == training_flops(before, 1) + training_flops(after.config, 1)


def test_a_branch_on_another_mixture_is_comparable_with_its_parent(tmp_path):
    long = "/a/long/path/with/which/all/datasets/begin"
    held_out = [{"dataset": name, "path": f"{long}/{name}", "weight": 7e6} for name in ("web", "code")]
    for name, second in (("base", "code"), ("anneal", "math")):
        losses = {"val_loss/web": 2.0, "val_loss/code": 3.0}
        fake = write_run(tmp_path / name, f"data.sources=[{long}/web, {long}/{second}]", **losses)
        fingerprints = {f"{long}/{each}": each for each in ("web", second)}
        write_state(fake, {"fingerprints": fingerprints, "held_out": held_out, "held_out_names": {"code": "code"}})
    write_parent(fake.run, Parent("1", str(tmp_path / "base"), "base", 1, 0, "k3train", ""))
    assert compared(tmp_path, metric="val_loss/code")["notes"] == compared(tmp_path)["notes"]
    _, anneal, base, *rest = (line.split() for line in comparison_text(compared(tmp_path)).splitlines() if line)
    assert (anneal[1], base[1]) == ("web,math", "web,code")
    assert list(map(" ".join, rest)) == [
        "val_loss of web code",
        "anneal 2.0000 3.0000",
        "base 2.0000 3.0000",
        "note: anneal is a branch of base at step 1",
    ]


def test_ladders_without_a_common_loss_give_no_multiplier(tmp_path):
    found = compared(write_ladder(tmp_path / "a", widths=WIDTHS[:3]), write_ladder(tmp_path / "b", gain=1000))
    assert "none, since they reach no loss in common" in comparison_text(found)


def test_the_table_loads_no_large_library(two_ladders):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "k3train", "compare", two_ladders, "--json"],
        capture_output=True,
        text=True,
        check=True,
    )
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "k3train.workflows.compare.ladders" in loaded and not loaded & {"torch", "mlflow", "matplotlib", "numpy"}
    assert len(json.loads(done.stdout)["runs"]) == 10


def test_the_plot_shows_the_multiplier_or_else_the_settings(two_ladders):
    k3("compare", two_ladders, "--plot", two_ladders / "plots/laws.svg")
    assert "model.attn_res=true: compute multiplier 2.5 (" in (two_ladders / "plots/laws.svg").read_text()
    pair = Comparison([str(two_ladders / "w32"), str(two_ladders / "plain32")], CompareOptions())
    assert not pair.ladders and PLAIN in render(pair, "svg").decode()


@pytest.mark.filterwarnings("error")
def test_a_name_that_the_font_lacks_is_drawn_without_a_warning(tmp_path):
    write_run(tmp_path / "日本")
    assert "日本" in render(Comparison([str(tmp_path)], CompareOptions()), "svg").decode()


def test_a_folder_without_runs_is_refused(tmp_path):
    assert "is no run, and holds none" in refusal("compare", tmp_path)
